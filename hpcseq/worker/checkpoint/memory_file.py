"""A new file in memory, whose pages are made ready by other threads while it is being filled.

The first touch of a page costs several times the copy into it. So threads touch the pages ahead of
the writer, as huge pages where the kernel allows it. Those are also cheap to map and to free.
"""

import ctypes
import fcntl
import io
import mmap
import os
import threading
from contextlib import suppress
from typing import Any

from hpcseq.worker.threads import leave_signals_to_the_main_thread

_HUGE_PAGE_BYTES = 2 << 20
_CHUNK_BYTES = 16 << 20
_MAX_THREADS = 8
# `mmap` offers none of these. Linux has the last two since 5.14 and 6.1, and refuses them before.
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25


class MemoryFile(io.RawIOBase):
    """Use it in a `with` block: `write` to it, and then `seal` it."""

    def __init__(self, expected_bytes: int) -> None:
        """The file may turn out longer or shorter than expected."""
        super().__init__()
        self._position = 0
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._libc.mmap.restype = ctypes.c_void_p
        self._threads: list[threading.Thread] = []
        self._region: mmap.mmap | None = None
        self._descriptor: int | None = None  # for `close`, if the next line fails
        self._descriptor = os.memfd_create("checkpoint", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        size = expected_bytes - expected_bytes % _HUGE_PAGE_BYTES
        self._addresses = self._map(size)
        self._is_touched = [threading.Event() for _ in range(0, size, _CHUNK_BYTES)]
        self._untouched = iter(range(len(self._is_touched)))  # the threads share it
        # A survivor may save as it exits, when no executor takes work, and Python 3.12 no thread.
        with suppress(RuntimeError):
            for _ in self._is_touched[: min(_MAX_THREADS, len(os.sched_getaffinity(0)))]:
                thread = threading.Thread(target=self._touch_ahead, daemon=True)
                thread.start()
                self._threads.append(thread)

    def write(self, content: Any) -> int:
        whole = rest = memoryview(content).cast("B")
        while rest:
            chunk, offset = divmod(self._position, _CHUNK_BYTES)
            if chunk < len(self._is_touched):
                if not (self._threads or self._is_touched[chunk].is_set()):
                    self._touch(chunk)
                self._is_touched[chunk].wait()
            count = os.write(self.fileno(), rest[: _CHUNK_BYTES - offset])
            self._position, rest = self._position + count, rest[count:]
        return len(whole)

    def seal(self) -> int:
        """Make the file unchangeable, and return a descriptor that the caller must close."""
        self._unmap()
        os.ftruncate(self.fileno(), self._position)
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK
        fcntl.fcntl(self.fileno(), fcntl.F_ADD_SEALS, seals)
        return os.dup(self.fileno())

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        assert self._descriptor is not None
        return self._descriptor

    def close(self) -> None:
        self._unmap()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        super().close()

    def _map(self, size: int) -> range:
        """Map the file's first bytes at a multiple of the huge page size, and return where."""
        if not size:
            return range(0)
        os.ftruncate(self.fileno(), size)
        self._region = mmap.mmap(-1, size + _HUGE_PAGE_BYTES)  # closing it unmaps the file too
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._region))
        address = start + -start % _HUGE_PAGE_BYTES
        where = ctypes.c_void_p(address), ctypes.c_size_t(size)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if self._libc.mmap(*where, access, flags, self.fileno(), ctypes.c_long(0)) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return range(address, address + size)

    def _unmap(self) -> None:
        while self._threads:
            self._threads.pop().join()
        if self._region:
            self._region.close()
            self._region = None

    def _touch_ahead(self) -> None:
        leave_signals_to_the_main_thread()
        for chunk in self._untouched:
            self._touch(chunk)

    def _touch(self, chunk: int) -> None:
        """Allocate a chunk's pages. If that fails, the write does it, and reports any error."""
        addresses = self._addresses[chunk * _CHUNK_BYTES :][:_CHUNK_BYTES]
        # A collapse ignores `shmem_enabled=never`, but passes over a huge page that is all hole.
        for page in addresses[::_HUGE_PAGE_BYTES]:
            self._advise(range(page, page + mmap.PAGESIZE), _MADV_POPULATE_WRITE)
        if not self._advise(addresses, _MADV_COLLAPSE):
            self._advise(addresses, _MADV_POPULATE_WRITE)
        self._is_touched[chunk].set()

    def _advise(self, addresses: range, advice: int) -> bool:
        where = ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses))
        return not self._libc.madvise(*where, advice)  # `mmap.madvise` would hold the GIL
