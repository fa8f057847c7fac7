"""The step snapshot: the objects' state at the end of a step, for a just-in-time checkpoint.

Copying everything at each step would cost too much. So plain values and small tensors are copied.
Weights, optimisers' moments and other large tensors stay in place, under a checksum, and the
snapshot is valid until one of those is written.
"""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from hpcseq.worker import nccl, torch_internals
from hpcseq.worker.checkpoint import checksums, flattening, per_rank, state
from hpcseq.worker.checkpoint.checksums import Checksum
from hpcseq.worker.checkpoint.state import Objects

_COPIED_BYTES = 1 << 20  # of tensors, in all


class SnapshotOutdated(Exception):
    """The state that a snapshot left in place has changed."""


class SnapshotData(NamedTuple):
    """The part of a snapshot that can be sent to another rank.

    A rank with the same `in_place_checksum` can rebuild the whole state from it.
    """

    in_place_checksum: int
    copy_checksum: int
    copy: bytes  # an encoded `_Copy`

    @property
    def checksums(self) -> tuple[int, int]:
        return self.in_place_checksum, self.copy_checksum


class _Copy(NamedTuple):
    structure: bytes  # see `flattening`
    tensors: dict[int, tuple[str, list[int]]]  # dtype and shape, by their index in the structure
    content: bytes  # of those tensors, one after the other


class StepSnapshot:
    """One rank's objects at the end of one step. Taking it waits for the GPU."""

    def __init__(self, objects: Objects, previous: "StepSnapshot | None" = None) -> None:
        """Take a snapshot. `previous` lends its checksum's views, if no tensor has moved."""
        nccl.check_not_aborted()
        self._objects = objects
        self._plain_modules: list[str] = []
        states = {}
        for name, item in objects.items():
            plain = (
                torch_internals.plain_module_state(item) if isinstance(item, nn.Module) else None
            )
            if plain is None:
                states[name] = state.of(item)
            else:
                states[name] = plain
                self._plain_modules.append(name)
        structure, tensors = flattening.flatten(states)
        copied = _choose_copied(tensors, states, objects)
        self._in_place = [each for index, each in enumerate(tensors) if index not in copied]
        self.addresses = _addresses(self._in_place)
        self._write_counts = _write_counts(self._in_place)
        self.checksum: Checksum
        if previous and previous.addresses == self.addresses:
            self.checksum = previous.checksum
        else:
            self.checksum = Checksum(self._in_place)
        copy = msgspec.msgpack.encode(_pack(structure, copied))
        self.data = SnapshotData(self.checksum.compute(), zlib.crc32(copy), copy)
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Guard a block that saves the snapshot. Any thread may use it.

        Raises SnapshotOutdated, before or after the block, if a tensor in place has been written.
        """
        with self._on_a_new_stream():
            self._check()
            yield
            self._check()

    def states(self, data: SnapshotData) -> dict[str, Any]:
        """Return the objects' states on the rank that `data` came from."""
        copy = msgspec.msgpack.decode(data.copy, type=_Copy)
        copied, in_place = dict(_unpack(copy)), iter(self._detached)
        indices = range(len(copied) + len(self._in_place))
        tensors = [copied[index] if index in copied else next(in_place) for index in indices]
        states: dict[str, Any] = flattening.unflatten(copy.structure, tensors)
        for name in self._plain_modules:
            whole = self._objects[name].state_dict()  # which also has the modules' versions
            if whole.keys() != states[name].keys():
                raise SnapshotOutdated
            whole.update(states[name])
            states[name] = whole
        return states

    def differences(self, states: dict[str, Any], of_rank_0: dict[str, Any]) -> dict[str, Any]:
        """Return the content of a rank's file in a checkpoint: what its states add to rank 0's."""
        in_place = set(map(id, self._detached))

        def comparable(one_state: Any) -> tuple[bytes, list[object]]:
            structure, tensors = flattening.flatten(one_state)
            return structure, [id(t) if id(t) in in_place else checksums.digest(t) for t in tensors]

        found = {}
        for name, own in states.items():
            if comparable(own) != comparable(of_rank_0[name]):
                theirs = dict(state.tensors_by_path(of_rank_0[name]))
                shared = [path for path, t in state.tensors_by_path(own) if t is theirs.get(path)]
                found[name] = per_rank.without(own, shared)
        return found

    @cached_property
    def _detached(self) -> list[Tensor]:
        return [each.detach() for each in self._in_place]

    @contextmanager
    def _on_a_new_stream(self) -> Iterator[None]:
        """Leave the current CUDA stream, which may be stuck in a collective."""
        # A kernel's first launch may wait for that collective, but the checksum's have all run.
        if self._device is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.Stream()):
            yield

    def _check(self) -> None:
        # A write through `.data` is not counted, which is what the checksum is for.
        if (
            _addresses(self._in_place) != self.addresses
            or _write_counts(self._in_place) != self._write_counts
            or self.checksum.compute() != self.data.in_place_checksum
            or any(map(state.is_sharded, self._in_place))  # the other shards are out of reach
        ):
            raise SnapshotOutdated


def _addresses(tensors: list[Tensor]) -> list[tuple[int, int]]:
    """Return where each tensor starts, and how many elements it has."""
    return [(state.address(each), each.numel()) for each in tensors]


def _write_counts(tensors: list[Tensor]) -> list[int]:
    return [torch_internals.write_count(each) for each in tensors if not each.is_inference()]


def _choose_copied(
    tensors: list[Tensor], states: Mapping[str, Any], objects: Objects
) -> dict[int, Tensor]:
    """Return the smallest of the tensors that are neither weights nor moments, by their index."""
    parameters = set(map(state.address, state.parameters_of(objects)))
    moments = set()
    for name, item in objects.items():
        if isinstance(item, torch.optim.Optimizer):
            moments |= {id(each) for _, each in state.tensors_by_path(states[name].get("state"))}
    sizes = [
        (each.nbytes, index)
        for index, each in enumerate(tensors)
        if id(each) not in moments
        and state.address(each) not in parameters
        and checksums.is_plain(each)
    ]
    chosen, room = {}, _COPIED_BYTES
    for size, index in sorted(sizes):
        room -= size
        if room < 0:
            break
        chosen[index] = tensors[index]
    return chosen


def _pack(structure: bytes, tensors: Mapping[int, Tensor]) -> _Copy:
    """Copy the tensors to the host, in one transfer for each device."""
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for index, each in tensors.items():
        by_device.setdefault(each.device, {})[index] = each
    kinds, contents = {}, []
    for group in by_device.values():
        for index, each in group.items():
            kinds[index] = (str(each.dtype).removeprefix("torch."), list(each.shape))
        joined = torch.cat([checksums.flat_bytes(each) for each in group.values()])
        contents.append(checksums.to_host(joined))
    return _Copy(structure, kinds, b"".join(contents))


def _unpack(copy: _Copy) -> Iterator[tuple[int, Tensor]]:
    start = 0
    for index, (dtype, shape) in copy.tensors.items():
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        end = start + tensor.nbytes
        checksums.flat_bytes(tensor).numpy().data[:] = copy.content[start:end]
        start = end
        yield index, tensor
