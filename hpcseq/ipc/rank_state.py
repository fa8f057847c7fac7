"""A rank's own state at its last few steps, in shared memory, where it outlives the rank."""

import mmap
import os
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from hpcseq.runs import files

# A multiple of the 128 kB that a keeper of release 0.1 looks at. Untouched pages take no memory.
_SLOTS, _SLOT_BYTES = 4, 1 << 21
_HEADER = struct.Struct("<II")  # length and checksum, since a rank may die in mid-write
MAX_BYTES = _SLOT_BYTES - _HEADER.size  # of a record

_own_pages: dict[Path, mmap.mmap] = {}  # they stay mapped when their files are removed


class RankState:
    """A ring of the latest records, each with a checksum. A record past `MAX_BYTES` is dropped."""

    def __init__(self, path: Path) -> None:
        self._page = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)  # if the file is out of reach
        with suppress(OSError), path.open("w+b") as file:
            file.truncate(_SLOTS * _SLOT_BYTES)
            self._page = mmap.mmap(file.fileno(), 0)
        _own_pages[path] = self._page
        self._count = 0

    def add(self, record: bytes, replaces_last: bool = False) -> None:
        if len(record) <= MAX_BYTES:
            self._count -= replaces_last
            self._page.seek(self._count % _SLOTS * _SLOT_BYTES)
            self._page.write(_HEADER.pack(len(record), zlib.crc32(record)) + record)
            self._count += 1


def publish(path: Path, staging: Path, rank: int) -> None:
    """Publish the state that this process keeps under that path."""
    page = _own_pages[path]
    publish_page(lambda size, start: page[start : start + size], staging, rank)


def publish_page(pread: Callable[[int, int], bytes], staging: Path, rank: int) -> None:
    """Copy the intact records to the staging folder, for the rank that saves the checkpoint.

    `pread` takes a size and an offset. Most of the page is untouched, and is not worth reading.
    """
    if not pread(1, 0):  # the rank keeps no state
        return
    with suppress(FileNotFoundError):
        records = []
        for start in range(0, _SLOTS * _SLOT_BYTES, _SLOT_BYTES):
            header = pread(_HEADER.size, start).ljust(_HEADER.size, b"\0")
            size, checksum = _HEADER.unpack(header)
            record = pread(min(size, MAX_BYTES), start + _HEADER.size)
            if size and zlib.crc32(record) == checksum:
                records.append(record)
        files.write_best_effort(staging / f"keepsakes-{rank}", msgspec.msgpack.encode(records))


def publish_none(staging: Path, rank: int) -> None:
    """Publish that a lost rank has no records, so that no survivor waits for them.

    Records of its own prevail, whether they come before or after.
    """
    empty = staging / f"no-keepsakes-{rank}"
    with suppress(OSError):
        empty.write_bytes(msgspec.msgpack.encode([]))
        os.link(empty, staging / f"keepsakes-{rank}")  # unlike a rename, this replaces nothing


def published_ranks(staging: Path) -> set[int]:
    return {int(path.name.partition("-")[2]) for path in staging.glob("keepsakes-*")}


def read(staging: Path, rank: int) -> list[bytes]:
    return msgspec.msgpack.decode(files.read_bytes(staging / f"keepsakes-{rank}"), type=list[bytes])
