"""The host memory that holds a rank's part of a checkpoint while it is written."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcseq.worker.threads import leave_signals_to_the_main_thread

_ALIGNMENT = 64
_SPARE = 1.02  # a share varies a little from save to save
_PAGE_BYTES = 4096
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
                    self._buffer[::_PAGE_BYTES] = 0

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
        self._buffer = np.empty(int(size * _SPARE), np.uint8)
        if gpu:
            _pin(self._buffer, gpu)


def _gpu_of(tensors: Sequence[Tensor]) -> torch.device | None:
    return next((each.device for each in tensors if each.is_cuda), None)


def _pin(buffer: Any, gpu: torch.device) -> None:
    """Pin an array for its lifetime. `pin_memory` would round its size up to a power of two."""
    cuda: Any = torch.cuda
    address = buffer.ctypes.data

    def unpin() -> None:
        with cuda.device(gpu):
            cuda.cudart().cudaHostUnregister(address)

    with cuda.device(gpu):  # or a new thread would start CUDA on GPU 0
        cuda.check_error(cuda.cudart().cudaHostRegister(address, len(buffer), _REGISTER_PORTABLE))
    weakref.finalize(buffer, unpin).atexit = False
