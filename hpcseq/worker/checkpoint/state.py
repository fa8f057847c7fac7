"""The state dicts of the program's objects: getting, searching, writing and reading them."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hpcseq.runs.checkpoints import rank_file
from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import checksums, zero


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


Objects = Mapping[str, Stateful]  # what a program gives its `Loop`, by name


def of(item: Stateful) -> Any:
    """Return this rank's state of an object."""
    return zero.local_state(item) if zero.is_zero(item) else item.state_dict()


def of_all(objects: Objects) -> dict[str, Any]:
    return {name: of(item) for name, item in objects.items()}


def parameters_of(objects: Objects) -> Iterator[Tensor]:
    """Yield the parameters of the modules and optimisers. One may come more than once."""
    for item in objects.values():
        if isinstance(item, nn.Module):
            yield from item.parameters()
        elif isinstance(item, torch.optim.Optimizer):
            yield from (each for group in item.param_groups for each in group["params"])


def has_gradients(optimizer: object) -> bool:
    groups = getattr(optimizer, "param_groups", [])
    return any(each.grad is not None for group in groups for each in group["params"])


def tensors_by_path(state: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in nested dicts, lists and tuples, with paths such as `['state'][0]`."""
    if isinstance(state, Tensor):
        yield path, state
    elif isinstance(state, dict):
        for key, value in state.items():
            yield from tensors_by_path(value, f"{path}[{key!r}]")
    elif type(state) in (list, tuple):
        for index, value in enumerate(state):
            yield from tensors_by_path(value, f"{path}[{index}]")


def shards_of(states: Mapping[str, Any]) -> dict[str, Any]:
    """Return the DTensors in the states, by their paths."""
    # A program that has DTensors has imported them, and no other should pay for that import.
    module = sys.modules.get("torch.distributed.tensor")
    if not module:
        return {}
    leaves = torch_internals.leaves_by_path(states)
    return {path: leaf for path, leaf in leaves.items() if isinstance(leaf, module.DTensor)}


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def address(tensor: Tensor) -> int:
    """Return a number that identifies a tensor, and that a plain one shares with its `detach()`."""
    return tensor.data_ptr() if checksums.is_plain(tensor) else id(tensor)


def write(state: object, path: Path) -> None:
    """Write a state with `torch.save`. Raises OSError if the disk refuses it."""
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            raise storage_fault(error) or error from None


def write_rank(states: object, folder: Path, rank: int) -> None:
    """Write a rank's file of a checkpoint."""
    path = rank_file(folder, rank)
    path.parent.mkdir(exist_ok=True)
    write(states, path)


def read(path: Path) -> Any:
    """Read a state onto the CPU, without running any pickled code."""
    return torch.load(path, map_location="cpu", weights_only=True)


def storage_fault(error: BaseException) -> OSError | None:
    """Return the failed write behind an error, if any: torch buries it under one of its own."""
    found = (each for each in (error, error.__context__) if isinstance(each, OSError))
    return next(found, None)
