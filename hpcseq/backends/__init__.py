"""All that differs between Slurm and one machine. `protocol.py` says what a backend does.

The functions here are the only places that choose between backends.
"""

from collections.abc import Sequence
from pathlib import Path

from hpcseq.backends.local import allocation as local_allocation
from hpcseq.backends.local.backend import LocalBackend
from hpcseq.backends.protocol import Backend, BatchJob, Task
from hpcseq.backends.slurm import allocation as slurm_allocation
from hpcseq.backends.slurm.backend import SlurmBackend
from hpcseq.config.schema import Config
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.records import Submission

LOCAL: Backend = LocalBackend()
SLURM: Backend = SlurmBackend()
# Work on several backends goes in this order, so that a scheduler that is down holds up no other.
# `detect` takes the last one that `is_here`. LOCAL always is, so one before it is never detected.
ALL = (LOCAL, SLURM)


def of_config(config: Config) -> Backend:
    """Return the backend that `cluster.kind` names."""
    return next(backend for backend in ALL if backend.kind == config.cluster.kind)


def of_submission(submission: Submission) -> Backend:
    """Return the backend that a stored submission went to, by its `Destination`."""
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
    return local_allocation.current_task(words)


def batch_job_of(batch: JobBatch) -> BatchJob:
    """Return the job whose batch script started this process, or raise Superseded."""
    return slurm_allocation.current_job(batch)
