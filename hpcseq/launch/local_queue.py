"""`python -m hpcseq.launch.local_queue BATCH`: this machine's scheduler, for one batch.

The local backend starts this process. It starts the batch's runs in order, as cores and GPUs come
free, starts again those that ask for a requeue, and exits when all have ended. It is the part of
that backend that needs the layers above it: it observes parents, and finalizes attempts.
"""

import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from hpcseq.backends.local import machine
from hpcseq.backends.local.backend import handover_to_queue
from hpcseq.backends.local.job import LocalJob
from hpcseq.backends.local.slots import Lease, Slots
from hpcseq.config.schema import Cluster, Resources
from hpcseq.console import notice
from hpcseq.monitor.status import Observer
from hpcseq.runs import unwritable
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.folder import RunFolder
from hpcseq.supervise.coordinator import finalize

_POLL_S, _LONGEST_POLL_S = 0.05, 0.5


def run_batch(batch: JobBatch) -> None:
    slots = Slots(batch.root_dir)
    waiting = deque(batch.members())
    _await_parents(batch, waiting)
    running: list[LocalJob] = []
    while waiting or running:
        for job in [job for job in running if not job.poll()]:
            running.remove(job)
            job.lease.release()
            with _sparing_the_others(batch):
                finalize.after_keepers(job.run, job.submission, job.allocation, job.output())
                waiting.appendleft((job.run, job.submission))  # dropped below, if it has ended
        while waiting:
            run, submission = waiting[0]
            with _sparing_the_others(batch):
                if _is_wanted(run, submission):
                    cluster, size = _plan(run)
                    lease = None if len(running) == cluster.max_parallel else slots.take(size)
                    if not lease:
                        break
                    running.append(_start_job(batch, run, submission, size, lease))
            waiting.popleft()
        if running:
            time.sleep(min(map(_pause_s, running)))
        elif waiting:  # another queue holds the cores
            time.sleep(4 * _POLL_S)


def _pause_s(job: LocalJob) -> float:
    """Return the time until the next poll: short for a young job, and longer as it ages."""
    return min(_LONGEST_POLL_S, max(_POLL_S, (time.monotonic() - job.started) / 50))


def _start_job(
    batch: JobBatch, run: RunFolder, submission: int, size: Resources, lease: Lease
) -> LocalJob:
    try:
        unwritable.retry(batch.check_writable)  # submitit would die of it in another process
        return LocalJob(batch, run, submission, size, lease)
    except Exception:
        lease.release()
        raise


@contextmanager
def _sparing_the_others(batch: JobBatch) -> Iterator[None]:
    """Log one run's error and carry on. That run counts as failed once the queue has exited."""
    try:
        yield
    except unwritable.Unwritable as error:
        notice(error.complaint(batch.root_dir))
    except Exception:
        traceback.print_exc()


@lru_cache(maxsize=1)  # the head of the queue is asked again and again
def _plan(run: RunFolder) -> tuple[Cluster, Resources]:
    """Return the run's cluster settings, and its request cut to fit this machine."""
    config = run.config()
    return config.cluster, machine.fit(config.resources)


def _is_wanted(run: RunFolder, submission: int) -> bool:
    return finalize.is_wanted(run, submission) and not run.cancel_requested(submission)


def _await_parents(batch: JobBatch, members: Sequence[tuple[RunFolder, int]]) -> None:
    """Wait until the batch's runs, which all have the same parents, need wait no longer."""
    observer = Observer(skips_damaged=True)
    for run, number in members:
        with _sparing_the_others(batch):
            if not _is_current(run, number):
                continue
            submission = run.submission()
            if not (submission and submission.after):
                return
            while _is_current(run, number) and any(
                status.awaited_parent for status in observer.look([run])
            ):
                time.sleep(_LONGEST_POLL_S)


def _is_current(run: RunFolder, number: int) -> bool:
    latest = None if run.is_lost() else run.submission()
    return latest is not None and latest.number == number


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the submitter had blocked some
    own_batch = JobBatch(Path(sys.argv[1]))
    handover = unwritable.retry(lambda: own_batch.hand_over(handover_to_queue(os.getpid())))
    if handover.queue and handover.queue.pid == os.getpid():
        run_batch(own_batch)
