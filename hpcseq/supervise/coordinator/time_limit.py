"""When the allocation ends, and how long before that the ranks must be asked to stop.

Slurm's own `--signal` comes up to a minute early, and kills ranks that do not expect it.
"""

import asyncio
from contextlib import suppress

from hpcseq.backends.protocol import Allocation, BackendError
from hpcseq.config.schema import Config
from hpcseq.supervise.clock import AwakeClock

# A stop may have to finish a save in the background, and then make its own.
_SAVES_AHEAD = 3
_MAX_LEAD_SHARE = 0.5  # of the allocation
_RESERVE_SHARE, _MAX_RESERVE_S = 0.2, 30  # of the lead, for ending the ranks and the requeue
_SHORTEST_WAIT_S = 2
_ASK_AGAIN_S = (20, 600)  # at least and at most: a limit can be changed


def lead_s(warn_before_s: float, save_s: float, allocation_s: float) -> float:
    """How long before the limit to ask for a stop, given how long the last save took."""
    return max(warn_before_s, min(_SAVES_AHEAD * save_s, _MAX_LEAD_SHARE * allocation_s))


class TimeLimit:
    """Counts down by itself, so it needs no controller. A suspension stops the count."""

    def __init__(self, allocation: Allocation, config: Config, clock: AwakeClock) -> None:
        self._allocation, self._clock, self._began_at = allocation, clock, clock.now()
        self._ends_at = self._began_at + allocation.presumed_time_left_s(config.resources.time_min)
        self.lead_s = self._warn_before_s = config.warn_before_s

    @property
    def left_s(self) -> float:
        return self._ends_at - self._clock.now()

    @property
    def saving_s(self) -> float:
        """The part of the lead that is the ranks'."""
        return self.lead_s - min(_RESERVE_SHARE * self.lead_s, _MAX_RESERVE_S)

    def allow_for(self, save_s: float) -> None:
        self.lead_s = lead_s(self._warn_before_s, save_s, self._ends_at - self._began_at)

    def shortened(self, wait_s: float) -> float:
        """Cut a wait short, so that time remains to close the attempt and requeue."""
        spare_s = self.left_s - (self.lead_s - self.saving_s)
        return min(wait_s, max(_SHORTEST_WAIT_S, spare_s))

    async def follow(self) -> None:
        """Correct the count from Slurm's answers, more often as the end draws near."""
        soonest_s, latest_s = _ASK_AGAIN_S
        while True:
            with suppress(BackendError):
                if (left_s := await asyncio.to_thread(self._allocation.time_left_s)) is not None:
                    self._ends_at = self._clock.now() + left_s
            await asyncio.sleep(min(latest_s, max(soonest_s, (self.left_s - self.lead_s) / 2)))
