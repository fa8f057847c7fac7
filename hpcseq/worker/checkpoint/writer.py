"""State on its way into a checkpoint. Each rank writes its shards, and what rank 0 lacks."""

import errno
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hpcseq.runs import files
from hpcseq.runs.checkpoints import LOOP_FILE, SHARDS_DIR, RankIndex, rank_file
from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import per_rank, state
from hpcseq.worker.checkpoint.copier import Copier, tensors_in
from hpcseq.worker.checkpoint.saver import Remainder
from hpcseq.worker.peers import Peers

_LARGE_BYTES = 8 << 20


class Writer:
    def __init__(self, objects: Mapping[str, state.Stateful], peers: Peers) -> None:
        self._objects, self._peers = objects, peers
        self._copier, self._is_checked = Copier(), False

    def prepare(self) -> None:
        """Once the state has its full size, which an optimiser's has after a step."""
        states = {name: state.of(item) for name, item in self._objects.items()}
        if _is_large(states) and self._peers.rank == 0 and not state.shards_of(states):
            self._copier.reserve(states)

    def begin(self, folder: Path, loop_state: object) -> Remainder:
        """Take a copy, where that is worth it, and return the writing. Every rank calls it."""
        states = {name: state.of(item) for name, item in self._objects.items()}
        index, own = per_rank.compare(self._objects, states, self._peers)
        is_first, is_large = self._peers.rank == 0, _is_large(states)
        mine, await_shards, await_ranks = states if is_first else own, None, None
        shards = state.shards_of(states)
        has_shards, has_large_own = bool(shards), False
        if index:  # one large rank sends all to the background, and rank 0 then needs a copy too
            agreed = self._peers.all_reduce_max(is_large, has_shards, _is_large(own))
            is_large, has_shards, has_large_own = map(bool, agreed)
        if has_shards:
            named = {per_rank.shard_key(key, each, index): each for key, each in shards.items()}
            await_shards, mine = self._begin_shards(named, folder), _with_stubs(mine)
        if is_large if is_first else has_large_own:
            mine = self._copier.copy(mine)
        if index:
            await_ranks = self._begin_ranks({} if is_first else mine, folder, has_large_own)

        def write() -> None:
            if await_shards:
                await_shards()
            if await_ranks:
                await_ranks()
            if is_first:
                self._write_first(mine, loop_state, index, folder)

        return Remainder(write, is_large)

    def _write_first(
        self, states: object, loop_state: object, index: RankIndex | None, folder: Path
    ) -> None:
        state.write_rank(states, folder, 0)
        state.write(loop_state, folder / LOOP_FILE)
        if index:
            index.write(folder)
        if not self._is_checked:
            _check_readable(folder)
            self._is_checked = True

    def _begin_ranks(self, own: object, folder: Path, is_large: bool) -> Callable[[], None]:
        """Return a barrier for the files of ranks other than 0. Small ones are written at once."""
        group = self._group if is_large else self._peers.group

        def write() -> list[int]:
            error = torch.zeros(1, dtype=torch.int64, device="cpu")
            try:
                if own:
                    state.write_rank(own, folder, self._peers.rank)
                    files.sync(rank_file(folder, self._peers.rank))
            except OSError as failure:
                error[0] = failure.errno or errno.EIO
            dist.all_reduce(error, dist.ReduceOp.MAX, group)
            return error.tolist()

        written = None if is_large else write()

        def wait() -> None:
            [error] = written or write()
            if error:
                raise OSError(error, os.strerror(error))

        return wait

    def _begin_shards(self, shards: dict[str, Any], folder: Path) -> Callable[[], None]:
        dcp: Any = import_module("torch.distributed.checkpoint")
        writer = torch_internals.shard_writer(folder / SHARDS_DIR)
        future = dcp.async_save(shards, storage_writer=writer, process_group=self._group)

        def wait() -> None:
            try:
                future.result()
            except dcp.api.CheckpointException as error:
                for failure, _ in error.failures.values():
                    if cause := state.storage_fault(failure):
                        raise cause from None
                raise RuntimeError(f"cannot save the shards: {error}") from None

        return wait

    @cached_property
    def _group(self) -> Any:
        """Its collectives run beside those of the training, so they need a group of their own."""
        return dist.new_group(backend="gloo")


def _is_large(states: dict[str, Any]) -> bool:
    return sum(each.numel() * each.itemsize for each in tensors_in(states)) > _LARGE_BYTES


def _with_stubs(states: Any) -> Any:
    """The states, with a tensor that has only a shape and a type in the place of each DTensor."""
    stubs = {
        key: torch.empty(each.shape, dtype=each.dtype, device="meta")
        for key, each in state.shards_of(states).items()
    }
    return torch_internals.replace_leaves(states, stubs)


def _check_readable(folder: Path) -> None:
    """torch saves anything, and refuses only at the resume: say so while the run is young."""
    unsafe_in = torch.serialization.get_unsafe_globals_in_checkpoint
    if refused := {name for path in folder.rglob("*.pt") for name in unsafe_in(path)}:
        raise TypeError(
            f"a state_dict holds {', '.join(sorted(refused))}, which could not be loaded again; "
            "keep to tensors and plain values, or use torch.serialization.add_safe_globals"
        )
