"""Writes a survivor's checkpoint into memory, and gives it to the rank's keeper to hold."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import torch

from hpcseq.ipc import memory_checkpoint
from hpcseq.ipc.heartbeat import SharedMemoryFolder
from hpcseq.ipc.memory_checkpoint import AskForRoom, Hold, Label, MemoryCheckpoint
from hpcseq.worker.checkpoint import checksums, state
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
    """A checkpoint on its way to the keeper. All files but `objects.pt` are written into `dir`."""

    def __init__(self, shared: SharedMemoryFolder, size: int) -> None:
        self._keeper = shared.memory_socket
        with ExitStack() as stack:
            self.dir = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=shared.dir)))
            self._objects = stack.enter_context(MemoryFile(size))
            self.close = stack.pop_all().close

    def write_objects(self, states: dict[str, Any]) -> None:
        try:
            torch.save(states, self._objects)  # type: ignore[arg-type]
        except RuntimeError as error:
            raise state.storage_fault(error) or error from None

    def hand_over(self, label: Label) -> None:
        """Give the keeper the finished checkpoint. Until then no other process can see it."""
        paths = (path for path in self.dir.rglob("*") if path.is_file())
        table = {str(path.relative_to(self.dir)): path.read_bytes() for path in paths}
        with MemoryFile(0) as others:
            others.write(msgspec.msgpack.encode(table))
            checkpoint = MemoryCheckpoint(label, [self._objects.seal(), others.seal()])
        answer, _ = memory_checkpoint.ask(self._keeper, Hold(label), checkpoint.descriptors)
        checkpoint.close()
        if not answer.is_granted:
            raise OSError("the keeper did not take it")
