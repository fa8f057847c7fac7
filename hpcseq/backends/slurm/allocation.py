"""A Slurm job as its keepers and its batch script see it."""

import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hpcseq.backends.protocol import BatchJob, Interruption, Task
from hpcseq.backends.slurm import commands, exclusions, grace, lifeline, requeueing
from hpcseq.backends.slurm.commands import SlurmError
from hpcseq.runs import unwritable
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.folder import RunFolder, Superseded
from hpcseq.runs.records import Handover, Submission

_REQUEUEING = threading.Lock()  # Slurm would refuse the second of two requests at once
# Slurm sets one of these, by how the memory was asked for. Each has the variable that counts units.
_MEMORY_VARIABLES = {
    "SLURM_MEM_PER_NODE": None,
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}


@dataclass(frozen=True)
class SlurmAllocation:
    """The `Allocation` of a Slurm job."""

    job_id: str
    restarts: int
    log: Path  # the job's output, which all its allocations share
    log_start: int  # the offset at which this allocation's part begins
    node_list: str  # as in n[1-2]

    signals_every_process = True
    delays_next = True
    claim_check_s = 30  # a cluster's file server has thousands of jobs to answer

    @classmethod
    def current(cls, batch: JobBatch) -> "SlurmAllocation":
        """Read this process's allocation from Slurm's variables."""
        # The last task of an array has the array's own id as SLURM_JOB_ID, which names every task.
        job_id = os.environ["SLURM_JOB_ID"]
        if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
            job_id = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        log, log_start = batch.job_log(job_id), 0
        with suppress(FileNotFoundError), log.open("rb") as file:  # NFS's `stat` may be stale
            log_start = file.seek(0, os.SEEK_END)
        return cls(job_id, restarts, log, log_start, os.environ["SLURM_JOB_NODELIST"])

    @property
    def name(self) -> str:
        return f"{self.job_id}.{self.restarts}"

    def host(self) -> str:
        return os.environ["SLURMD_NODENAME"]

    def address(self, nodes: int) -> str:
        if nodes == 1:
            return "127.0.0.1"
        with suppress(SlurmError, IndexError):  # a node's name need not resolve, so ask for this
            node_address = commands.call("sinfo", "-h", "-a", "-N", "-n", self.host(), "-o", "%o")
            return node_address.split()[0]
        return socket.gethostname()

    def hosts(self) -> list[str]:
        return commands.call("scontrol", "show", "hostnames", self.node_list).split()

    def mem_mb(self) -> int | None:
        for unit, count in _MEMORY_VARIABLES.items():
            if each_mb := int(os.environ.get(unit, 0)):  # 0 is all that the node has
                return each_mb * (int(os.environ.get(count, 1)) if count else 1)
        return None

    def down_hosts(self) -> list[str]:
        nodes = ["-N", "-n", self.node_list]
        with suppress(SlurmError):
            listing = commands.call("sinfo", "-h", "-a", *nodes, "-O", "NodeList:|,StateComplete:")
            states = dict(line.split("|") for line in listing.split())
            return [host for host, state in states.items() if state.startswith("down")]
        return []

    def is_in_reach(self) -> bool:
        with suppress(SlurmError):
            self._job()
            return True
        return False

    def presumed_time_left_s(self, limit_min: int) -> float:
        if end := os.environ.get("SLURM_JOB_END_TIME"):
            return int(end) - time.time()
        # Slurm before 23.02 does not set that, so count from now and not from the job's start.
        return limit_min * 60 or math.inf

    def time_left_s(self) -> float | None:
        job = self._job()
        if job is None or job.has_preempt_time:  # Slurm then counts down the grace time instead
            return None
        return job.time_left_s

    def interruption(self) -> Interruption | None:
        # Slurm's signal is SIGTERM whatever the reason, so the controller has to be asked.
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

    def explain_cancel(self) -> str | None:
        return None

    def may_be_in_grace(self) -> bool:
        # A past suspension leaves a PreemptTime too. Only a SIGTERM tells the two apart.
        with suppress(SlurmError):
            job = self._job()
            return job is not None and job.has_preempt_time
        return False

    def is_over(self) -> bool:
        try:
            job = self._job()
        except SlurmError:
            return True
        return job is None or job.restarts > self.restarts

    def requeue(self) -> None:
        with _REQUEUEING:
            job = self._job()
            if not job or job.restarts != self.restarts:
                return
            way = grace.way_back(self.job_id, job)
            if way == "exit":
                return
            if way == "successor":
                with suppress(SlurmError):  # it may be ending already
                    commands.call("scontrol", "update", f"JobId={self.job_id}", "Requeue=0")
                raise SlurmError("a requeue would leave the job marked as preempted")
            # A plain requeue revives a cancelled job. `Incomplete` spares such a job, but also one
            # that Slurm itself is ending.
            if job.reason == "TimeLimit" or (job.state != "RUNNING" and self._is_taken_away()):
                commands.call("scontrol", "requeue", self.job_id)
            else:
                commands.call("scontrol", "requeue", "Incomplete", self.job_id)

    def request_next(
        self, run: RunFolder, submission: int, suspects: Sequence[str] = ()
    ) -> list[str]:
        return requeueing.request_next(self, self.job_id, run, submission, suspects)

    def could_get(
        self, run: RunFolder, avoid: str | None = None, mem_mb: int | None = None
    ) -> bool:
        return requeueing.could_get(run, avoid, mem_mb)

    def keep_queued_off(self, run: RunFolder, batch: JobBatch, hosts: Sequence[str]) -> None:
        exclusions.apply_to_queued(batch, requeueing.later_options(run.config()), hosts)

    def run_again(
        self,
        sibling: RunFolder,
        submission: Submission,
        suspects: Sequence[str],
        reopen: Callable[[], None],
    ) -> None:
        requeueing.run_again(sibling, submission, suspects, reopen)

    def _is_taken_away(self) -> bool:
        """Return whether the job's output tells of a preemption or a node failure.

        If Slurm does not requeue such a job, nothing else tells it from a cancelled one.
        """
        with suppress(OSError), self.log.open("rb") as log:
            log.seek(self.log_start)
            return bool(re.search(b"DUE TO (PREEMPTION|NODE FAILURE)", log.read()))
        return False

    def _job(self) -> commands.QueueEntry | None:
        return commands.jobs([self.job_id]).get(self.job_id)


def current_job(batch: JobBatch) -> BatchJob:
    """Return this process's job and the run that it is for, or raise Superseded.

    The job records itself in the batch's handover, since its submitter may not have heard of it.
    """
    allocation = SlurmAllocation.current(batch)
    if not batch.exists:
        raise Superseded(f"this job's folder {batch.dir} is gone")
    this_job = Handover.to_job_of(allocation.job_id)
    if unwritable.retry(lambda: batch.hand_over(this_job)) != this_job:
        raise Superseded("this job's submission was given up, and its run is another job's")
    run, submission = batch.members(allocation.job_id)[commands.array_index(allocation.job_id)]
    run.check_claim()
    return BatchJob(run, submission, allocation, allocation.log)


def current_task(batch: JobBatch) -> Task:
    """Return this keeper's task, from the variables that srun sets."""
    task_index, nodes = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_JOB_NUM_NODES"])
    lifeline.hold(is_keeper_0=task_index == 0)
    job = current_job(batch)
    resources = job.run.config().resources
    return Task(
        job.run,
        job.submission,
        job.allocation,
        gpus=resources.gpus_per_node,
        cpus=resources.rank_cpus or int(os.environ["SLURM_CPUS_PER_TASK"]),
        task_index=task_index,
        local_index=int(os.environ["SLURM_LOCALID"]),
        node=int(os.environ["SLURM_NODEID"]),
        nodes=nodes,
        task_count=int(os.environ["SLURM_NTASKS"]),
        # `scontrol update` may have changed the size of a pending job.
        spare_nodes=max(0, nodes - resources.nodes) if resources.spare_nodes else 0,
    )
