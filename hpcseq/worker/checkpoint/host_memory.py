"""The host memory that holds a rank's part of a checkpoint while it is written."""

import itertools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcseq.worker.threads import leave_signals_to_the_main_thread
from hpcseq.worker.warnings import warn

_ALIGNMENT = 64
_SPARE = 1.02  # a share varies a little from save to save
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18  # Linux's, of which Python lacks the second
_REGISTER_PORTABLE = 1


class HostMemory:
    """One buffer for copies of tensors. It is kept, since new pages cost more than the copy."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def reserve(self, size: int, like: Sequence[Tensor]) -> None:
        """Allocate and touch the buffer in the background, for copies of such tensors."""
        gpu = _gpu_of(like)

        def allocate() -> None:
            leave_signals_to_the_main_thread()
            with self._lock:
                if not len(self._buffer):  # the first save may have been quicker
                    self._allocate(size, gpu)
                    self._buffer[:: mmap.PAGESIZE] = 0

        threading.Thread(target=allocate).start()

    def copy(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return contiguous copies of plain tensors. They are valid until the next call."""
        sizes = (each.nbytes + -each.nbytes % _ALIGNMENT for each in tensors)
        *offsets, size = itertools.accumulate(sizes, initial=0)
        with self._lock:
            if size > len(self._buffer):
                self._allocate(size, _gpu_of(tensors))
            return [self._copy_to(*pair) for pair in zip(offsets, tensors, strict=True)]

    def _copy_to(self, offset: int, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        # Through NumPy each copy gets a storage of its own, which is all that torch then saves.
        place = torch.from_numpy(self._buffer[offset : offset + tensor.nbytes])
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())

    def _allocate(self, size: int, gpu: torch.device | None) -> None:
        self._buffer = np.empty(0, np.uint8)  # free the old one first
        pages = mmap.mmap(-1, int(size * _SPARE), mmap.MAP_PRIVATE)
        _advise(pages, _MADV_HUGEPAGE)
        # A DataLoader's worker would get a full copy of pinned pages, and keep old ones otherwise.
        is_kept_from_forks = _advise(pages, _MADV_WIPEONFORK)
        self._buffer = np.frombuffer(pages, np.uint8)
        if gpu and is_kept_from_forks:
            # CUDA keeps a failure for its thread, where torch would find it after the next kernel.
            pinning = threading.Thread(target=_pin, args=[self._buffer, gpu])
            pinning.start()
            pinning.join()


def _advise(pages: mmap.mmap, advice: int) -> bool:
    """Return whether the kernel has taken the advice."""
    if sys.platform == "linux":
        with suppress(OSError):
            pages.madvise(advice)
            return True
    return False


def _gpu_of(tensors: Sequence[Tensor]) -> torch.device | None:
    return next((each.device for each in tensors if each.is_cuda), None)


def _pin(buffer: Any, gpu: torch.device) -> None:
    """Pin an array for its lifetime. `pin_memory` would round its size up to a power of two."""
    leave_signals_to_the_main_thread()
    cuda: Any = torch.cuda
    address, pid = buffer.ctypes.data, os.getpid()

    def unpin() -> None:
        if os.getpid() == pid:  # a fork cannot use CUDA
            with cuda.device(gpu):
                cuda.cudart().cudaHostUnregister(address)

    with cuda.device(gpu):  # or a new thread would start CUDA on GPU 0
        error = int(cuda.cudart().cudaHostRegister(address, len(buffer), _REGISTER_PORTABLE))
    if error:
        warn(f"saves stall longer, since their memory cannot be pinned: {cuda.CudaError(error)}")
    else:
        weakref.finalize(buffer, unpin).atexit = False
