"""The step snapshot: the objects' state at the end of a step, for a just-in-time checkpoint.

Copying everything at each step would cost too much. So plain values and small tensors are copied.
Weights, optimisers' moments and other large tensors stay in place, under a checksum, and the
snapshot is valid until one of those is written.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash
from torch import Tensor

from hpcseq.worker import nccl, torch_internals, weight_watch
from hpcseq.worker.checkpoint import checksums, flattening, per_rank, state, state_parts
from hpcseq.worker.checkpoint.flattening import Flattened
from hpcseq.worker.checkpoint.in_place import Addresses, InPlace
from hpcseq.worker.checkpoint.state import Objects
from hpcseq.worker.checkpoint.state_parts import PartName, StateReader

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
    parts: list[tuple[PartName, bytes, int]]  # each one's compressed structure and tensor count
    tensors: dict[int, tuple[str, list[int]]]  # dtype and shape, by their index among all parts'
    content: bytes  # of those tensors, one after the other


class _Part:
    """One part of the state at the end of one step. See `state_parts`."""

    in_place: InPlace

    def __init__(self, flattened: Flattened, last: "_Part | None") -> None:
        # While it holds all its tensors, no new one can get the address of one of them.
        self.structure, self.tensors = flattened
        self.addresses = Addresses.of(self.tensors)
        if last and last.structure != self.structure:
            last = None
        # A table's structure is large and repetitive, and is copied several times in each step.
        self.compressed: bytes = last.compressed if last else zlib.compress(self.structure, 1)
        self.may_be_copied: list[int] = []  # the indices of what is neither weight nor moment

    def find_other_tensors(self, weights: Callable[[], set[int]], last: "_Part | None") -> None:
        """Set `may_be_copied`. `weights` returns the parameters' addresses, which takes long."""
        if last and last.addresses == self.addresses:
            self.may_be_copied = last.may_be_copied
        else:
            starts = enumerate(self.addresses.starts)
            self.may_be_copied = [index for index, start in starts if start not in weights()]

    def leave_in_place(self, copied: set[int], last: "_Part | None") -> None:
        """Checksum the tensors whose indices are not among `copied`."""
        tensors, addresses = self.tensors, self.addresses
        if copied:
            left = [index for index in range(len(tensors)) if index not in copied]
            tensors, addresses = [tensors[index] for index in left], addresses.select(left)
        self.in_place = InPlace(tensors, addresses, last.in_place if last else None)


class StepSnapshot:
    """One rank's objects at the end of one step. Taking it waits for the GPU."""

    def __init__(self, objects: Objects, previous: "StepSnapshot | None" = None) -> None:
        """Take a snapshot. A `previous` one of the same objects saves most of the work."""
        nccl.check_not_aborted()
        self._objects = objects
        self.reader: StateReader = previous.reader if previous else StateReader(objects)
        last = previous.parts if previous else {}
        flattened, self._plain_modules = self.reader.read()
        weights = cache(partial(_addresses_of_weights, objects))
        self.parts: dict[PartName, _Part] = {}
        for name, each in flattened.items():
            self.parts[name] = part = _Part(each, last.get(name))
            if not name.is_moments:
                part.find_other_tensors(weights, last.get(name))
        copied = _choose_copied(self.parts)
        for name, part in self.parts.items():
            part.leave_in_place(copied[name], last.get(name))
        self._in_place = [part.in_place for part in self.parts.values()]
        in_place = b"".join(each.checksum for each in self._in_place)
        copy = msgspec.msgpack.encode(_pack(self.parts, copied))
        self.data = SnapshotData(_as_number(in_place), _as_number(copy), copy)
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
        indices = range(len(copied) + len(self._detached))
        tensors = (copied[index] if index in copied else next(in_place) for index in indices)
        states = state_parts.join(
            {
                name: flattening.unflatten(zlib.decompress(structure), list(islice(tensors, count)))
                for name, structure, count in copy.parts
            }
        )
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
        return [each.detach() for part in self._in_place for each in part.tensors]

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
        for part in self._in_place:
            # The other shards of a sharded tensor are out of reach.
            if not part.is_unchanged() or any(map(state.is_sharded, part.tensors)):
                raise SnapshotOutdated


def _as_number(content: bytes) -> int:
    """Return a checksum that fits into a signed 64-bit integer."""
    return xxhash.xxh3_64_intdigest(content) >> 1


def _addresses_of_weights(objects: Objects) -> set[int]:
    parameters = weight_watch.parameters_of(objects.values(), looks_inside=False)
    return set(Addresses.of(parameters).starts)


def _choose_copied(parts: Mapping[PartName, _Part]) -> dict[PartName, set[int]]:
    """Return, for each part, the indices of the tensors to copy. The smallest come first."""
    sizes = [
        (part.tensors[index].nbytes, name, index)
        for name, part in parts.items()
        for index in part.may_be_copied
        if checksums.is_plain(part.tensors[index])
    ]
    chosen: dict[PartName, set[int]] = {name: set() for name in parts}
    room = _COPIED_BYTES
    for size, name, index in sorted(sizes):
        room -= size
        if room < 0:
            break
        chosen[name].add(index)
    return chosen


def _pack(parts: Mapping[PartName, _Part], copied: Mapping[PartName, set[int]]) -> _Copy:
    """Copy the chosen tensors to the host, in one transfer for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    first = 0
    for name, part in parts.items():
        for index in sorted(copied[name]):
            tensor = part.tensors[index]
            groups.setdefault((tensor.device, tensor.dtype), {})[first + index] = tensor
        first += len(part.tensors)
    kinds: dict[int, tuple[str, list[int]]] = {}
    contents = []
    for (_, dtype), group in groups.items():
        dtype_name = str(dtype).removeprefix("torch.")
        kinds |= {index: (dtype_name, list(each.shape)) for index, each in group.items()}
        joined = torch_internals.concatenate(list(group.values()))
        # `to_host` would forbid the program to resize a tensor that it is given a view of.
        contents.append(checksums.to_host(checksums.flat_bytes(joined).clone()))
    structures = [(name, part.compressed, len(part.tensors)) for name, part in parts.items()]
    return _Copy(structures, kinds, b"".join(contents))


def _unpack(copy: _Copy) -> Iterator[tuple[int, Tensor]]:
    start = 0
    for index, (dtype, shape) in copy.tensors.items():
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        end = start + tensor.nbytes
        checksums.flat_bytes(tensor).numpy().data[:] = copy.content[start:end]
        start = end
        yield index, tensor
