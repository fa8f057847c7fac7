"""Requeueing a job with spare nodes once Slurm has taken its batch host away.

Under `--no-kill` Slurm removes that node like any other, and leaves the job running without its
script until the time limit. So the keepers that have lost keeper 0 watch for this. They ask Slurm
and not each other, since a node that was cut off and replaced has lost keeper 0 too.
"""

import random
import threading
from contextlib import suppress

from hpcseq.backends.protocol import BackendError, Task
from hpcseq.backends.slurm import commands
from hpcseq.backends.slurm.allocation import SlurmAllocation
from hpcseq.console import notice
from hpcseq.errors import UsageError

_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _BACKOFF = 2, 60, 1.3
_NODES_A_PAUSE = 16  # a larger job's keepers pause longer, so that together they ask no more often


def watch(task: Task, is_signalled: threading.Event, has_keeper_0_run: bool) -> None:
    """Block until the run or the allocation has ended, or the keeper is signalled.

    A script whose keeper 0 never ran waits for all other keepers, so they must not wait for it.
    """
    allocation = task.allocation
    assert isinstance(allocation, SlurmAllocation)
    pause_s, scale = float(_FIRST_PAUSE_S), max(1, task.nodes / _NODES_A_PAUSE)
    if task.local_index:  # a node's other keepers, together, ask no more often than its first
        scale *= task.task_count // task.nodes
    is_elected = False
    while not is_signalled.wait(pause_s * scale * random.uniform(0.5, 1)):
        pause_s = min(_LONGEST_PAUSE_S, _BACKOFF * pause_s)
        with suppress(BackendError, OSError, UsageError):  # Slurm or the root may be out of reach
            if not (job := _look_up(allocation)):
                return
            batch_host, hosts = job
            if batch_host in hosts:
                if task.run.final_state(task.submission):
                    return
                if not has_keeper_0_run and _responds(batch_host):
                    return
            elif is_elected := is_elected or _elect(task):
                notice(f"Slurm has taken the batch host {batch_host} out of the job")
                _leave(task, allocation)
                return


def _look_up(allocation: SlurmAllocation) -> tuple[str, list[str]] | None:
    """Return the job's batch host and the nodes that it has left, or None if it is ending."""
    job = commands.jobs([allocation.job_id]).get(allocation.job_id)
    if not job or job.restarts != allocation.restarts:
        return None
    if job.state not in commands.STATES_WITH_NODES:
        return None
    listing = commands.call("squeue", "-h", "-j", allocation.job_id, "-O", "BatchHost:|,NodeList:")
    batch_host, _, node_list = listing.strip().partition("|")
    if not node_list:
        return None
    return batch_host, commands.call("scontrol", "show", "hostnames", node_list).split()


def _responds(host: str) -> bool:
    return "*" not in commands.call("sinfo", "-h", "-a", "-N", "-n", host, "-o", "%t")


def _elect(task: Task) -> bool:
    """Return whether this keeper is the first to act. Two might each submit a successor job."""
    rendezvous_file = task.run.rendezvous_file(task.submission, task.allocation.name)
    try:
        rendezvous_file.with_name(f"{rendezvous_file.name}.orphaned").touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:  # on a full disk, or if the run is deleted, the nodes must still be freed
        pass
    return True


def _leave(task: Task, allocation: SlurmAllocation) -> None:
    """Get the run its next allocation, and end this one, which no script is left to end."""
    try:
        allocation.request_next(task.run, task.submission)
    except BackendError as error:
        if error.is_transient:
            raise
        notice(f"Slurm neither requeued the job nor took a new one ({error})")
    if _look_up(allocation):  # it was not requeued, and a successor may wait for its end
        commands.cancel([allocation.job_id])
