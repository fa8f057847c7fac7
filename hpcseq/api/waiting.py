"""Waiting for runs to end, and cancelling them."""

from collections.abc import Callable, Sequence

from hpcseq.api.states import STATES
from hpcseq.launch import control
from hpcseq.monitor.status import Status
from hpcseq.runs.folder import RunFolder

# Is called at each look at the runs, with the statuses of those that were live at the look before.
Watch = Callable[[Sequence[Status]], None]
# Makes the `Watch` that shows some runs' progress. Its caller does not know the runs beforehand.
WatchFactory = Callable[[Sequence[RunFolder]], Watch]

WATCHED_PAUSE_S = 0.5  # between looks, for a person who watches: a local run may need every core


def wait(
    runs: Sequence[RunFolder],
    watch: Watch | None = None,
    *,
    timeout_s: float | None = None,
    longest_pause_s: float = WATCHED_PAUSE_S,
) -> list[Status]:
    """Wait until all the runs have ended, and return their statuses in the same order.

    The pauses between looks grow, up to `longest_pause_s` if there is a `watch`. A run whose
    folder is deleted meanwhile counts as failed, and its status has no submission. Raises
    TimeoutError after `timeout_s`.
    """
    if watch:
        statuses = control.wait(runs, watch, timeout_s, longest_pause_s)
    else:
        statuses = control.wait(runs, timeout_s=timeout_s)
    STATES.record_ends(statuses)
    return statuses


def cancel(runs: Sequence[RunFolder]) -> list[Status]:
    """Ask the runs to save and stop, and return the statuses of those that were live.

    This does not wait for them to end.
    """
    try:
        return control.cancel(runs)
    finally:
        STATES.invalidate(runs)
