"""A rank's adapter for CPython: no other module of `worker` uses the interpreter's internals.

The tests run on CPython 3.11, and parts of them have run on 3.10, 3.13 and 3.14.
"""

import sys
import threading
from types import FrameType


def main_thread_frame() -> FrameType | None:
    """Return the innermost frame of the main thread. Any thread may ask."""
    return sys._current_frames().get(threading.main_thread().ident or 0)


def mark_frame(frame: FrameType) -> bool:
    """Mark a running call, and return whether it was marked already.

    The mark is a flag that only a debugger reads. Holding on to the frame instead would keep its
    tensors alive.
    """
    was_marked = not frame.f_trace_lines
    frame.f_trace_lines = False
    return was_marked
