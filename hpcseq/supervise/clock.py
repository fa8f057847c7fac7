"""The keepers' clock and timeouts."""

import time

from hpcseq.config.schema import Restart

TICK_S = 0.5
GATHERING_S = 300  # for all keepers to connect: Python may start slowly from a shared file system


class AwakeClock:
    """A monotonic clock that pauses while the process is suspended, so that no timeout expires.

    It must be read at least once a tick.
    """

    def __init__(self) -> None:
        self._awake_s = 0.0
        self._read_at = time.monotonic()

    def now(self) -> float:
        previous, self._read_at = self._read_at, time.monotonic()
        self._awake_s += min(self._read_at - previous, 2 * TICK_S)
        return self._awake_s


def patience_s(policy: Restart) -> float:
    """Return how long a keeper may be silent before it counts as lost."""
    return min(60, max(10, policy.hang_after_s or 60))
