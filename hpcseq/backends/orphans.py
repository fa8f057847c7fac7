"""Ending what still works for a run whose folder is gone, before a new run takes its id.

Such a job changes no record of the new run, but its program would write into the new folder.
"""

import time
from collections.abc import Callable

from hpcseq.console import notice
from hpcseq.errors import UsageError

_TIMEOUT_S = 120


def end(
    find: Callable[[], list[str]], stop: Callable[[list[str]], None], noun: str, poll_s: float
) -> None:
    """Stop the jobs or processes whose ids `find` returns, and wait until it returns none."""
    if not (found := find()):
        return
    others = f" and {len(found) - 1:,} more" if len(found) > 1 else ""
    notice(f"stopping {noun} {found[0]}{others}, left by a run whose folder is gone")
    stop(found)
    deadline = time.monotonic() + _TIMEOUT_S
    while found := find():
        if time.monotonic() > deadline:
            raise UsageError(
                f"{noun} {found[0]} could still write into the new run; try again once it has ended"
            )
        time.sleep(poll_s)
