"""Holds a survivor's checkpoint in memory across attempts, and writes it behind the training.

The ranks give and fetch it through a socket (`ipc/memory_checkpoint.py`). The coordinator says who
writes it, and when it is no longer needed (`coordinator/durability.py`).
"""

import asyncio
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from hpcseq.backends.protocol import Task
from hpcseq.config.schema import Config
from hpcseq.console import notice
from hpcseq.ipc import memory_checkpoint, messages
from hpcseq.ipc.heartbeat import Phase
from hpcseq.ipc.memory_checkpoint import Answer, AskForRoom, Fetch, Hold, MemoryCheckpoint
from hpcseq.runs import files
from hpcseq.supervise.clock import AwakeClock
from hpcseq.supervise.keeper import write_behind
from hpcseq.supervise.keeper.rank import RankProcess
from hpcseq.supervise.keeper.usage.room import FreeMemory, Room

# The write waits this long for the first step, with which it would compete for cores and pages.
_FIRST_STEP_S = 15
_POLL_S = 0.02


@dataclass
class _Write:
    """One try at the write behind."""

    order: messages.WriteBehind
    task: "asyncio.Task[None]" = field(init=False)
    is_abandoned: threading.Event = field(default_factory=threading.Event)

    def is_for(self, order: messages.WriteBehind) -> bool:
        is_same = (self.order.attempt, self.order.label) == (order.attempt, order.label)
        return is_same and not self.is_abandoned.is_set()


class Holder:
    """One keeper's checkpoint in memory, if it has one. A newer one takes the place of an older."""

    def __init__(
        self, task: Task, config: Config, report: Callable[[messages.Message], None]
    ) -> None:
        self._task, self._config, self._report = task, config, report
        limits = filter(None, (config.resources.mem_mb, task.allocation.mem_mb()))
        self._room = Room(min(limits, default=None), FreeMemory())
        self._held: MemoryCheckpoint | None = None
        self._released_before = 0  # an attempt's number
        self._attempt = 0
        self._rank: RankProcess | None = None
        self._write: _Write | None = None

    def held_bytes(self) -> int:
        return sum(self._held.sizes) if self._held else 0

    def add_sample(self, used: messages.Used) -> None:
        """Learn from what the rank uses how much room there is, and free what it has loaded."""
        if self._rank and self._rank.heartbeat.phase != Phase.SILENT:  # no other program saves
            self._room.add(used)
        self._free_if_released()

    # The rank's requests

    async def serve(self, rank: RankProcess, start: messages.Start) -> None:
        """Answer the requests at this rank's socket, which the node's other ranks may use too."""
        self._rank, self._attempt = rank, start.attempt
        self._room.begin_attempt(start.world_size // start.nodes)
        try:
            with suppress(OSError):  # out of files: the ranks then turn to the disk
                while listener := rank.memory_socket:
                    await _readable(listener)
                    with listener.accept()[0] as connection:
                        await _readable(connection)
                        with suppress(OSError):  # the rank has died meanwhile
                            self._answer(connection, rank)
            await asyncio.Event().wait()
        finally:
            self._rank = None
            self._free_if_released()

    def _answer(self, connection: socket.socket, rank: RankProcess) -> None:
        request, descriptors = memory_checkpoint.receive(connection, memory_checkpoint.Request)
        answer, lent = Answer(is_granted=False), []
        match request:
            case AskForRoom(size, peak_mb):
                # If no attempt follows in this allocation, memory would only delay the write.
                policy = self._config.restart
                may_restart = policy.enabled and policy.in_place and not rank.is_stopping.is_set()
                answer = Answer(bool(may_restart) and self._room.has(size, peak_mb))
            case Hold(label):
                self._replace(MemoryCheckpoint(label, descriptors))
                answer = Answer(is_granted=True)
            case Fetch() if self._held:
                answer = Answer(True, self._held.label, self._room.peak_mb)
                lent = self._held.descriptors
        memory_checkpoint.send(connection, answer, lent)

    def _replace(self, checkpoint: MemoryCheckpoint | None) -> None:
        if old := self._held:  # freeing gigabytes takes too long for the event loop
            asyncio.get_running_loop().run_in_executor(None, old.close)
        self._held = checkpoint
        label = checkpoint.label if checkpoint else None
        self._report(messages.Holding(self._task.task_index, label))

    def _free_if_released(self) -> None:
        is_loading = self._rank and self._rank.heartbeat.phase < Phase.FIRST_STEP
        if self._held and self._held.label.attempt < self._released_before and not is_loading:
            self._replace(None)

    # The coordinator's orders

    def obey(self, order: messages.MemoryOrder) -> None:
        write = self._write if self._write and not self._write.task.done() else None
        if isinstance(order, messages.Release):
            self._released_before = max(self._released_before, order.before_attempt)
            self._free_if_released()
        elif order.keeper_id == self._task.task_index:
            if write and write.is_for(order):
                write.order = order  # it may be urgent now
                return
            self._write = _Write(order)
            self._write.task = asyncio.create_task(self._write_behind(self._write))
        if write:
            write.is_abandoned.set()

    async def _write_behind(self, write: _Write) -> None:
        clock, wait_s = AwakeClock(), min(_FIRST_STEP_S, self._config.checkpoint.deadline_s / 4)
        while not (write.order.is_urgent or self._is_write_due() or clock.now() > wait_s):
            if write.is_abandoned.is_set():
                return
            await asyncio.sleep(_POLL_S)
        attempt, label, error = write.order.attempt, write.order.label, "its keeper has dropped it"
        if self._held and self._held.label == label:
            self._report(messages.Writing(label.step, self._task.allocation.host()))
            error = await self._copy_to_disk(self._held, attempt, write.is_abandoned)
        self._report(messages.Written(attempt, label, self._task.allocation.host(), error))

    def _is_write_due(self) -> bool:
        """Return whether the first step is over, or the job is ending and may be killed sooner."""
        if not (rank := self._rank):
            return False
        return rank.heartbeat.phase > Phase.FIRST_STEP or rank.is_stopping.is_set()

    async def _copy_to_disk(
        self, held: MemoryCheckpoint, attempt: int, is_abandoned: threading.Event
    ) -> str:
        run, policy = self._task.run, self._config.checkpoint
        staging = run.write_behind_dir(attempt, held.label.step) / secrets.token_hex(4)
        try:
            own = held.duplicate()
        except OSError as error:
            return str(error)
        return await asyncio.to_thread(write_behind.write, own, run, staging, policy, is_abandoned)

    # The allocation's end

    async def close(self, has_lost_coordinator: bool) -> None:
        """End the write behind. With no coordinator to order one, first make the step durable."""
        held, write = self._held, self._write
        is_needed = has_lost_coordinator and held and held.label.attempt >= self._released_before
        if write:
            if is_needed and held and write.order.label == held.label:
                write.order.is_urgent = True
            else:
                write.is_abandoned.set()
            await write.task
        if is_needed and held and await asyncio.to_thread(self._take_over_write, held):
            error = await self._copy_to_disk(held, self._attempt, threading.Event())
            if error:
                notice(f"could not write step {held.label.step} from memory: {error}")

    def _take_over_write(self, held: MemoryCheckpoint) -> bool:
        """Return whether the step still has to be written, and this keeper is the first to say."""
        run, label = self._task.run, held.label
        folder = run.write_behind_dir(self._attempt, label.step)
        with suppress(OSError):  # another keeper was first, or the folder is revoked
            if not run.is_lost() and run.checkpoints.last_step() < label.step:
                files.refresh(folder)
                if label.attempt == self._attempt:
                    folder.mkdir(exist_ok=True)
                (folder / "taken-over").mkdir()
                return True
        return False


async def _readable(connection: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)
