"""Agreeing on whether to stop and whether to save, seldom enough to cost next to nothing."""

import time

from hpcseq.worker.peers import Peers

_EVERY_S, _MOST_STEPS = 1, 16
_UNSETTLED_STEPS = 32  # at an attempt's start, when steps say little of how long later ones take


class StepSync:
    """A vote takes a few milliseconds, so short steps share one. Each vote also sets the next."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._voted_at = peers, time.monotonic()
        self._steps = self._voted_after = self._next_after = 0

    def end_step(self) -> bool:
        """Whether a vote is due."""
        self._steps += 1
        return self._steps >= self._next_after

    def vote(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has it set."""
        now, gap = time.monotonic(), 1
        if self._steps > _UNSETTLED_STEPS and self._peers.size > 1:
            gap = int(_EVERY_S * (self._steps - self._voted_after) / (now - self._voted_at))
        *found, least_gap = self._peers.all_reduce_max(*flags, -min(gap, _MOST_STEPS))
        self._voted_at, self._voted_after = now, self._steps
        self._next_after = self._steps - least_gap
        return list(map(bool, found))
