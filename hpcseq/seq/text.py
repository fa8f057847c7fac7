"""One file of sentences, as lines (`Text`) and as memory-mapped piece ids (`Sentences`)."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import msgspec
import numpy as np

from hpcseq.errors import UsageError
from hpcseq.seq.cache import Cache
from hpcseq.seq.files import read_lines
from hpcseq.seq.vocabulary import PAD, Vocabulary

_CHUNK_LINES = 2000


@dataclass(frozen=True)
class Text:
    """A text file with one sentence on each line. Iterating over it reads the lines."""

    path: Path  # the file
    digest: str  # a hash of the lines, which ignores the file's encoding and compression
    lines: int  # how many it has

    def __iter__(self) -> Iterator[str]:
        return read_lines(self.path)

    @classmethod
    def at(cls, path: Path, cache: Cache | None) -> "Text":
        """Describe a file. With a cache, it is read only if it has changed since the last time."""
        if not cache:
            return cls(path, *_digest_and_count(path))

        def fill(folder: Path) -> None:
            (folder / "survey.json").write_bytes(msgspec.json.encode(_digest_and_count(path)))

        stat = path.stat()
        folder = cache.once("texts", (str(path), stat.st_size, stat.st_ctime_ns), fill)
        return cls(path, *msgspec.json.decode((folder / "survey.json").read_bytes()))


class Sentences:
    """A tokenised text, stored in the cache. Each sentence ends with END.

    `pieces` has all the sentences' piece ids, one after the other.
    """

    def __init__(self, text: Text, vocabulary: Vocabulary, cache: Cache) -> None:
        fill = partial(_tokenise, text, vocabulary)
        folder = cache.once("pieces", (text.digest, vocabulary.digest), fill)
        self.text, self.digest = text, folder.name
        self.pieces = np.memmap(folder / "pieces.bin", _piece_type(vocabulary), "r")
        self._starts = np.memmap(folder / "starts.bin", "<i8", "r")

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of pieces in each of these lines, END included."""
        return np.asarray(self._starts[rows + 1] - self._starts[rows])

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """Return these lines' piece ids as (rows, longest length), padded with PAD."""
        lengths = self.lengths(rows)[:, None]
        positions = np.arange(lengths.max())
        pieces = self.pieces[self._starts[rows][:, None] + np.minimum(positions, lengths - 1)]
        return np.where(positions < lengths, pieces, PAD).astype(np.int64)


def _digest_and_count(path: Path) -> tuple[str, int]:
    digest, count = hashlib.sha256(), 0
    for line in read_lines(path):
        digest.update(f"{line}\n".encode())
        count += 1
    return digest.hexdigest(), count


def _tokenise(text: Text, vocabulary: Vocabulary, folder: Path) -> None:
    """Write every piece id to `pieces.bin`, and each sentence's offset to `starts.bin`."""
    lines, ends = iter(text), np.zeros(1, "<i8")
    with (folder / "pieces.bin").open("wb") as pieces, (folder / "starts.bin").open("wb") as starts:
        starts.write(ends.tobytes())
        while chunk := vocabulary.encode(list(islice(lines, _CHUNK_LINES))):
            pieces.write(np.fromiter(chain(*chunk), _piece_type(vocabulary)).tobytes())
            ends = ends[-1] + np.cumsum(list(map(len, chunk)))
            starts.write(ends.astype("<i8").tobytes())
    if _digest_and_count(text.path) != (text.digest, text.lines):
        raise UsageError(f"{text.path} changed while it was being read; try again")


def _piece_type(vocabulary: Vocabulary) -> str:
    return "<u2" if len(vocabulary) <= 1 << 16 else "<u4"
