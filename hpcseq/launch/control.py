"""Cancelling and waiting for runs."""

import math
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from hpcseq.config.errors import UsageError
from hpcseq.launch.status import Observer, Status
from hpcseq.runs.run import Run
from hpcseq.scheduler import machine, slurm

_POLL_S = 0.1
_QUEUE_EXIT_S = 3


def cancel(runs: Sequence[Run]) -> list[Status]:
    """Ask the live ones to save and stop, and return them."""
    live = [status for status in Observer().look(runs) if status.is_live]
    for status in live:
        if (queue := status.queue) and queue.host != socket.gethostname():
            raise UsageError(f"{status.run.id} runs on {queue.host}; cancel it from there")
        if status.other_cluster and status.state == "running":
            raise UsageError(
                f"{status.run.id} runs on the cluster {status.other_cluster}; cancel it from there"
            )
    for status in live:
        assert status.submission
        status.run.request_cancel(status.submission.number)
        attempt = status.run.last_attempt()
        if status.submission.local and attempt and attempt.ranks:
            keeper = attempt.ranks[0]
            if machine.is_alive(keeper.host, keeper.keeper_pid, attempt.started):
                with suppress(ProcessLookupError):
                    os.kill(keeper.keeper_pid, signal.SIGTERM)
    # A job may have made way for a successor before it could see the mark.
    moved = [s.run for s in live if s.job_id and s.run.submission() != s.submission]
    # Another cluster's job sees the mark when it starts. Its id would name a different job here.
    here = [s for s in (*live, *Observer().look(moved)) if not s.other_cluster]
    slurm.cancel([status.job_id for status in here if status.job_id])
    return live


def wait(
    runs: Sequence[Run],
    show: Callable[[Sequence[Status]], None] = lambda _: None,
    timeout_s: float | None = None,
    longest_pause_s: float = _POLL_S,
) -> list[Status]:
    """Wait until no run is live, showing those that were at the look before."""
    observer = Observer()
    latest: dict[Run, Status] = {}
    live, pause_s = list(runs), _POLL_S
    deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
    while live:
        began = time.monotonic()
        statuses = observer.look(live)
        show(statuses)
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
