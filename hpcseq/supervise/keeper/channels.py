"""A keeper's end of what it shares with its running rank: the heartbeat, and two FIFOs.

Only a program that uses the worker API listens. With any other, every request returns at once.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hpcseq.ipc import flight_recorder, rank_state
from hpcseq.ipc.heartbeat import EmergencySaveState, Heartbeat, SharedMemoryFolder
from hpcseq.supervise.clock import TICK_S, AwakeClock

_DUMP_S, _DUMP_POLL_S = 5, 0.01
_SAVE_POLL_S = 0.002
_ANSWER_S = 2  # for the rank to begin saving: native code may hold the GIL for ever


class RankChannels:
    """Creates the rank's shared-memory folder. The rank's `ProcessTree` removes it."""

    def __init__(self, rank: int, staging_dir: Path) -> None:
        self._rank, self._staging_dir = rank, staging_dir
        self.folder = SharedMemoryFolder.create()
        self.heartbeat = Heartbeat.open(self.folder.heartbeat)

    async def dump_flight_recorders(self) -> None:
        """Ask the rank to dump its flight recorders, and wait a few seconds at most."""
        fifo, clock = flight_recorder.request_fifo(self.folder), AwakeClock()
        with suppress(OSError):  # nobody listens
            with os.fdopen(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
                pipe.write(b"?")
            while fifo.exists() and clock.now() < _DUMP_S:
                await asyncio.sleep(_DUMP_POLL_S)

    async def emergency_save(self, deadline_s: float, is_stopped: Callable[[], bool]) -> None:
        """Ask the rank for an emergency save, and wait until it is done or the deadline is past."""
        clock = AwakeClock()
        if self._save_is(EmergencySaveState.ARMED):
            fifo = self.folder.emergency_save_fifo
            with suppress(OSError), fifo.open("r+b", buffering=0) as pipe:
                pipe.write(b"!")
        while self._save_is(EmergencySaveState.ARMED):
            if clock.now() >= _ANSWER_S or is_stopped():
                break
            await asyncio.sleep(_SAVE_POLL_S)
        if self._save_is(EmergencySaveState.ARMED):  # it did not answer
            await self.publish_rank_state()
        while self._save_is(EmergencySaveState.RUNNING) and clock.now() < deadline_s:
            await asyncio.sleep(min(TICK_S, _SAVE_POLL_S + clock.now() / 50))

    async def publish_rank_state(self) -> None:
        """Publish the state that the rank keeps in shared memory, for a rank that cannot."""
        await asyncio.to_thread(
            rank_state.publish, self.folder.rank_state, self._staging_dir, self._rank
        )

    def _save_is(self, state: EmergencySaveState) -> bool:
        return bool(self.heartbeat.emergency_save == state)
