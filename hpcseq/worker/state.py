"""State dicts as files, and loading them into the objects, however those are now sharded."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_with_path

from hpcseq.runs.checkpoints import OBJECTS_FILE, SHARDS_DIR
from hpcseq.worker.group import Peers
from hpcseq.worker.mapped_file import MappedFile


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def load(objects: Mapping[str, Stateful], folder: Path, peers: Peers) -> None:
    """Restore the objects from a checkpoint, with no second copy of their state in host memory."""
    file = MappedFile(folder / OBJECTS_FILE)
    try:
        states = file.load()
    except RuntimeError:  # not every file system or tensor subclass allows it; other errors recur
        states = read(folder / OBJECTS_FILE)
    _restore(objects, states, folder, peers)
    del states
    file.release()


def _restore(objects: Mapping[str, Stateful], states: Any, folder: Path, peers: Peers) -> None:
    if missing := objects.keys() - states.keys():
        raise KeyError(f"{folder} has no {', '.join(missing)}; start afresh with `run --fresh`")
    if (folder / SHARDS_DIR).exists():
        import torch.distributed.checkpoint as dcp

        layouts = _layouts(objects, states)
        stubs = {keystr(path): leaf for path, leaf in tree_leaves_with_path(states)}
        shards = {
            key: _room_for(key, stub, layouts.get(key))
            for key, stub in stubs.items()
            if isinstance(stub, torch.Tensor) and stub.is_meta
        }
        dcp.load(shards, checkpoint_id=folder / SHARDS_DIR, process_group=peers.group)  # type: ignore[attr-defined]
        states = tree_map_with_path(lambda path, leaf: shards.get(keystr(path), leaf), states)
    for name, item in objects.items():
        item.load_state_dict(states[name])


def write(state: object, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            raise storage_fault(error) or error from None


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
    live = {name: item.state_dict() for name, item in objects.items()}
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
