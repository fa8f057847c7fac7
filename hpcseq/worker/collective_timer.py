"""Tells the keeper how long a rank has been waiting in one collective, before its loop has begun.

Loading data may take any time, so a missing heartbeat proves nothing there. But a bad fabric hangs
every rank in its first collective, usually that of `DistributedDataParallel(...)`.
"""

import re
import threading
import time

from hpcseq.ipc.heartbeat import Heartbeat, Phase
from hpcseq.worker import cpython_internals
from hpcseq.worker.threads import leave_signals_to_the_main_thread

_COLLECTIVE_FILES = re.compile(r"torch/(distributed/(distributed_c10d|utils)\.py|nn/parallel/)")


def start(heartbeat: Heartbeat) -> None:
    """Start a thread that keeps `heartbeat.waiting_s` up to date until the loop begins."""
    threading.Thread(target=_count_seconds, args=[heartbeat], daemon=True).start()


def _count_seconds(heartbeat: Heartbeat) -> None:
    leave_signals_to_the_main_thread()
    while heartbeat.phase == Phase.PREPARING:
        heartbeat.waiting_s = heartbeat.waiting_s + 1 if _mark_collective() else 0
        time.sleep(1)
    heartbeat.waiting_s = 0


def _mark_collective() -> bool:
    """Mark the collective that the main thread is in, and return whether it was marked already."""
    frame = cpython_internals.main_thread_frame()
    if frame is None or not _COLLECTIVE_FILES.search(frame.f_code.co_filename):
        return False
    return cpython_internals.mark_frame(frame)
