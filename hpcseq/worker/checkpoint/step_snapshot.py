"""The state of some objects as it was between two steps, for as long as that can be had.

Copying everything at each step would cost too much. So plain values and small tensors are copied.
Weights, optimisers' moments and other large tensors stay where they are, under a checksum.
"""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from hpcseq.worker import nccl
from hpcseq.worker.checkpoint import checksums, per_rank, skeleton, state
from hpcseq.worker.checkpoint.checksums import Checksum

_COPIED_BYTES = 1 << 20  # of tensors, in all
_STATE_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")


class Changed(Exception):
    """The state of the boundary is no longer there."""


class Snapshot(NamedTuple):
    """A rank's state at a boundary. Any rank with the same `watched` can rebuild it."""

    watched: int  # a checksum of the tensors that were left in place
    copied: int  # a checksum of the copy
    copy: bytes


class _Copy(NamedTuple):
    skeleton: bytes
    tensors: dict[int, tuple[str, list[int]]]  # dtype and shape, by their number in the skeleton
    content: bytes  # of those tensors, one after the other


class Boundary:
    """One step's end. Making it waits for the GPU. It holds until a watched tensor is written."""

    def __init__(self, objects: Mapping[str, state.Stateful], last: "Boundary | None") -> None:
        nccl.check_not_aborted()
        self._objects = objects
        states, in_place, self._plain_modules = {}, set(), []
        for name, item in objects.items():
            if isinstance(item, nn.Module) and (tensors := _plain_state(item)) is not None:
                states[name] = tensors
                self._plain_modules.append(name)
            else:
                states[name] = state.of(item)
            if isinstance(item, torch.optim.Optimizer):
                moments = per_rank.tensors_by_path(states[name].get("state"))
                in_place |= {id(each) for _, each in moments}
        rest, found = skeleton.split(states)
        copied = _to_copy(found, in_place, objects)
        self._watched = [each for number, each in enumerate(found) if number not in copied]
        self._places, self._versions = self._look()
        self._checksum: Checksum = (
            last._checksum if last and last._places == self._places else Checksum(self._watched)
        )
        copy = msgspec.msgpack.encode(_copy(rest, copied))
        self.snapshot = Snapshot(self._checksum.compute(), zlib.crc32(copy), copy)
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """For any thread to save in. Raises Changed, before or after, if a tensor was written."""
        with self._beside_a_stuck_collective():
            self._check()
            yield
            self._check()

    def states(self, snapshot: Snapshot) -> dict[str, Any]:
        """The objects' states on the rank that took the snapshot."""
        copy = msgspec.msgpack.decode(snapshot.copy, type=_Copy)
        copied, watched = dict(_unpack(copy)), iter(self._detached)
        numbers = range(len(copied) + len(self._watched))
        tensors = [copied[number] if number in copied else next(watched) for number in numbers]
        states: dict[str, Any] = skeleton.join(copy.skeleton, tensors)
        for name in self._plain_modules:
            whole = self._objects[name].state_dict()  # which also has the modules' versions
            if whole.keys() != states[name].keys():
                raise Changed
            whole.update(states[name])
            states[name] = whole
        return states

    def differences(self, states: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
        """A rank's file in a checkpoint, given its `states` and rank 0's."""
        watched = set(map(id, self._detached))

        def content(state: Any) -> tuple[bytes, list[object]]:
            rest, tensors = skeleton.split(state)
            return rest, [id(t) if id(t) in watched else checksums.digest(t) for t in tensors]

        found = {}
        for name, each in states.items():
            if content(each) != content(first[name]):
                firsts = dict(per_rank.tensors_by_path(first[name]))
                shared = [at for at, t in per_rank.tensors_by_path(each) if t is firsts.get(at)]
                found[name] = per_rank.without(each, shared)
        return found

    @cached_property
    def _detached(self) -> list[Tensor]:
        return [each.detach() for each in self._watched]

    @contextmanager
    def _beside_a_stuck_collective(self) -> Iterator[None]:
        # A kernel's first launch may wait for that collective, but the checksum's have all run.
        if self._device is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.Stream()):
            yield

    def _look(self) -> tuple[list[object], list[int]]:
        return (
            [(per_rank.address(each), each.numel()) for each in self._watched],
            [each._version for each in self._watched if not each.is_inference()],
        )

    def _check(self) -> None:
        # A write through `.data` leaves the version alone, which is what the checksum is for.
        if (
            self._look() != (self._places, self._versions)
            or self._checksum.compute() != self.snapshot.watched
            or any(map(per_rank.is_sharded, self._watched))  # the other shards are out of reach
        ):
            raise Changed


def _plain_state(module: nn.Module) -> dict[str, Tensor] | None:
    """Its parameters and buffers, or None if its `state_dict` may hold anything else."""
    found = {}
    for path, part in module.named_modules(remove_duplicate=False):
        if hasattr(part, "_fsdp_wrapped_module"):  # its `state_dict` is a collective
            return dict(module.named_parameters())
        kind, prefix = type(part), path and f"{path}."
        if part._state_dict_hooks or any(
            getattr(kind, name) is not getattr(nn.Module, name) for name in _STATE_METHODS
        ):
            return None
        for name, each in (*part._parameters.items(), *part._buffers.items()):
            if each is not None and name not in part._non_persistent_buffers_set:
                found[prefix + name] = each
    return found


def _to_copy(
    tensors: list[Tensor], in_place: set[int], objects: Mapping[str, Any]
) -> dict[int, Tensor]:
    """The smallest of the tensors that are neither weights nor moments, by their number."""
    parameters = set(map(per_rank.address, per_rank.parameters_of(objects)))
    sizes = [
        (each.nbytes, number)
        for number, each in enumerate(tensors)
        if id(each) not in in_place
        and per_rank.address(each) not in parameters
        and checksums.is_plain(each)
    ]
    chosen, room = {}, _COPIED_BYTES
    for size, number in sorted(sizes):
        if (room := room - size) < 0:
            break
        chosen[number] = tensors[number]
    return chosen


def _copy(rest: bytes, tensors: Mapping[int, Tensor]) -> _Copy:
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for number, each in tensors.items():
        by_device.setdefault(each.device, {})[number] = each
    kinds = {
        number: (str(each.dtype).removeprefix("torch."), list(each.shape))
        for group in by_device.values()
        for number, each in group.items()
    }
    parts = (list(map(checksums.flat_bytes, group.values())) for group in by_device.values())
    return _Copy(rest, kinds, b"".join(checksums.to_host(torch.cat(each)) for each in parts))


def _unpack(copy: _Copy) -> Iterator[tuple[int, Tensor]]:
    start = 0
    for number, (dtype, shape) in copy.tensors.items():
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        end = start + tensor.nbytes
        checksums.flat_bytes(tensor).numpy().data[:] = copy.content[start:end]
        start = end
        yield number, tensor
