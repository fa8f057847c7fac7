"""Telling the keeper how long a rank has stood in one collective, before its loop has begun.

Loading data may take any time, so silence proves nothing there. But a bad fabric hangs every rank
in its first collective, usually that of `DistributedDataParallel(...)`.
"""

import re
import sys
import threading
import time
from types import FrameType

from hpcseq.ipc.heartbeat import Heartbeat, Phase
from hpcseq.worker.emergency_save import leave_signals_to_the_main_thread

_COLLECTIVES = re.compile(r"torch/(distributed/(distributed_c10d|utils)\.py|nn/parallel/)")


def watch(heartbeat: Heartbeat) -> None:
    threading.Thread(target=_count_seconds, args=[heartbeat], daemon=True).start()


def _count_seconds(heartbeat: Heartbeat) -> None:
    leave_signals_to_the_main_thread()
    main = threading.main_thread().ident or 0
    while heartbeat.phase == Phase.PREPARING:
        is_waiting = _is_in_the_same_collective(sys._current_frames().get(main))
        heartbeat.waiting_s = heartbeat.waiting_s + 1 if is_waiting else 0
        time.sleep(1)
    heartbeat.waiting_s = 0


def _is_in_the_same_collective(innermost: FrameType | None) -> bool:
    """Whether this very call was seen at the last look."""
    if not (innermost and _COLLECTIVES.search(innermost.f_code.co_filename)):
        return False
    # A mark that only a debugger reads. Holding on to the frame would keep its tensors alive.
    is_new, innermost.f_trace_lines = innermost.f_trace_lines, False
    return not is_new
