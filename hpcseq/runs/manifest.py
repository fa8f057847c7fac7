"""`manifest.json`, the list of a checkpoint's files with their checksums, in both its formats."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from hpcseq.runs import block_sums, files
from hpcseq.runs.block_sums import BLOCK_BYTES, FileSums
from hpcseq.runs.records import Stored, refuse_newer

FORMAT = 2
FILE = "manifest.json"
FORMAT_FILE = "format.txt"  # repeats the manifest's format, so a flipped bit is no "newer format"

OnBlock = Callable[[], None] | None


class BlockManifest(Stored):
    """Format 2, which has a checksum for each block of each file."""

    step: int  # the step that the checkpoint was saved after
    files: dict[str, FileSums]  # by their paths in the checkpoint

    def __post_init__(self) -> None:
        for name, sums in self.files.items():
            if sums.size < 0 or len(sums.xxh3) != block_sums.count_blocks(sums.size):
                raise ValueError(f"the checksums of {name} do not cover its size")

    @property
    def names(self) -> Collection[str]:
        return self.files.keys()

    def blocks(self, name: str) -> range:
        """Return the blocks that can be verified apart. An empty file has one, for its size."""
        return range(max(1, len(self.files[name].xxh3)))

    def matches(self, folder: Path, name: str, blocks: range, on_block: OnBlock = None) -> bool:
        """Return whether these blocks of a file are as they were written."""
        sums = self.files[name]
        size = min(sums.size, blocks.stop * BLOCK_BYTES) - blocks.start * BLOCK_BYTES
        expected = FileSums(size, sums.xxh3[blocks.start : blocks.stop])
        if blocks.stop == self.blocks(name).stop:  # read on, to notice a file that has grown
            blocks = range(blocks.start, blocks.stop + 1)
        return block_sums.of_file(folder / name, blocks, on_block) == expected

    def changed(self, kept: Collection[str], added: Mapping[str, bytes]) -> "BlockManifest":
        """Return the manifest of a copy that keeps some files, and adds or replaces others."""
        sums = {name: self.files[name] for name in kept}
        sums |= {name: block_sums.of_bytes(content) for name, content in added.items()}
        return msgspec.structs.replace(self, files=sums)


class Sha256Manifest(Stored):
    """Format 1, which has one checksum for each file. Its methods are those of `BlockManifest`."""

    step: int
    sha256: dict[str, str]

    @property
    def names(self) -> Collection[str]:
        return self.sha256.keys()

    def blocks(self, name: str) -> range:
        return range(1)

    def matches(self, folder: Path, name: str, blocks: range, on_block: OnBlock = None) -> bool:
        return files.sha256(folder / name, on_block) == self.sha256[name]

    def changed(self, kept: Collection[str], added: Mapping[str, bytes]) -> "Sha256Manifest":
        sums = {name: self.sha256[name] for name in kept}
        sums |= {name: hashlib.sha256(content).hexdigest() for name, content in added.items()}
        return msgspec.structs.replace(self, sha256=sums)


Manifest = BlockManifest | Sha256Manifest
Piece = tuple[str, range]  # a file's name, and some of its blocks
Selection = Callable[[Manifest], Iterable[Piece]]


def everything(manifest: Manifest) -> list[Piece]:
    return [(name, manifest.blocks(name)) for name in manifest.names]


def read(folder: Path) -> Manifest:
    """Return a checkpoint's manifest.

    Raises:
        UsageError: It has a newer format.
        OSError, ValueError, msgspec.DecodeError: It is missing or damaged.
    """
    files.refresh(folder)  # a step is written anew after its checkpoint was found damaged
    text, format_file = (folder / FILE).read_bytes(), folder / FORMAT_FILE
    found = msgspec.json.decode(text, type=Stored).format
    if format_file.exists() and int(format_file.read_text()) != found:
        raise ValueError("the manifest and the format file disagree")
    refuse_newer(folder, found, FORMAT)
    return decode(text)


def decode(text: bytes) -> Manifest:
    json.loads(text, object_pairs_hook=_refuse_repeated_keys)
    if msgspec.json.decode(text, type=Stored).format == 1:
        return msgspec.json.decode(text, type=Sha256Manifest)
    return msgspec.json.decode(text, type=BlockManifest)


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> None:
    """One flipped bit turns a shard's name into the next one's, and would drop it from the list."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError("the manifest names a file twice")
