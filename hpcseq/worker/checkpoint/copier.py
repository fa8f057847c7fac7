"""Copying state into host memory that is kept for the purpose: new pages cost more than a copy."""

import threading
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from hpcseq.worker import torch_internals
from hpcseq.worker.threads import leave_signals_to_the_main_thread


class Copier:
    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._lock = threading.Lock()

    def reserve(self, states: object) -> None:
        """Get the memory for such a copy, in the background."""

        def touch(sources: list[Tensor]) -> None:
            leave_signals_to_the_main_thread()
            with self._lock:
                self._buffers = self._buffers or [_buffer_for(each).zero_() for each in sources]

        threading.Thread(target=touch, args=[[first for first, *_ in _alike(states)]]).start()

    def copy(self, states: dict[str, Any]) -> dict[str, Any]:
        """Good until the next."""
        with self._lock:
            spare, self._buffers = iter(self._buffers), []
            memo: dict[int, Any] = {}
            for alike in _alike(states):
                source, buffer = alike[0].detach(), next(spare, None)
                if buffer is None or (buffer.shape, buffer.dtype) != (source.shape, source.dtype):
                    buffer = _buffer_for(source)
                self._buffers.append(buffer.copy_(source))
                memo |= dict.fromkeys(map(id, alike), buffer)
        return deepcopy(states, memo)


def tensors_in(states: object) -> list[Tensor]:
    return [leaf for leaf in torch_internals.leaves(states) if isinstance(leaf, Tensor)]


def _alike(states: object) -> list[list[Tensor]]:
    """The plain tensors, with tied weights together."""
    found: dict[object, list[Tensor]] = {}
    for each in tensors_in(states):
        if each.layout == torch.strided and not (each.is_meta or each.is_quantized):
            place = (each.device, each.data_ptr(), each.shape, each.stride(), each.dtype)
            found.setdefault(place, []).append(each)
    return list(found.values())


def _buffer_for(source: Tensor) -> Tensor:
    with torch.cuda.device_of(source):  # or a new thread would start CUDA on GPU 0
        return torch.empty_like(
            source, device="cpu", pin_memory=source.is_cuda, requires_grad=False
        )
