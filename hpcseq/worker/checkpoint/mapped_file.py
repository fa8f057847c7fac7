"""Reading a checkpoint through a memory map, and leaving nothing mapped afterwards.

Mapped tensors are page cache, which a node's ranks share and the kernel reclaims. But a mapping
must not outlive the resume, since the file will be pruned: it would keep the file's space on a
local disk, and end in SIGBUS on NFS.
"""

import ctypes
import gc
import mmap
import os
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from hpcseq.worker import torch_internals

_SMALL_BYTES = 1 << 16  # such as an optimiser's step counts, which stay on the host
_CHUNK_BYTES = 2 << 20  # a huge page
_MAPS = Path("/proc/self/maps")
_MAP_FIXED, _PROT_NONE, _MADV_HUGEPAGE = 0x10, 0, 14


class MappedFile:
    """Call `load`, use the result, drop it, and call `release`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._storages: list[StorageWeakRef] = []
        self._addresses = range(0)

    def load(self) -> Any:
        """Return what `torch.save` wrote. Raises RuntimeError where the file cannot be mapped."""
        if not _MAPS.exists():
            raise RuntimeError(f"without {_MAPS}, a mapping could not be released")
        # Private, so that a write to a tensor never reaches the checkpoint.
        with torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
            return torch.load(self._path, self._track, weights_only=True, mmap=True)

    def release(self) -> None:
        """Move the tensors that someone has kept into ordinary memory, and let go of the file.

        They stay at their addresses, since views and NumPy arrays may point into them.
        """
        if not all(each.expired() for each in self._storages):
            gc.collect()  # what only a reference cycle keeps is not worth a copy
        alive = (torch_internals.storage_if_alive(each) for each in self._storages)
        if not (kept := [storage for storage in alive if storage is not None]):
            return  # torch has unmapped the file
        done = self._addresses.start
        for pages in _pages_of(kept):
            _map_anonymous(done, pages.start - done, _PROT_NONE)
            _make_anonymous(pages)
            done = pages.stop
        _map_anonymous(done, self._addresses.stop - done, _PROT_NONE)

    def _track(self, storage: Any, _location: str) -> Any:
        if storage.nbytes() < _SMALL_BYTES:
            return storage.clone()
        self._addresses = self._addresses or _mapping_around(storage.data_ptr())
        self._storages.append(StorageWeakRef(storage))
        return storage


def _pages_of(storages: list[UntypedStorage]) -> list[range]:
    """Return the pages that hold the storages, in order. Those that nearly touch are joined."""
    spans: list[range] = []
    for storage in sorted(storages, key=UntypedStorage.data_ptr):
        first, last = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        start, end = first - first % mmap.PAGESIZE, last + -last % mmap.PAGESIZE
        if spans and start <= spans[-1].stop + mmap.PAGESIZE:
            start, end = spans[-1].start, max(end, spans.pop().stop)
        spans.append(range(start, end))
    return spans


def _make_anonymous(pages: range) -> None:
    """Copy mapped pages to new ones in their place, a huge page at a time.

    A first touch costs several times the copy, and far less for one huge page than for small ones.
    """
    buffer, libc = ctypes.create_string_buffer(_CHUNK_BYTES), _libc()
    first_edge = pages.start - pages.start % _CHUNK_BYTES + _CHUNK_BYTES
    edges = range(first_edge, pages.stop, _CHUNK_BYTES)
    for start, end in pairwise([pages.start, *edges, pages.stop]):
        ctypes.memmove(buffer, start, end - start)
        _map_anonymous(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE)
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_HUGEPAGE)
        ctypes.memmove(start, buffer, end - start)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    return libc


def _mapping_around(address: int) -> range:
    spans = (line.partition(b" ")[0].split(b"-") for line in _MAPS.read_bytes().splitlines())
    mappings = (range(int(start, 16), int(end, 16)) for start, end in spans)
    return next(mapping for mapping in mappings if address in mapping)


def _map_anonymous(address: int, size: int, protection: int) -> None:
    """Put new pages in the place of those at `address`. Python's own mmap takes no address."""
    if not size:
        return
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    where = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if _libc().mmap(*where, protection, flags, -1, ctypes.c_long(0)) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
