"""A file as `torch.save` writes it, made from a copy in host memory, by one rank or by several.

Such a file is a zip of a pickle and of the bytes of each storage. Rank 0 pickles its state and lays
the file out, with the storages that all ranks have in common at the end. The file is then cut at
block boundaries into a part for each rank, which copies, writes and hashes only that.
"""

import io
import itertools
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from hpcseq.runs.block_sums import BLOCK_BYTES, FileSums, HashingFile
from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import checksums, per_rank, state
from hpcseq.worker.checkpoint.zip_layout import Record, Span, ZipLayout, combine_crcs
from hpcseq.worker.peers import Peers

_FOLDER = "archive/"
Crcs = list[tuple[Span, int]]


class Pickled(NamedTuple):
    """A state's pickle, and its storages, which are still the live ones."""

    pickle: bytes
    storages: list[UntypedStorage]

    @classmethod
    def of(cls, states: Any) -> "Pickled":
        return cls(*torch_internals.pickle_without_storages(states, _compact_slices(states)))

    def records(self) -> dict[str, Tensor]:
        """Return the bytes of each record of the file, by its name."""
        head = {"data.pkl": self.pickle, "byteorder": sys.byteorder.encode(), "version": b"3\n"}
        found = {n: torch.frombuffer(bytearray(b), dtype=torch.uint8) for n, b in head.items()}
        found |= {f"data/{key}": _bytes_of(each) for key, each in enumerate(self.storages)}
        return {_FOLDER + name: content for name, content in found.items()}

    def unsafe_globals(self) -> list[str]:
        """Return the classes and functions in it that `weights_only=True` would refuse."""
        part = whole(self._replace(storages=[]))
        file = io.BytesIO(b"".join(part.contents([part.crcs()])))
        return torch.serialization.get_unsafe_globals_in_checkpoint(file)


@dataclass
class FilePart:
    """The bytes of a torch file that one rank writes."""

    records: Sequence[Record]
    part: range  # of the file's bytes
    data: list[Tensor]  # the bytes of each span in it. Replace them with copies on the host.
    is_shared: bool = False  # whether other ranks write parts too

    def crcs(self) -> Crcs:
        """Return the CRC of each span. A record's own is in its header, maybe in another part."""
        spans = ZipLayout(self.records).spans(self.part)
        return [
            (s, zlib.crc32(each.numpy().data)) for s, each in zip(spans, self.data, strict=True)
        ]

    def contents(self, crcs: Iterable[Crcs]) -> Iterable[Any]:
        """Yield the part's bytes, given the `crcs` of all parts in order."""
        combined = [0] * len(self.records)
        for (record, start, stop), crc in itertools.chain(*crcs):
            combined[record] = combine_crcs(combined[record], crc, stop - start)
        data = iter(self.data)
        for each in ZipLayout(self.records).contents(self.part, combined):
            yield next(data).numpy().data if isinstance(each, Span) else each

    def write(self, path: Path, crcs: Iterable[Crcs], on_block: Callable[[], None]) -> FileSums:
        """Write and sync the part, and return its sums."""
        if not self.part:
            return FileSums(0, [])
        path.parent.mkdir(exist_ok=True)
        with HashingFile(path, self.part.start // BLOCK_BYTES, on_block) as file:
            for content in self.contents(crcs):
                file.write(content)
        return file.sums


def whole(pickled: Pickled) -> FilePart:
    """Return all of a file, for one rank to write."""
    contents = pickled.records()
    records = [Record(name, len(content)) for name, content in contents.items()]
    data = [content for content in contents.values() if len(content)]
    return FilePart(records, range(ZipLayout(records).size), data)


def share(
    pickled: Pickled | None, states: Any, digests: per_rank.Digests, peers: Peers
) -> FilePart:
    """Return this rank's part of rank 0's file. A collective.

    Only rank 0 gives `pickled`. Another rank takes the bytes from its own `states`, and so gets
    only storages whose checksums are the same on all ranks.
    """
    tensors = {
        path: each for path, each in state.tensors_by_path(states) if checksums.is_plain(each)
    }
    contents = pickled.records() if pickled else {}
    common = _common_records(contents, tensors, digests, peers)
    names = [*(name for name in contents if name not in common), *common] if pickled else []
    records = peers.broadcast([Record(name, len(contents[name])) for name in names])
    if not pickled:
        contents = {name: _bytes_of(tensors[at].untyped_storage()) for name, at in common.items()}
    layout = ZipLayout(records)
    parts = cut(layout.size, layout.header_offsets[len(records) - len(common)], peers.size)
    mine = parts[peers.rank]
    data = [contents[records[n].name][start:stop] for n, start, stop in layout.spans(mine)]
    return FilePart(records, mine, data, is_shared=len(parts[0]) < layout.size)


def cut(size: int, only_rank_0s: int, ranks: int) -> list[range]:
    """Cut a file into a part for each rank, as evenly as whole blocks allow. Some may be empty.

    The first `only_rank_0s` bytes go to rank 0.
    """
    first = max(only_rank_0s + -only_rank_0s % BLOCK_BYTES, _nearest_block(size // ranks))
    others = ranks - 1
    starts = [first + _nearest_block((size - first) * n // others) for n in range(others)]
    if size - first < BLOCK_BYTES:  # not worth another writer
        starts = [size] * others
    edges = [0, *(min(start, size) for start in starts), size]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def _nearest_block(offset: int) -> int:
    return round(offset / BLOCK_BYTES) * BLOCK_BYTES


def _common_records(
    contents: Mapping[str, Tensor],
    tensors: Mapping[str, Tensor],
    digests: per_rank.Digests,
    peers: Peers,
) -> dict[str, str]:
    """Return rank 0's records that every rank has too, each with the path of a tensor in it."""
    paths = {_place(each.untyped_storage()): path for path, each in tensors.items()}
    offered = {
        name: (path, _storage_digest(tensors[path], digests))
        for name, content in contents.items()
        if len(content) and (path := paths.get(_place(content.untyped_storage())))
    }
    offered = peers.broadcast(offered)
    if not offered:
        return {}
    lacks = [
        peers.rank > 0
        and (path not in tensors or _storage_digest(tensors[path], digests) != digest)
        for path, digest in offered.values()
    ]
    is_lacking = dict(zip(offered, peers.all_reduce_max(*lacks), strict=True))
    return {name: path for name, (path, _) in offered.items() if not is_lacking[name]}


def _storage_digest(tensor: Tensor, digests: per_rank.Digests) -> object:
    """Return a digest of a tensor's storage. If the tensor fills it, its own digest serves."""
    storage = tensor.untyped_storage()
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    if tensor.nbytes == storage.nbytes() and tensor.permute(axes).is_contiguous():
        return digests.of(tensor), tensor.stride()
    return checksums.digest(_bytes_of(storage))


def _compact_slices(states: Any) -> dict[int, Tensor]:
    """Return copies, by `id`, of the tensors that would bring a mostly unused storage with them."""
    views: dict[Any, list[Tensor]] = {}  # tied weights are one view
    for _, each in state.tensors_by_path(states):
        is_bare = type(each) is Tensor and not (each.requires_grad or vars(each))  # as a copy is
        if is_bare and checksums.is_plain(each):
            view = each.storage_offset(), each.shape, each.stride(), each.dtype
            views.setdefault((_place(each.untyped_storage()), view), []).append(each)
    used: Counter[Any] = Counter()
    for (place, _), tied in views.items():
        used[place] += tied[0].nbytes
    copies: dict[int, Tensor] = {}
    for (place, _), tied in views.items():
        if 2 * used[place] < tied[0].untyped_storage().nbytes():
            copy = tied[0].to("cpu", copy=True)  # a GPU may have no room for it
            copies |= dict.fromkeys(map(id, tied), copy)
    return copies


def _place(storage: UntypedStorage) -> object:
    return storage.device, storage.data_ptr(), storage.nbytes()


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
