"""The state dicts of the program's objects: getting, searching, writing and reading them."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Protocol, cast

import torch
from torch import Tensor, nn

from hpcseq.runs.block_sums import FileSums, HashingFile
from hpcseq.runs.checkpoints import rank_file
from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import checksums, hashing, zero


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


def write(state: object, path: Path) -> FileSums:
    """Write and sync a state with `torch.save`. Raises OSError if the disk refuses it."""
    with HashingFile(path, on_block=hashing.beat_if_saving) as file:
        try:
            torch.save(state, cast(IO[bytes], file))
        except RuntimeError as error:
            raise storage_fault(error) or error from None
    return file.sums


def write_rank(states: object, folder: Path, rank: int) -> dict[str, FileSums]:
    """Write a rank's file of a checkpoint, and return its sums for `Checkpoints.commit`."""
    path = rank_file(folder, rank)
    path.parent.mkdir(exist_ok=True)
    return {str(path.relative_to(folder)): write(states, path)}


def read(path: Path) -> Any:
    """Read a state onto the CPU, without running any pickled code."""
    return torch.load(path, map_location="cpu", weights_only=True)


def storage_fault(error: BaseException) -> OSError | None:
    """Return the failed write behind an error, if any: torch buries it under one of its own."""
    found = (each for each in (error, error.__context__) if isinstance(each, OSError))
    return next(found, None)
