"""Ending the jobs of a run whose folder is gone, before a new run takes its id.

Such a job changes no record of the new run, but its program would write into the new folder.
"""

import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import psutil

from hpcseq.backends.slurm import commands
from hpcseq.config.request import Request
from hpcseq.console import notice
from hpcseq.errors import UsageError
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root

_PATIENCE_S = 120
_LOCAL_POLL_S, _SLURM_POLL_S = 0.1, 1


def end(requests: Sequence[Request]) -> None:
    """Stop whatever still works for the ids of these new runs, and wait until it has exited."""
    for root in {Root.of(request.config) for request in requests}:
        own = [request for request in requests if Root.of(request.config) == root]
        runs = set(map(RunFolder.of, own))
        _end(partial(_keepers, runs), _terminate, "process", _LOCAL_POLL_S)
        needs_slurm = not all(request.config.cluster.is_local for request in own)
        if needs_slurm or commands.is_configured():
            # If Slurm does not answer, the job's own keeper 0 finds its folder gone.
            with suppress(commands.SlurmError):
                _end(partial(_jobs, root, runs), commands.cancel, "job", _SLURM_POLL_S)


def _end(
    find: Callable[[], list[str]], stop: Callable[[list[str]], None], kind: str, poll_s: float
) -> None:
    if not (found := find()):
        return
    others = f" and {len(found) - 1:,} more" if len(found) > 1 else ""
    notice(f"stopping {kind} {found[0]}{others}, left by a run whose folder is gone")
    stop(found)
    deadline = time.monotonic() + _PATIENCE_S
    while found := find():
        if time.monotonic() > deadline:
            raise UsageError(
                f"{kind} {found[0]} could still write into the new run; try again once it has ended"
            )
        time.sleep(poll_s)


def _keepers(runs: Collection[RunFolder]) -> list[str]:
    """Return the pids of this machine's keepers of those of the runs that have no folder."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, ValueError, IndexError):
            if (process := psutil.Process(pid)).uids().real == os.getuid():
                words = process.cmdline()
                run = RunFolder(Path(words[words.index("hpcseq.supervise") + 1]))
                if run in runs and not run.exists:  # another submitter may just have made it
                    found.append(str(pid))
    return found


def _terminate(pids: list[str]) -> None:
    for pid in pids:
        with suppress(psutil.Error):
            psutil.Process(int(pid)).terminate()


def _jobs(root: Root, runs: Collection[RunFolder]) -> list[str]:
    """Return the ids of the Slurm jobs of those of the runs that have no folder."""
    members = cache(lambda batch: batch.members() if batch.exists else None)
    claimed = cache(partial(_claimed_batches, root))
    found = []
    for job_id, job in commands.own_jobs().items():
        if job.is_off_its_nodes or not (batch := root.batch_of(Path(job.script))):
            continue
        with suppress(UsageError, IndexError):  # a damaged record proves nothing
            if listed := members(batch):
                run, _ = listed[commands.array_index(job_id)]
                is_orphan = run in runs and not run.exists
            else:  # the whole root was deleted, and with it the record of which run this was
                is_orphan = job.state != "PENDING" and batch.name not in claimed()
            if is_orphan:
                found.append(job_id)
    return found


def _claimed_batches(root: Root) -> set[str]:
    return {submission.batch for run in root.runs() for submission in run.submissions()}
