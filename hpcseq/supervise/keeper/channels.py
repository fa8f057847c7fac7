"""A keeper's end of what it shares with its running rank: the heartbeat, two FIFOs and a socket.

Only a program that uses the worker API listens. With any other, every request returns at once.
"""

import asyncio
import os
import shutil
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hpcseq.ipc import flight_recorder, memory_checkpoint, rank_state
from hpcseq.ipc.heartbeat import EmergencySaveState, Heartbeat, Phase, SharedMemoryFolder
from hpcseq.supervise.clock import TICK_S, AwakeClock
from hpcseq.supervise.startup import hpcseq_node_disk as node_disk

ROOM_MB = 64  # for a node's rank folders: a mapped file on a full disk means SIGBUS
_DUMP_S, _DUMP_POLL_S = 5, 0.01
_SAVE_POLL_S = 0.002
_ANSWER_S = 2  # for the rank to begin saving: native code may hold the GIL for ever


class Place(NamedTuple):
    """Where a keeper creates its ranks' folders."""

    parent: Path | None = None  # on the node's disk; None for /dev/shm
    # Whether the mapped files are links into the keeper's memory, which no busy disk can stall.
    # A container with a user or pid namespace of its own cannot follow them.
    in_keepers_memory: bool = False


class RankChannels:
    """Creates the rank's shared-memory folder. The rank's `ProcessTree` removes it.

    The folder may be removed under a running rank. So this holds its files open, and takes up those
    that the rank makes anew if it had not opened them by then.
    """

    def __init__(self, rank: int, staging_dir: Path, place: Place) -> None:
        self._rank, self._staging_dir = rank, staging_dir
        try:
            has_room = place.parent and node_disk.is_usable(place.parent, ROOM_MB)
            self._create(place if has_room else Place())
        except OSError:  # such as a quota
            self._create(Place())
        self.memory_socket = self._listen()

    def _listen(self) -> socket.socket | None:
        """Open the socket for checkpoints in memory. Without it they go straight to the disk."""
        with suppress(OSError):
            listener = memory_checkpoint.new_socket()
            weakref.finalize(self, listener.close)
            listener.bind(str(self.folder.memory_socket))
            listener.listen(socket.SOMAXCONN)
            return listener
        return None

    def _create(self, place: Place) -> None:
        self.folder = folder = SharedMemoryFolder.create(place.parent)
        try:
            if place.in_keepers_memory and hasattr(os, "memfd_create"):
                for path in (folder.heartbeat, folder.rank_state):
                    memory = self._hold(os.memfd_create(path.name))
                    path.symlink_to(f"/proc/{os.getpid()}/fd/{memory}")
            folder.complete()
            folder.rank_state.touch()
            self.heartbeat = Heartbeat.open(folder.heartbeat)
            self._page = self._hold(os.open(folder.heartbeat, os.O_RDWR))
            self._save_fifos = [self._hold(os.open(folder.emergency_save_fifo, os.O_RDWR))]
            self._rank_state = self._hold(os.open(folder.rank_state, os.O_RDWR))
        except OSError:
            shutil.rmtree(folder.dir, ignore_errors=True)
            raise

    def take_up_new_files(self) -> None:
        """Switch to the files that the rank has made anew, if there are any."""
        folder = self.folder
        with suppress(OSError):
            folder.check_owner()
            if fifo := self._open_if_new(folder.emergency_save_fifo, self._save_fifos[-1]):
                self._save_fifos.append(fifo)  # the rank may still listen on the old one
            if self._uses_another_page() and (
                page := self._open_if_new(folder.heartbeat, self._page)
            ):
                is_stopping, self._page = self.heartbeat.stop, page
                self.heartbeat.remap(page)
                self.heartbeat.stop = is_stopping
            if state := self._open_if_new(folder.rank_state, self._rank_state):
                self._rank_state = state

    def _uses_another_page(self) -> bool:
        """Return whether the rank has left this page alone, and beats in a new one."""
        if Phase(self.heartbeat.phase).in_loop or _is_open_as(self.folder.heartbeat, self._page):
            return False
        return bool(Heartbeat.open(self.folder.heartbeat).beats)

    def _open_if_new(self, path: Path, held: int) -> int | None:
        return None if _is_open_as(path, held) else self._hold(os.open(path, os.O_RDWR))

    def _hold(self, descriptor: int) -> int:
        """Keep a file open for as long as this object lives."""
        weakref.finalize(self, os.close, descriptor)
        return descriptor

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
        self.take_up_new_files()
        if self._save_is(EmergencySaveState.ARMED):
            for fifo in self._save_fifos:
                os.write(fifo, b"!")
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
        self.take_up_new_files()
        await asyncio.to_thread(self._publish_rank_state)

    def _publish_rank_state(self) -> None:
        rank_state.publish_page(partial(os.pread, self._rank_state), self._staging_dir, self._rank)

    def _save_is(self, state: EmergencySaveState) -> bool:
        return bool(self.heartbeat.emergency_save == state)


def _is_open_as(path: Path, descriptor: int) -> bool:
    return os.path.samestat(path.stat(), os.fstat(descriptor))
