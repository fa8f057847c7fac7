"""Checking on this machine's processes, and shielding them from signals."""

import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from hpcseq.runs.records import Process

_CLOCK_SLACK_S = 60


def is_alive(process: Process) -> bool | None:
    """Return whether a recorded process still exists, or None if it is on another host."""
    if process.host != socket.gethostname():
        return None
    import psutil  # slow to import, and `status` seldom needs it

    try:
        found = psutil.Process(process.pid)
        is_pid_reused = found.create_time() > process.time + _CLOCK_SLACK_S
        return not is_pid_reused and found.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def blocking(*signals: signal.Signals) -> Iterator[None]:
    """Block signals in this thread, and so in the commands that it starts.

    Other threads keep their masks. If there are any, the process may still get the signals.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
