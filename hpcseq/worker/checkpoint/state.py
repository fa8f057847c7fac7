"""State dicts as files, and loading them into the objects, however those are now sharded."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_with_path

from hpcseq.runs import files
from hpcseq.runs.checkpoints import SHARDS_DIR, RankIndex, rank_file
from hpcseq.worker import exactness
from hpcseq.worker.checkpoint import per_rank, zero
from hpcseq.worker.checkpoint.mapped_file import MappedFile
from hpcseq.worker.group import Peers


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def of(item: Stateful) -> Any:
    """This rank's state of an object."""
    return zero.local_state(item) if zero.is_zero(item) else item.state_dict()


def load(objects: Mapping[str, Stateful], folder: Path, peers: Peers) -> None:
    """Restore the objects from a checkpoint, with no second copy of their state in host memory."""
    for item in objects.values():
        # torch would hold the old moments on the device until it has made all the new ones.
        if getattr(type(item), "load_state_dict", None) is torch.optim.Optimizer.load_state_dict:
            cast(torch.optim.Optimizer, item).state.clear()
    saved = _Saved(folder)
    _restore(objects, saved, peers)
    saved.release()


class _Saved:
    """The ranks' states in a checkpoint. Each file is mapped when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.index = folder, RankIndex.read(folder)
        self._mapped: list[MappedFile] = []
        self._contents: dict[int, Any] = {}

    def owners(self, name: str) -> list[int]:
        return self.index.owners.get(name, []) if self.index else []

    def state(self, name: str, rank: int) -> Any:
        owner = owners[rank] if (owners := self.owners(name)) else 0
        if name not in (content := self._content(owner)):
            raise KeyError(f"{self.folder} has no {name}; start afresh with `run --fresh`")
        if owner:
            return per_rank.completed(content[name], self._content(0).get(name))
        return content[name]

    def release(self) -> None:
        self._contents.clear()
        for file in self._mapped:
            file.release()

    def _content(self, rank: int) -> Any:
        if rank not in self._contents:
            files.refresh(path := rank_file(self.folder, rank))
            self._mapped.append(file := MappedFile(path))
            try:
                self._contents[rank] = file.load()
            except RuntimeError:  # not every file system or subclass allows it; other errors recur
                self._contents[rank] = read(path)
        return self._contents[rank]


def _restore(objects: Mapping[str, Stateful], saved: _Saved, peers: Peers) -> None:
    if saved.index and saved.index.size != peers.size:
        states = _for_another_size(objects, saved, saved.index, peers)
    else:
        states = {name: saved.state(name, peers.rank) for name in objects}
    if (saved.folder / SHARDS_DIR).exists():
        states = _with_shards(objects, states, saved, peers)
    for name, item in objects.items():
        if zero.is_zero(item):
            zero.load(item, states[name])
        else:
            item.load_state_dict(states[name])


def _for_another_size(
    objects: Mapping[str, Stateful], saved: _Saved, index: RankIndex, peers: Peers
) -> dict[str, Any]:
    """Rank 0's states. Refuses if ranks had weights or moments that none would now get."""
    zeros = [name for name, item in objects.items() if zero.is_zero(item)]
    if stuck := [name for name in index.partitioned if name in objects and name not in zeros]:
        raise ValueError(
            f"each of {index.size} ranks saved its own {' and '.join(stuck)} in {saved.folder}, "
            f"and only DTensors can be divided anew among {peers.size}; "
            f"resume on {index.size} ranks"
        )
    states = {name: saved.state(name, 0) for name in objects}
    for name in zeros:
        for owner in set(saved.owners(name)):
            parts = states[name]["state"] | saved.state(name, owner)["state"]
            states[name] = states[name] | {"state": parts}
    lost = [name for name in objects if saved.owners(name) and name not in zeros]
    if lost and peers.rank == 0:
        exactness.report(
            f"the state of {' and '.join(lost)} differed between the {index.size} ranks that "
            f"saved it, and all {peers.size} go on with rank 0's"
        )
    return states


def _with_shards(objects: Mapping[str, Stateful], states: Any, saved: _Saved, peers: Peers) -> Any:
    """The states, with a DTensor in the place of each stub."""
    import torch.distributed.checkpoint as dcp

    layouts = _layouts(objects, states)
    stubs = {keystr(path): leaf for path, leaf in tree_leaves_with_path(states)}
    shards = {
        key: _room_for(key, stub, layouts.get(key))
        for key, stub in stubs.items()
        if isinstance(stub, torch.Tensor) and stub.is_meta
    }
    named = {per_rank.shard_key(key, each, saved.index): each for key, each in shards.items()}
    dcp.load(named, checkpoint_id=saved.folder / SHARDS_DIR, process_group=peers.group)  # type: ignore[attr-defined]
    return tree_map_with_path(lambda path, leaf: shards.get(keystr(path), leaf), states)


def write(state: object, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            raise storage_fault(error) or error from None


def write_rank(states: object, folder: Path, rank: int) -> None:
    """Write a rank's file of a checkpoint."""
    (path := rank_file(folder, rank)).parent.mkdir(exist_ok=True)
    write(states, path)


def read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def storage_fault(error: BaseException) -> OSError | None:
    """torch buries a failed write under an error of its own."""
    found = (each for each in (error, error.__context__) if isinstance(each, OSError))
    return next(found, None)


def shards_of(states: Mapping[str, Any]) -> dict[str, Any]:
    # A program that has DTensors has imported them, and no other should pay for that import.
    if not (module := sys.modules.get("torch.distributed.tensor")):
        return {}
    leaves = tree_leaves_with_path(states)
    return {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, module.DTensor)}


def _layouts(objects: Mapping[str, Stateful], saved: Mapping[str, Any]) -> dict[str, Any]:
    """For each saved shard, a live tensor that is cut among the ranks as it must now be."""
    live = {name: of(item) for name, item in objects.items()}
    for name, item in objects.items():
        # A fresh optimiser has no moments yet. They are cut like their parameters.
        if isinstance(item, torch.optim.Optimizer):
            parameters = [each for group in item.param_groups for each in group["params"]]
            live[name]["state"] = {
                index: dict.fromkeys(moments, parameters[index])
                for index, moments in saved[name]["state"].items()
            }
    return shards_of(live)


def _room_for(key: str, stub: torch.Tensor, layout: torch.Tensor | None) -> torch.Tensor:
    if layout is None or layout.shape != stub.shape:
        raise ValueError(
            f"{key} was saved in shards, and no live DTensor of its shape shows how to cut it; "
            "have its object's state_dict() hold one before the Loop is made"
        )
    return torch.empty_like(layout, dtype=stub.dtype, requires_grad=False)
