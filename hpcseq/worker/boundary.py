"""The state of some objects as it was between two steps, for as long as that can be had.

Copying everything at each step would cost too much. So what a step may change before its update is
copied: buffers and plain values. The large tensors stay where they are, under watch.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from hpcseq.worker import nccl
from hpcseq.worker.state import Stateful

_SMALL = 1 << 16  # elements
_PLAIN = (int, float, bool, str, type(None))


class Changed(Exception):
    """The state of the boundary is no longer there."""


class Boundary:
    """Made once, and moved on with `mark`. It holds only until an optimiser's next step."""

    def __init__(self, objects: Mapping[str, Stateful]) -> None:
        self._objects = objects
        modules = [item for item in objects.values() if isinstance(item, nn.Module)]
        self._parts = [part for module in modules for part in module.modules() if part._buffers]
        self._parameters = [each for module in modules for each in module.parameters()]
        if any(hasattr(each, "device_mesh") for each in self._parameters):
            raise ValueError("sharded parameters are not replicated; drop replicated=True")
        self.has_buffers = bool(self._parts)
        self._addresses: list[int] = []
        self._corners: list[list[Tensor]] = []
        self._event: torch.cuda.Event | None = None

    def mark(self) -> None:
        nccl.check_not_aborted()
        self._watched: list[Tensor] = list(self._parameters)
        self._buffers = [self._copy(part._buffers) for part in self._parts]
        self._values = {
            name: self._copy(_loose_part(item))
            for name, item in self._objects.items()
            if not isinstance(item, nn.Module)
        }
        self._versions = [each._version for each in self._watched]
        if (addresses := [each.data_ptr() for each in self._watched]) != self._addresses:
            self._addresses, self._corners = addresses, _corners(self._watched)
        self._samples = [torch.stack(corners) for corners in self._corners]
        if torch.cuda.is_initialized():
            self._device, self._event = torch.cuda.current_device(), torch.cuda.Event()
            self._event.record()

    @contextmanager
    def states(self) -> Iterator[dict[str, Any]]:
        """For any thread to save. Raises Changed, before or after, unless they are the marked."""
        with self._beside_a_stuck_collective():
            self._check()
            yield {name: self._state(name, item) for name, item in self._objects.items()}
            self._check()

    @contextmanager
    def _beside_a_stuck_collective(self) -> Iterator[None]:
        if self._event is None:
            yield
            return
        self._event.synchronize()  # if the step itself is stuck, the keeper's deadline ends this
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.Stream()):
            yield

    def _check(self) -> None:
        # A write through `.data` leaves the version alone, which is what the samples are for.
        samples = map(torch.stack, self._corners)
        if (
            self._versions != [each._version for each in self._watched]
            or self._addresses != [each.data_ptr() for each in self._watched]
            # On the host: a kernel's first launch may wait for a stuck collective to end.
            or not all(a.cpu().equal(b.cpu()) for a, b in zip(samples, self._samples, strict=True))
        ):
            raise Changed

    def _state(self, name: str, item: Stateful) -> Any:
        if isinstance(item, nn.Module):
            marked = {
                id(part._buffers[key]): value
                for part, buffers in zip(self._parts, self._buffers, strict=True)
                for key, value in buffers.items()
            }
            state = item.state_dict(keep_vars=True)
            for key, value in state.items():
                if isinstance(value, Tensor):
                    state[key] = marked.get(id(value), value).detach()
            return state
        if isinstance(item, torch.optim.Optimizer):
            state = item.state_dict()
            for group, settings in zip(state["param_groups"], self._values[name], strict=True):
                group.update(settings)
            return state
        return self._values[name]

    def _copy(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            if value.numel() <= _SMALL:
                return value.detach().clone()
            self._watched.append(value)
            return value
        if type(value) in (list, tuple):
            return type(value)(map(self._copy, value))
        if type(value) in (dict, OrderedDict):
            return {key: self._copy(each) for key, each in value.items()}
        return deepcopy(value)


def _loose_part(item: Stateful) -> Any:
    """What may change outside an optimiser's step."""
    if isinstance(item, torch.optim.Optimizer):
        return [{k: v for k, v in group.items() if k != "params"} for group in item.param_groups]
    return item.state_dict()


def _corners(tensors: list[Tensor]) -> list[list[Tensor]]:
    """A view of each one's first element, by device."""
    found: dict[torch.device, list[Tensor]] = {}
    for each in tensors:
        if each.numel():
            found.setdefault(each.device, []).append(each.detach()[(0,) * each.ndim])
    return list(found.values())
