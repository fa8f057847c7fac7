"""All that differs between Slurm, packed jobs, a held job and one machine.

`protocol.py` says what a backend does. The functions here are the only places that choose between
backends.
"""

import threading
from collections.abc import Sequence
from pathlib import Path

from hpcseq.backends.local import allocation as local_allocation
from hpcseq.backends.local.backend import LocalBackend
from hpcseq.backends.protocol import Backend, Backlog, BatchJob, PackingBackend, Pool, Task
from hpcseq.backends.slurm import allocation as slurm_allocation
from hpcseq.backends.slurm import batch_host, lifeline
from hpcseq.backends.slurm.backend import SlurmBackend
from hpcseq.backends.slurm.held import allocation as held_allocation
from hpcseq.backends.slurm.held import records as held_records
from hpcseq.backends.slurm.held.backend import HeldBackend
from hpcseq.backends.slurm.packed import allocation as packed_allocation
from hpcseq.backends.slurm.packed.backend import PackedBackend
from hpcseq.backends.slurm.packed.records import PackedFolder
from hpcseq.config.schema import Config
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.records import Submission

LOCAL: Backend = LocalBackend()
HELD: Backend = HeldBackend()
SLURM: Backend = SlurmBackend()
PACKED: PackingBackend = PackedBackend()
# Work on several backends goes in this order, so that a scheduler that is down holds up no other.
# `detect` takes the last one that `is_here`. So HELD, which must be asked for, precedes SLURM.
ALL = (LOCAL, HELD, SLURM, PACKED)


def of_config(config: Config) -> Backend:
    """Return the backend that `cluster.kind` names, or `PACKED` if its keys ask for that."""
    cluster = config.cluster
    if cluster.kind == PACKED.kind and cluster.is_packed:
        return PACKED
    return next(backend for backend in ALL if backend.kind == cluster.kind)


def of_submission(submission: Submission) -> Backend:
    """Return the backend that a stored submission went to, by its `Destination`."""
    if submission.held_job:
        return HELD
    if submission.packed:
        return PACKED
    return LOCAL if submission.local else SLURM


def detect() -> Backend:
    """Return the default backend of the Hydra launcher: this machine's scheduler, or `LOCAL`."""
    return next(backend for backend in reversed(ALL) if backend.is_here())


def task_of(words: Sequence[str]) -> Task:
    """Return this keeper's task, given the words after `python -m hpcseq.supervise`.

    Raises Superseded if the run no longer belongs to this job. Queued jobs and running queues of
    earlier releases hold these words, so every form that was released must stay valid.
    """
    if len(words) == 1:
        return slurm_allocation.current_task(JobBatch(Path(words[0])))
    if words[0] == held_allocation.KEEPER_FLAG:
        return held_allocation.current_task(words[1])
    task = local_allocation.current_task(words)
    submission = next((s for s in task.run.submissions() if s.number == task.submission), None)
    return packed_allocation.in_job(task, submission) if submission and submission.packed else task


def pool_of(batch: JobBatch) -> Pool:
    """Return the resources on which the batch's queue, which is this process, starts its runs."""
    # Not at the top: only a queue needs them, and psutil is slow to import.
    from hpcseq.backends.local.pool import LocalPool
    from hpcseq.backends.slurm.held.pool import HeldPool

    holding = held_records.holding_of(batch)
    return HeldPool(batch, holding) if holding else LocalPool(batch)


def packed_queue_of(batch: JobBatch) -> tuple[Backlog, Pool] | None:
    """Return this queue's runs and resources if it is a packed job's. Raises Superseded."""
    if not PackedFolder(batch).exists:
        return None
    from hpcseq.backends.slurm.packed.backlog import PackedBacklog
    from hpcseq.backends.slurm.packed.job import Job
    from hpcseq.backends.slurm.packed.pool import PackedPool

    job = Job(batch)
    job.open()
    backlog = PackedBacklog(job)
    return backlog, PackedPool(job, backlog)


def prepare_for_lost_node() -> None:
    """Keep a lost node from ending this job, which has spare nodes. Keeper 0 calls it."""
    lifeline.detach_step()


def watch_batch_host(task: Task, is_signalled: threading.Event, has_keeper_0_run: bool) -> None:
    """Stand in for the batch script of a job with spare nodes, should its node be lost. Blocks."""
    batch_host.watch(task, is_signalled, has_keeper_0_run)


def batch_job_of(batch: JobBatch) -> BatchJob:
    """Return the job whose batch script started this process, or raise Superseded."""
    return slurm_allocation.current_job(batch)
