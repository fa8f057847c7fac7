"""Checksums of a file by blocks, so that several processes can write or verify one file.

    with block_sums.HashingFile(path) as file:
        torch.save(state, file)
    checkpoints.commit(step, staging, sums={path.name: file.sums})

The hash is XXH3, which keeps up with memory. It detects damage, and is no defence against forgery.
"""

import ctypes
import io
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from hpcseq.runs import files

BLOCK_BYTES = 4 << 20  # part of the stored format, and a multiple of every page size
_CHUNK_BYTES = 512 << 10  # stays in a core's cache between the copy and the hash
_SYNC_FILE_RANGE_WRITE = 2


class FileSums(msgspec.Struct):
    """The size and checksums of a file, or of a part of it that begins with a block."""

    size: int
    xxh3: list[str]  # 64 bits for each block, of which the last may be short

    def __add__(self, following: "FileSums") -> "FileSums":
        return FileSums(self.size + following.size, self.xxh3 + following.xxh3)


Sums = Mapping[str, FileSums]  # by the files' paths in their checkpoint


def count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


class Hasher:
    """Makes the sums of bytes that come in order, in pieces of any length."""

    def __init__(self) -> None:
        self.size = 0
        self._finished: list[str] = []
        self._block = xxhash.xxh3_64()

    def update(self, content: Any) -> None:
        """Add the bytes of any contiguous buffer."""
        rest = memoryview(content).cast("B")
        while rest:
            room = BLOCK_BYTES - self.size % BLOCK_BYTES
            taken, rest = rest[:room], rest[room:]
            self._block.update(taken)
            self.size += len(taken)
            if len(taken) == room:
                self._finished.append(self._block.hexdigest())
                self._block.reset()

    @property
    def sums(self) -> FileSums:
        short = [self._block.hexdigest()] if self.size % BLOCK_BYTES else []
        return FileSums(self.size, self._finished + short)


class HashingFile(io.BufferedIOBase):
    """A file that hashes what is written to it. Leaving its `with` block syncs and closes it.

    It cannot seek. With `first_block` it writes from that block on, and leaves the rest of the file
    to other processes. `on_block` is called after each block, and may raise to end the write.
    """

    def __init__(
        self, path: Path, first_block: int | None = None, on_block: Callable[[], None] | None = None
    ) -> None:
        super().__init__()
        self._file: io.BufferedWriter | None = None  # for `close`, if the file cannot be opened
        self._hasher, self._on_block = Hasher(), on_block
        self._start = (first_block or 0) * BLOCK_BYTES
        kept = 0 if first_block is None else os.O_TRUNC
        self._file = open(  # noqa: SIM115 - `close` closes it
            path, "wb", opener=lambda name, flags: os.open(name, flags & ~kept, 0o666)
        )
        if self._start:
            self._file.seek(self._start)

    @property
    def sums(self) -> FileSums:
        """The sums of what has been written."""
        return self._hasher.sums

    def write(self, content: Any) -> int:
        assert self._file
        whole = rest = memoryview(content).cast("B")
        while rest:
            room = _CHUNK_BYTES - self._hasher.size % _CHUNK_BYTES
            chunk, rest = rest[:room], rest[room:]
            self._hasher.update(chunk)
            self._file.write(chunk)
            if self._hasher.size % BLOCK_BYTES == 0:
                self._file.flush()
                _start_writeback(self.fileno(), self.tell() - BLOCK_BYTES)
                if self._on_block:
                    self._on_block()
        return len(whole)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._start + self._hasher.size

    def fileno(self) -> int:
        assert self._file
        return self._file.fileno()

    def flush(self) -> None:
        if self._file and not self._file.closed:
            self._file.flush()

    def close(self) -> None:
        """Sync and close the file. On NFS a full disk may show only here."""
        if self._file and not self._file.closed:
            with self._file:
                self._file.flush()
                files.sync_descriptor(self.fileno())
        super().close()

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind and self._file:
            self._file.raw.close()  # what failed is not worth a sync, which might fail anew
        self.close()


def _start_writeback(descriptor: int, offset: int) -> None:
    """Have the disk begin on a block now. Linux would wait for the sync, and leave it idle."""
    if start := _sync_file_range():
        span = ctypes.c_int64(offset), ctypes.c_int64(BLOCK_BYTES)
        start(descriptor, *span, _SYNC_FILE_RANGE_WRITE)  # the sync reports any error


@cache
def _sync_file_range() -> Any:
    return getattr(ctypes.CDLL(None), "sync_file_range", None)


def copy(source: Path, target: Path, on_block: Callable[[], None] | None = None) -> FileSums:
    """Copy a file, sync the copy, and return the sums of what was copied."""
    with source.open("rb", buffering=0) as file, HashingFile(target, on_block=on_block) as written:
        for chunk in chunks(file):
            written.write(chunk)
    return written.sums


def of_bytes(content: bytes) -> FileSums:
    hasher = Hasher()
    hasher.update(content)
    return hasher.sums


def of_file(
    path: Path, blocks: range | None = None, on_block: Callable[[], None] | None = None
) -> FileSums:
    """Read a file, or only some of its blocks, and return their sums."""
    hasher = Hasher()
    with path.open("rb", buffering=0) as file:
        if blocks:
            file.seek(blocks.start * BLOCK_BYTES)
        for chunk in chunks(file, None if blocks is None else len(blocks) * BLOCK_BYTES):
            hasher.update(chunk)
            if on_block and hasher.size % BLOCK_BYTES < len(chunk):
                on_block()
    return hasher.sums


def chunks(file: io.RawIOBase, limit: int | None = None) -> Iterator[memoryview]:
    """Read to the end, or `limit` bytes. One buffer is reused, so a chunk lasts until the next."""
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    while count := file.readinto(buffer[:limit]):
        yield buffer[:count]
        if limit is not None:
            limit -= count
