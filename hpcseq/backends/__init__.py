"""All that differs between Slurm and one machine."""

from collections.abc import Sequence
from pathlib import Path

from hpcseq.backends.local import allocation as local_allocation
from hpcseq.backends.protocol import BatchJob, Task
from hpcseq.backends.slurm import allocation as slurm_allocation
from hpcseq.runs.batch import JobBatch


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
