"""Writes a survivor's checkpoint into memory, and gives it to the rank's keeper to hold."""

import io
import sys
from pathlib import Path
from typing import IO, Any, cast

import msgspec
import torch

from hpcseq.ipc import memory_checkpoint
from hpcseq.ipc.heartbeat import SharedMemoryFolder
from hpcseq.ipc.memory_checkpoint import AskForRoom, Hold, Label, MemoryCheckpoint
from hpcseq.runs.checkpoints import LOOP_FILE, RANK_INDEX_FILE, RankIndex, rank_file
from hpcseq.worker.checkpoint import checksums, state
from hpcseq.worker.checkpoint.loop_state import LoopFile
from hpcseq.worker.checkpoint.memory_file import MemoryFile

_LARGE_BYTES = 8 << 20  # a smaller state is on the disk as soon


def size_of(states: dict[str, Any]) -> int:
    """Return about how many bytes `torch.save` writes, which stores each storage whole and once."""
    sizes = {}
    for _, each in state.tensors_by_path(states):
        if checksums.is_plain(each):
            storage = each.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
        elif each.layout == torch.strided:
            sizes[id(each)] = each.numel() * each.itemsize
    return sum(sizes.values())


def is_wanted(shared: SharedMemoryFolder, size: int) -> bool:
    """Return whether a state of so many bytes is large, and the keeper would hold it."""
    if size <= _LARGE_BYTES or sys.platform != "linux":
        return False
    return memory_checkpoint.ask(shared.memory_socket, AskForRoom(size))[0].is_granted


class Draft:
    """A checkpoint on its way to the keeper. No other process can see it before `hand_over`."""

    def __init__(self, size: int) -> None:
        self._objects = MemoryFile(size)
        self._others: dict[str, bytes] = {}  # by their paths in the checkpoint

    def write_rank(self, states: dict[str, Any], rank: int) -> None:
        if rank:
            self._others[str(rank_file(Path(), rank))] = _serialised(states)
        else:
            try:
                torch.save(states, cast(IO[bytes], self._objects))
            except RuntimeError as error:
                raise state.storage_fault(error) or error from None

    def hand_over(
        self, index: RankIndex, loop: LoopFile, label: Label, shared: SharedMemoryFolder
    ) -> None:
        """Add the last files, and give the checkpoint to the keeper. Raises OSError on failure."""
        self._others[LOOP_FILE] = _serialised(loop.content)
        if index.owners:
            self._others[RANK_INDEX_FILE] = msgspec.json.encode(index)
        with MemoryFile(0) as others:
            others.write(msgspec.msgpack.encode(self._others))
            checkpoint = MemoryCheckpoint(label, [self._objects.seal(), others.seal()])
        answer, _ = memory_checkpoint.ask(shared.memory_socket, Hold(label), checkpoint.descriptors)
        checkpoint.close()
        if not answer.is_granted:
            raise OSError("the keeper did not take it")

    def close(self) -> None:
        self._objects.close()


def _serialised(content: object) -> bytes:
    file = io.BytesIO()
    torch.save(content, file)
    return file.getvalue()
