"""Sorts the sentence pairs of two aligned texts by length, and leaves out the unusable ones."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from hpcseq.config.trainer import Pair
from hpcseq.seq.cache import Cache
from hpcseq.seq.text import Sentences

_CHUNK_ROWS = 1 << 15
_EMPTY, _TOO_LONG = -1, -2  # the sort keys of unusable pairs, which therefore come first


class Bitext:
    """The usable sentence pairs of one language pair. Monolingual text is paired with itself.

    `rows` has their line numbers, counted from 0, the shortest sentences first. It is divided into
    buckets, each of pairs with the same source length and the same target length. `empty` and
    `too_long` count the pairs that were left out.
    """

    def __init__(
        self, pair: Pair, source: Sentences, target: Sentences, max_length: int, cache: Cache
    ) -> None:
        self.pair, self.source, self.target, self._limit = pair, source, target, max_length + 1
        folder = cache.once("orders", (source.digest, target.digest, max_length), self._sort)
        counts = msgspec.json.decode((folder / "counts.json").read_bytes(), type=dict[int, int])
        self.empty, self.too_long = counts.pop(_EMPTY, 0), counts.pop(_TOO_LONG, 0)
        # For each bucket, where it ends in `rows` and how long its sentences are.
        self.bucket_ends = np.cumsum(list(counts.values()), dtype=np.int64)
        self.bucket_lengths = [key // (2 * self._limit) for key in counts]  # of the longer side
        self.rows = np.load(folder / "rows.npy", mmap_mode="r")[self.empty + self.too_long :]

    def __len__(self) -> int:
        return len(self.rows)

    def _sort(self, folder: Path) -> None:
        """Write the sorted line numbers and the buckets' sizes, by a counting sort in chunks."""
        found: Counter[int] = Counter()
        for _, keys in self._chunks():
            found.update(keys.tolist())
        counts = dict(sorted(found.items()))
        offsets = dict(zip(counts, np.cumsum([0, *counts.values()]).tolist(), strict=False))
        with (folder / "rows.npy").open("wb") as file:
            header = {"descr": "<i8", "fortran_order": False, "shape": (found.total(),)}
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()
            for rows, keys in self._chunks():
                order = keys.argsort(kind="stable")
                distinct, firsts = np.unique(keys[order], return_index=True)
                for key, bucket in zip(distinct, np.split(rows[order], firsts[1:]), strict=True):
                    file.seek(start + bucket.itemsize * offsets[key])
                    file.write(bucket.tobytes())
                    offsets[key] += len(bucket)
        (folder / "counts.json").write_bytes(msgspec.json.encode(counts))

    def _chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield line numbers a chunk at a time, with a sort key for each that names its bucket."""
        lines = self.source.text.lines
        for first in range(0, lines, _CHUNK_ROWS):
            rows = np.arange(first, min(lines, first + _CHUNK_ROWS), dtype="<i8")
            source, target = self.source.lengths(rows), self.target.lengths(rows)
            longer = np.maximum(source, target)
            keys = longer * 2 * self._limit + (source - target + self._limit)
            keys[longer > self._limit] = _TOO_LONG
            keys[np.minimum(source, target) == 1] = _EMPTY
            yield rows, keys
