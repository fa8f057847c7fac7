"""Cancelling and waiting for runs."""

import math
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from hpcseq.backends.local import machine
from hpcseq.backends.slurm import commands
from hpcseq.errors import UsageError
from hpcseq.monitor.status import Observer, Status
from hpcseq.runs.folder import RunFolder

_POLL_S = 0.1
_QUEUE_EXIT_S = 3
_DELETION_S = 2  # for an `rm -r` that has begun to reach run.json


def cancel(runs: Sequence[RunFolder]) -> list[Status]:
    """Ask the live ones to save and stop, and return them."""
    live = [status for status in Observer().look(runs) if status.is_live]
    for status in live:
        if (queue := status.queue) and queue.host != socket.gethostname():
            raise UsageError(f"{status.run.id} runs on {queue.host}; cancel it from there")
        if status.other_cluster and status.state == "running":
            raise UsageError(
                f"{status.run.id} runs on the cluster {status.other_cluster}; cancel it from there"
            )
    # Another cluster's job sees the mark when it starts. Its id would name a different job here.
    on_slurm = [status for status in live if _is_on_this_slurm(status)]
    for status in live:
        if not _is_on_this_slurm(status):
            _cancel_by_mark(status)
    _cancel_jobs(on_slurm)
    return live


def _is_on_this_slurm(status: Status) -> bool:
    return bool(status.job_id) and not status.other_cluster


def _cancel_by_mark(status: Status) -> None:
    """Leave the mark, and signal a local keeper, which does not look for it while ranks run."""
    assert status.submission
    try:
        status.run.request_cancel(status.submission.number)
    except OSError as error:
        if not (status.queue and _interrupt_keeper(status.run)):
            raise UsageError(
                f"cannot cancel {status.run.id}, since its folder cannot be written "
                f"({error.strerror}); try again once it can"
            ) from None
    else:
        if status.submission.local:
            _interrupt_keeper(status.run)


def _interrupt_keeper(run: RunFolder) -> bool:
    """Return whether there was a keeper to signal. To a keeper, SIGINT means cancel."""
    if (attempt := run.last_attempt()) and attempt.ranks:
        keeper = attempt.ranks[0]
        if machine.is_alive(keeper.host, keeper.keeper_pid, attempt.started):
            with suppress(ProcessLookupError):
                os.kill(keeper.keeper_pid, signal.SIGINT)
                return True
    return False


def _cancel_jobs(statuses: Sequence[Status]) -> None:
    """Call `scancel` before leaving marks, so that a cancel that fails has no later effect."""
    commands.cancel([status.job_id for status in statuses if status.job_id])
    for status in statuses:
        assert status.submission
        with suppress(OSError):  # the job is cancelled all the same
            status.run.request_cancel(status.submission.number)
    # A job may have made way for a successor before it could see the mark.
    moved = [status.run for status in statuses if _has_successor(status)]
    successors = filter(_is_on_this_slurm, Observer().look(moved))
    with suppress(commands.SlurmError):  # a successor also sees the mark when it starts
        commands.cancel([status.job_id for status in successors if status.job_id])


def _has_successor(status: Status) -> bool:
    latest = status.run.submission()
    return latest is not None and status.job_id in latest.earlier_jobs


def wait(
    runs: Sequence[RunFolder],
    show: Callable[[Sequence[Status]], None] = lambda _: None,
    timeout_s: float | None = None,
    longest_pause_s: float = _POLL_S,
) -> list[Status]:
    """Wait until no run is live, showing those that were at the look before.

    A run whose folder is deleted meanwhile counts as failed, and its status has no submission.
    """
    observer = Observer()
    latest: dict[RunFolder, Status] = {}
    live, pause_s = list(runs), _POLL_S
    deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
    while live:
        began = time.monotonic()
        try:
            statuses = observer.look(live)
            show([status for status in statuses if status.submission])
        except (UsageError, OSError):
            time.sleep(_DELETION_S)
            if not (deleted := {run for run in live if not run.exists}):
                raise
            latest |= {run: Status.unrecorded(run) for run in deleted}
            live = [run for run in live if run not in deleted]
            continue
        latest |= {status.run: status for status in statuses}
        live = [status.run for status in statuses if status.is_live]
        if live and time.monotonic() >= deadline:
            raise TimeoutError(f"{live[0].id} has not ended after {timeout_s} s")
        pause_s = min(longest_pause_s, 1.02 * pause_s)
        time.sleep(max(pause_s, 5 * (time.monotonic() - began)) if live else 0)
    _await_local_queues([latest[run] for run in runs])
    return [latest[run] for run in runs]


def _await_local_queues(statuses: Sequence[Status]) -> None:
    """Let the last processes exit. A queue that has other runs to do is not waited for long."""
    queues = {status.queue for status in statuses if status.queue}
    deadline = time.monotonic() + _QUEUE_EXIT_S
    while time.monotonic() < deadline:
        if not any(machine.is_alive(queue.host, queue.pid, queue.time) for queue in queues):
            return
        time.sleep(_POLL_S / 5)
