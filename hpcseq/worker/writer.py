"""State on its way into a checkpoint. Rank 0 writes plain values, and each rank its shards."""

from collections.abc import Callable, Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import keystr, tree_map_with_path

from hpcseq.runs.checkpoints import LOOP_FILE, OBJECTS_FILE, SHARDS_DIR
from hpcseq.worker import state
from hpcseq.worker.copier import Copier, tensors_in
from hpcseq.worker.group import Peers
from hpcseq.worker.saver import Remainder

_LARGE_BYTES = 8 << 20


class Writer:
    def __init__(self, objects: Mapping[str, state.Stateful], peers: Peers) -> None:
        self._objects, self._peers = objects, peers
        self._copier, self._is_checked = Copier(), False

    def prepare(self) -> None:
        """Once the state has its full size, which an optimiser's has after a step."""
        states = {name: item.state_dict() for name, item in self._objects.items()}
        if _is_large(states) and self._peers.rank == 0 and not state.shards_of(states):
            self._copier.reserve(states)

    def begin(self, folder: Path, loop_state: object) -> Remainder:
        """Take a copy, where that is worth it, and return the writing."""
        states = {name: item.state_dict() for name, item in self._objects.items()}
        is_large, await_shards = _is_large(states), None
        if shards := state.shards_of(states):
            await_shards = self._begin_shards(shards, folder)
            states = tree_map_with_path(lambda at, leaf: _stub(leaf, keystr(at) in shards), states)
        is_first = self._peers.rank == 0
        if is_large and is_first:
            states = self._copier.copy(states)

        def write() -> None:
            if await_shards:
                await_shards()
            if is_first:
                state.write(states, folder / OBJECTS_FILE)
                state.write(loop_state, folder / LOOP_FILE)
                if not self._is_checked:
                    _check_readable(folder)
                    self._is_checked = True

        return Remainder(write, is_large)

    def _begin_shards(self, shards: dict[str, Any], folder: Path) -> Callable[[], None]:
        dcp: Any = import_module("torch.distributed.checkpoint")
        # Copying ahead takes a CUDA stream in the saving thread, whose device is 0, so every rank
        # would open a context on GPU 0. The public subclass would also replace torch's staging.
        files = dcp.filesystem._FileSystemWriter(folder / SHARDS_DIR, per_thread_copy_ahead=0)
        future = dcp.async_save(shards, storage_writer=files, process_group=self._group)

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


def _stub(leaf: Any, is_sharded: bool) -> Any:
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if is_sharded else leaf


def _check_readable(folder: Path) -> None:
    """torch saves anything, and refuses only at the resume: say so while the run is young."""
    unsafe_in = torch.serialization.get_unsafe_globals_in_checkpoint
    if refused := {*unsafe_in(folder / OBJECTS_FILE), *unsafe_in(folder / LOOP_FILE)}:
        raise TypeError(
            f"a state_dict holds {', '.join(sorted(refused))}, which could not be loaded again; "
            "keep to tensors and plain values, or use torch.serialization.add_safe_globals"
        )
