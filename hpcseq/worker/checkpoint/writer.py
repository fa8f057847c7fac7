"""How a `Loop`'s state gets into a checkpoint: staged on the main thread, and then written.

Rank 0 writes its objects and `loop.pt`. Another rank writes only what differs from rank 0's (see
`per_rank`). DTensors go through `torch.distributed.checkpoint`, each shard from its own rank.
"""

import errno
import os
import threading
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hpcseq.runs import files
from hpcseq.runs.checkpoints import SHARDS_DIR, RankIndex, rank_file
from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import per_rank, state
from hpcseq.worker.checkpoint.loop_state import LoopFile, LoopState
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import Best
from hpcseq.worker.threads import leave_signals_to_the_main_thread

_LARGE_BYTES = 8 << 20  # a smaller state is written at once, with no copy


class LoopWriter:
    """The `Writer` of a `Loop`. See `saver` for when it is called."""

    def __init__(self, objects: state.Objects, loop_state: LoopState, peers: Peers) -> None:
        self._objects = objects
        self._loop_state = loop_state
        self._peers = peers
        self._buffers = _HostBuffers()
        self._load_check = _LoadCheck()

    def reserve_memory(self) -> None:
        """Allocate the host memory for rank 0's copy, ahead of the first save.

        Call it once the state has its full size, which an optimiser's has only after a step.
        """
        states = state.of_all(self._objects)
        if _is_large(states) and self._peers.rank == 0 and not state.shards_of(states):
            self._buffers.reserve(states)

    def stage(self, draft: Path, best: Best) -> "StagedState":
        """Work out this rank's part, and copy it to host memory if it is written later."""
        peers = self._peers
        loop_file = LoopFile(peers.gather(self._loop_state.for_checkpoint()), best, metrics={})
        states = state.of_all(self._objects)
        index, differences = per_rank.compare(self._objects, states, peers)
        part = states if peers.rank == 0 else differences

        shards = state.shards_of(states)
        is_large, has_shards, has_large_differences = _is_large(states), bool(shards), False
        if index:  # one large rank sends all to the background, and rank 0 then needs a copy too
            agreed = peers.all_reduce_max(is_large, has_shards, _is_large(differences))
            is_large, has_shards, has_large_differences = map(bool, agreed)

        shards_written = None
        if has_shards:
            shards_written = self._start_writing_shards(shards, index, draft)
            part = _with_stubs(part)
        needs_copy = is_large if peers.rank == 0 else has_large_differences
        if needs_copy:
            part = self._buffers.copy(part)

        staged = StagedState(
            draft, peers.rank, part, loop_file, index, shards_written, self._load_check, is_large
        )
        if has_large_differences:
            staged.differences_group = self._background_group
        elif index:  # small differences were not copied, so they cannot wait
            staged.write_differences(peers.group)
        return staged

    def _start_writing_shards(
        self, shards: dict[str, Any], index: RankIndex | None, draft: Path
    ) -> Future[Any]:
        """Have torch copy the DTensors now, and write them in a thread of its own."""
        dcp: Any = import_module("torch.distributed.checkpoint")
        named = {per_rank.shard_key(path, each, index): each for path, each in shards.items()}
        writer = torch_internals.shard_writer(draft / SHARDS_DIR)
        future: Future[Any] = dcp.async_save(
            named, storage_writer=writer, process_group=self._background_group
        )
        return future

    @cached_property
    def _background_group(self) -> Any:
        """A group for the collectives that run beside the training's. Making it is a collective."""
        return dist.new_group(backend="gloo")


@dataclass
class StagedState:
    """One rank's part of a checkpoint, between `LoopWriter.stage` and the disk."""

    draft: Path
    rank: int
    part: dict[str, Any]  # all the states on rank 0, and on another rank its differences
    loop_file: LoopFile
    index: RankIndex | None  # None if no rank differs from rank 0
    shards_written: Future[Any] | None
    load_check: "_LoadCheck"
    is_large: bool
    differences_group: Any = None  # a process group, if the differences are left for `write`
    differences_errno: int = 0  # of any rank that could not write its differences

    def write(self) -> None:
        """Finish this rank's part. Raises OSError on every rank if shards or differences fail."""
        if self.shards_written is not None:
            _wait_for_shards(self.shards_written)
        if self.differences_group is not None:
            self.write_differences(self.differences_group)
        if self.differences_errno:
            raise OSError(self.differences_errno, os.strerror(self.differences_errno))
        if self.rank == 0:
            self._write_files_of_rank_0()

    def write_differences(self, group: Any) -> None:
        """Write the files of the other ranks than 0. It ends in a barrier, which shares errors."""
        error = torch.zeros(1, dtype=torch.int64, device="cpu")
        try:
            if self.rank != 0 and self.part:
                state.write_rank(self.part, self.draft, self.rank)
                files.sync(rank_file(self.draft, self.rank))
        except OSError as failure:
            error[0] = failure.errno or errno.EIO
        dist.all_reduce(error, dist.ReduceOp.MAX, group)
        self.differences_errno = int(error)

    def _write_files_of_rank_0(self) -> None:
        state.write_rank(self.part, self.draft, 0)
        self.loop_file.write(self.draft)
        if self.index:
            self.index.write(self.draft)
        self.load_check.run_once(self.draft)


def _wait_for_shards(written: Future[Any]) -> None:
    dcp: Any = import_module("torch.distributed.checkpoint")
    try:
        written.result()
    except dcp.api.CheckpointException as error:
        for failure, _ in error.failures.values():
            if cause := state.storage_fault(failure):
                raise cause from None
        raise RuntimeError(f"cannot save the shards: {error}") from None


def _with_stubs(states: Any) -> Any:
    """Return the states, with a meta tensor of its shape and type in the place of each DTensor."""
    stubs = {
        path: torch.empty(each.shape, dtype=each.dtype, device="meta")
        for path, each in state.shards_of(states).items()
    }
    return torch_internals.replace_leaves(states, stubs)


class _LoadCheck:
    """Checks that an attempt's first checkpoint could be loaded again.

    torch saves anything, and refuses only at the resume, when hours of training may depend on it.
    """

    def __init__(self) -> None:
        self._has_passed = False

    def run_once(self, draft: Path) -> None:
        if self._has_passed:
            return
        unsafe_in = torch.serialization.get_unsafe_globals_in_checkpoint
        if refused := {name for path in draft.rglob("*.pt") for name in unsafe_in(path)}:
            raise TypeError(
                f"a state_dict holds {', '.join(sorted(refused))}, which could not be loaded "
                "again; keep to tensors and plain values, or use "
                "torch.serialization.add_safe_globals"
            )
        self._has_passed = True


class _HostBuffers:
    """Host memory for a copy of the state. It is kept, since new pages cost more than the copy."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._lock = threading.Lock()

    def reserve(self, states: object) -> None:
        """Allocate and touch the buffers for such a state, in the background."""
        sources = [tied[0] for tied in _tied_tensors(states)]
        threading.Thread(target=self._allocate, args=[sources]).start()

    def copy(self, states: dict[str, Any]) -> dict[str, Any]:
        """Copy the states. The buffers are reused, so the result is valid until the next call."""
        with self._lock:
            spare, self._buffers = iter(self._buffers), []
            memo: dict[int, Any] = {}  # tells `deepcopy` which tensors are copied already
            for tied in _tied_tensors(states):
                source, buffer = tied[0].detach(), next(spare, None)
                if buffer is None or (buffer.shape, buffer.dtype) != (source.shape, source.dtype):
                    buffer = _buffer_for(source)
                self._buffers.append(buffer.copy_(source))
                memo |= dict.fromkeys(map(id, tied), buffer)
        return deepcopy(states, memo)

    def _allocate(self, sources: list[Tensor]) -> None:
        leave_signals_to_the_main_thread()
        with self._lock:
            if not self._buffers:  # the first save may have been quicker
                self._buffers = [_buffer_for(each).zero_() for each in sources]


def _tensors_in(states: object) -> list[Tensor]:
    return [leaf for leaf in torch_internals.leaves(states) if isinstance(leaf, Tensor)]


def _is_large(states: dict[str, Any]) -> bool:
    return sum(each.numel() * each.itemsize for each in _tensors_in(states)) > _LARGE_BYTES


def _tied_tensors(states: object) -> list[list[Tensor]]:
    """Return the dense tensors in groups that view the same memory, as tied weights do."""
    found: dict[object, list[Tensor]] = {}
    for each in _tensors_in(states):
        if each.layout == torch.strided and not (each.is_meta or each.is_quantized):
            place = (each.device, each.data_ptr(), each.shape, each.stride(), each.dtype)
            found.setdefault(place, []).append(each)
    return list(found.values())


def _buffer_for(source: Tensor) -> Tensor:
    with torch.cuda.device_of(source):  # or a new thread would start CUDA on GPU 0
        return torch.empty_like(
            source, device="cpu", pin_memory=source.is_cuda, requires_grad=False
        )
