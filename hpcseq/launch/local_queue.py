"""This machine's scheduler: a process that runs one batch, in order, and exits."""

import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import psutil
import submitit

from hpcseq.backends import job_script
from hpcseq.backends.local import machine
from hpcseq.backends.local.allocation import LocalAllocation
from hpcseq.backends.local.slots import Lease, Slots
from hpcseq.config.schema import Cluster, Resources
from hpcseq.console import notice
from hpcseq.monitor.status import Observer
from hpcseq.runs import unwritable
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Handover, Process
from hpcseq.supervise.coordinator import finalize

_POLL_S, _LONGEST_POLL_S = 0.05, 0.5
_STRAGGLERS_S = 15  # as srun's --wait: once a keeper has exited, the rest get this long
_NO_LIMIT_MIN = 10**7


def start(batch: JobBatch) -> Handover:
    """Start the batch's queue, apart from this terminal."""
    with batch.queue_log.open("ab") as log:
        queue = subprocess.Popen(
            [sys.executable, "-m", __name__, str(batch.dir)],
            cwd=batch.dir,  # `-m` would let the user's modules shadow Python's own
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return _as_queue(queue.pid)


def _as_queue(pid: int) -> Handover:
    return Handover(queue=Process(socket.gethostname(), pid, time.time()))


class LocalJob:
    """One allocation of a run: a gang of keepers under submitit."""

    def __init__(self, batch: JobBatch, run: RunFolder, submission: int, lease: Lease):
        self.run, self.submission, self.lease = run, submission, lease
        self._batch, self._size = batch, _plan(run)[1]
        self._allocation = LocalAllocation(secrets.token_hex(4))
        self._keepers: list[psutil.Process] = []
        self._began = time.monotonic()
        self._short_since: float | None = None
        executor = submitit.LocalExecutor(batch.dir)
        executor.update_parameters(
            tasks_per_node=self._size.node_ranks, timeout_min=_NO_LIMIT_MIN, stderr_to_stdout=True
        )
        self._job: submitit.Job[None] = executor._submit_command(shlex.join(self._keeper()))

    def _keeper(self) -> list[str]:
        shares = (self._size.gpus_per_node, self._size.cpus_per_proc)
        placement = (
            self.run.dir,
            self.submission,
            self._allocation.name,
            *shares,
            self._batch.name,
        )
        keeper = [sys.executable, "-m", "hpcseq.supervise", *map(str, placement)]
        if lines := job_script.setup(_plan(self.run)[0].setup):
            there, back = (["cd", str(path)] for path in (self.run.identity.cwd, self._batch.dir))
            lines = [shlex.join(there), *lines, shlex.join(back), 'exec "$@"']
            keeper = ["bash", "-c", "\n".join(lines), "setup", *keeper]
        if self.lease.gpus:  # submitit can number NVIDIA's GPUs, but knows no UUIDs and no ROCm
            keeper = [*machine.showing_only(self.lease.gpus), *keeper]
        return keeper

    @property
    def pause_s(self) -> float:
        """Until the next look: short runs are quick to follow, and long ones are left in peace."""
        return min(_LONGEST_POLL_S, max(_POLL_S, (time.monotonic() - self._began) / 50))

    def is_running(self) -> bool:
        job_is_running = not self._job.done()
        if job_is_running and len(self._keepers) < self._size.node_ranks:
            with suppress(psutil.Error):
                self._keepers = psutil.Process(int(self._job.job_id)).children()
        keepers = [keeper for keeper in self._keepers if _is_alive(keeper)]
        if 0 < len(keepers) < self._size.node_ranks:
            self._short_since = self._short_since or time.monotonic()
            if time.monotonic() - self._short_since > _STRAGGLERS_S:
                for keeper in keepers:
                    with suppress(psutil.Error):
                        keeper.kill()
        else:
            self._short_since = None
        return job_is_running or bool(keepers)

    def settle(self) -> None:
        job_output = job_script.output(self._batch.job_log(self._job.job_id))
        finalize.after_keepers(self.run, self.submission, self._allocation, job_output)


def work_through(batch: JobBatch) -> None:
    slots = Slots(batch.root_dir)
    waiting = deque(batch.members())
    _await_parents(batch, waiting)
    running: list[LocalJob] = []
    while waiting or running:
        for job in [job for job in running if not job.is_running()]:
            running.remove(job)
            job.lease.release()
            with _sparing_the_others(batch):
                job.settle()
                waiting.appendleft((job.run, job.submission))
        while waiting:
            run, submission = waiting[0]
            with _sparing_the_others(batch):
                if _is_wanted(run, submission):
                    cluster, size = _plan(run)
                    if len(running) == cluster.max_parallel or not (lease := slots.take(size)):
                        break
                    running.append(_start_job(batch, run, submission, lease))
            waiting.popleft()
        time.sleep(min((job.pause_s for job in running), default=4 * _POLL_S if waiting else 0))


def _start_job(batch: JobBatch, run: RunFolder, submission: int, lease: Lease) -> LocalJob:
    try:
        unwritable.retry(batch.check_writable)  # submitit would die of it in another process
        return LocalJob(batch, run, submission, lease)
    except Exception:
        lease.release()
        raise


@contextmanager
def _sparing_the_others(batch: JobBatch) -> Iterator[None]:
    """One damaged run must not strand its batch. It counts as failed once the queue has exited."""
    try:
        yield
    except unwritable.Unwritable as error:
        notice(error.complaint(batch.root_dir))
    except Exception:
        traceback.print_exc()


@lru_cache(maxsize=1)  # the head of the queue is asked again and again
def _plan(run: RunFolder) -> tuple[Cluster, Resources]:
    config = run.config()
    return config.cluster, machine.fit(config.resources)


def _is_wanted(run: RunFolder, submission: int) -> bool:
    return finalize.is_wanted(run, submission) and not run.cancel_requested(submission)


def _await_parents(batch: JobBatch, members: Sequence[tuple[RunFolder, int]]) -> None:
    """The runs of one batch all wait for the same."""
    observer = Observer(skips_damaged=True)
    for run, number in members:
        with _sparing_the_others(batch):
            if not _is_current(run, number):
                continue
            if not ((submission := run.submission()) and submission.after):
                return
            while _is_current(run, number) and any(
                each.waiting_for.startswith("after") for each in observer.look([run])
            ):
                time.sleep(_LONGEST_POLL_S)


def _is_current(run: RunFolder, number: int) -> bool:
    latest = None if run.is_lost() else run.submission()
    return latest is not None and latest.number == number


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the submitter held some back
    own_batch = JobBatch(Path(sys.argv[1]))
    handover = unwritable.retry(lambda: own_batch.hand_over(_as_queue(os.getpid())))
    if handover.queue and handover.queue.pid == os.getpid():
        work_through(own_batch)
