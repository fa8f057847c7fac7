"""Where one keeper stands."""

import os
import signal
from pathlib import Path
from typing import NamedTuple

from hpcseq.backends.allocation import Allocation, LocalAllocation, SlurmAllocation
from hpcseq.backends.slurm import commands
from hpcseq.runs import unwritable
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.folder import RunFolder, Superseded
from hpcseq.runs.records import Handover

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# `scancel --signal` sends the others to every process of the job, and means them for the program.
KEEPER_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT)


class Placement(NamedTuple):
    run: RunFolder
    submission: int
    allocation: Allocation
    gpus: int  # on this node
    cpus: int  # for this rank
    rank: int
    local_rank: int
    node: int
    nodes: int
    world_size: int

    @classmethod
    def in_slurm(cls, batch: JobBatch) -> "Placement":
        allocation = SlurmAllocation.current(batch.job_log)
        run, submission = member_of(batch, allocation)
        size = run.config().resources
        place = _numbers("SLURM_", "PROCID", "LOCALID", "NODEID", "JOB_NUM_NODES", "NTASKS")
        cpus = size.rank_cpus or int(os.environ["SLURM_CPUS_PER_TASK"])
        return cls(run, submission, allocation, size.gpus_per_node, cpus, *place)

    @classmethod
    def in_queue(
        cls, run: RunFolder, submission: int, allocation: str, gpus: int, cpus: int
    ) -> "Placement":
        run.check_claim()
        names = ("GLOBALID", "LOCALID", "NODEID", "JOB_NUM_NODES", "NTASKS")
        place = _numbers("SUBMITIT_LOCAL_", *names)
        return cls(run, submission, LocalAllocation(allocation), gpus, cpus, *place)

    @property
    def rendezvous_file(self) -> Path:
        return self.run.rendezvous_file(self.submission, self.allocation.name)


def member_of(batch: JobBatch, allocation: SlurmAllocation) -> tuple[RunFolder, int]:
    """Return the run and the submission that this job is for, or raise Superseded.

    The job records itself as the batch's, since its submitter may not have heard of it.
    """
    if not batch.exists:
        raise Superseded(f"this job's folder {batch.dir} is gone")
    this_job = Handover.to_job_of(allocation.job_id)
    if unwritable.retry(lambda: batch.hand_over(this_job)) != this_job:
        raise Superseded("this job's submission was given up, and its run is another job's")
    run, submission = batch.members(allocation.job_id)[commands.array_index(allocation.job_id)]
    run.check_claim()
    return run, submission


def _numbers(prefix: str, *names: str) -> list[int]:
    return [int(os.environ[prefix + name]) for name in names]
