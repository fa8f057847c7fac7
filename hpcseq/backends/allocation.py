"""A job as it sees itself from inside, between its start and its next requeue."""

import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from hpcseq.backends.slurm import commands, grace
from hpcseq.backends.slurm.commands import SlurmError

Interruption = Literal["preempted", "time_limit", "cancelled"]
_REQUEUEING = threading.Lock()  # a second request at once would be refused


class LocalAllocation(Struct):
    """This machine, which neither preempts nor limits time."""

    name: str

    def host(self) -> str:
        return socket.gethostname()

    def address(self, nodes: int) -> str:
        return "127.0.0.1"

    def hosts(self) -> list[str]:
        return [self.host()]

    def down_hosts(self) -> list[str]:
        return []

    def is_in_reach(self) -> bool:
        return True

    def presumed_time_left_s(self, limit_min: int) -> float:
        return math.inf

    def time_left_s(self) -> float | None:
        return None

    def interruption(self) -> Interruption | None:
        return None

    def may_be_in_grace(self) -> bool:
        return False

    def is_over(self) -> bool:
        return False


class SlurmAllocation(Struct):
    job_id: str
    restarts: int
    log: Path  # the job's output, which all its allocations share
    log_start: int
    nodes: str  # as in n[1-2]

    @classmethod
    def current(cls, log_of: Callable[[str], Path]) -> "SlurmAllocation":
        # The last task of an array has the array's own id as SLURM_JOB_ID, which names every task.
        job_id = os.environ["SLURM_JOB_ID"]
        if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
            job_id = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        log, restarts = log_of(job_id), int(os.environ.get("SLURM_RESTART_COUNT", 0))
        log_start = 0
        with suppress(FileNotFoundError), log.open("rb") as file:  # NFS's `stat` may be old
            log_start = file.seek(0, os.SEEK_END)
        return cls(job_id, restarts, log, log_start, os.environ["SLURM_JOB_NODELIST"])

    @property
    def name(self) -> str:
        return f"{self.job_id}.{self.restarts}"

    def host(self) -> str:
        return os.environ["SLURMD_NODENAME"]

    def address(self, nodes: int) -> str:
        """Where the job's other tasks reach this node. A node's name need not resolve."""
        if nodes == 1:
            return "127.0.0.1"
        with suppress(SlurmError, IndexError):
            return commands.call("sinfo", "-h", "-a", "-N", "-n", self.host(), "-o", "%o").split()[
                0
            ]
        return socket.gethostname()

    def hosts(self) -> list[str]:
        """The job's nodes, in the order of their ranks."""
        return commands.call("scontrol", "show", "hostnames", self.nodes).split()

    def down_hosts(self) -> list[str]:
        """Those of the job's nodes that Slurm has given up, as far as it can be asked."""
        nodes = ["-N", "-n", self.nodes]
        with suppress(SlurmError):
            listing = commands.call("sinfo", "-h", "-a", *nodes, "-O", "NodeList:|,StateComplete:")
            states = dict(line.split("|") for line in listing.split())
            return [host for host, state in states.items() if state.startswith("down")]
        return []

    def is_in_reach(self) -> bool:
        """Whether the controller answers this node."""
        with suppress(SlurmError):
            self._job()
            return True
        return False

    def presumed_time_left_s(self, limit_min: int) -> float:
        """Without asking the controller. Before 23.02 this counts from now, and not the start."""
        if end := os.environ.get("SLURM_JOB_END_TIME"):
            return int(end) - time.time()
        return limit_min * 60 or math.inf

    def time_left_s(self) -> float | None:
        """None if Slurm does not say, or counts down a grace time instead."""
        job = self._job()
        return job.time_left_s if job and not job.has_preempt_time else None

    def interruption(self) -> Interruption | None:
        """Why Slurm is ending the job, if it is. Its signal is SIGTERM whatever the reason."""
        try:
            job = self._job()
        except SlurmError:
            return None
        if job is None:
            return None
        if job.restarts > self.restarts or job.state == "PREEMPTED":
            return "preempted"
        if job.reason == "TimeLimit":
            return "time_limit"
        if job.state in ("COMPLETING", "CANCELLED"):
            return "preempted" if self._is_taken_away() else "cancelled"
        return None

    def may_be_in_grace(self) -> bool:
        """Only a SIGTERM tells a preemption's grace time from the trace of a past suspension."""
        with suppress(SlurmError):
            return bool((job := self._job()) and job.has_preempt_time)
        return False

    def is_over(self) -> bool:
        """Whether the job may have gone on without this allocation. In doubt, it has."""
        try:
            job = self._job()
        except SlurmError:
            return True
        return job is None or job.restarts > self.restarts

    def requeue(self) -> None:
        """Have Slurm requeue the job, unless it has. Raises SlurmError if a new job must do."""
        with _REQUEUEING:
            job = self._job()
            if not job or job.restarts != self.restarts:
                return
            if (way := grace.way_back(self.job_id, job)) == "exit":
                return
            if way == "successor":
                with suppress(SlurmError):  # it may be ending already
                    commands.call("scontrol", "update", f"JobId={self.job_id}", "Requeue=0")
                raise SlurmError("a requeue would leave the job marked as preempted")
            # A plain requeue revives a cancelled job. `Incomplete` spares it, but also one that
            # Slurm itself is ending.
            is_ending = job.reason == "TimeLimit" or (
                job.state != "RUNNING" and self._is_taken_away()
            )
            commands.call(
                "scontrol", "requeue", *([] if is_ending else ["Incomplete"]), self.job_id
            )

    def _is_taken_away(self) -> bool:
        """If Slurm does not requeue such a job, only its output tells it from a cancelled one."""
        with suppress(OSError), self.log.open("rb") as log:
            log.seek(self.log_start)
            return bool(re.search(b"DUE TO (PREEMPTION|NODE FAILURE)", log.read()))
        return False

    def _job(self) -> commands.Job | None:
        return commands.jobs([self.job_id]).get(self.job_id)


Allocation = LocalAllocation | SlurmAllocation
