"""Finds the first step after which one of this rank's weights is NaN or infinite.

The weights are read after every step, so that the step does not depend on when anyone asks. On a
GPU that only queues kernels, and the results are fetched now and then.

Only parameters count. Buffers, optimiser state and plain values may well be infinite.
"""

import math
import time
from collections.abc import Iterable
from operator import attrgetter, is_

import torch
from torch import Tensor, nn

from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import checksums, state

_FETCH_EVERY_S = 10  # a fetch waits for the GPU
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_COMPLEX_DTYPES = (torch.complex64, torch.complex128)
_SMALL_BYTES = 1 << 15
_SIGNATURE = (Tensor.data_ptr, Tensor.numel, attrgetter("requires_grad"))
_Kind = tuple[torch.device, torch.dtype, bool]  # the last is `requires_grad`


class WeightWatch:
    """Watches the parameters of modules and optimisers, and of objects with those as attributes."""

    def __init__(self, objects: Iterable[object], are_valid: bool = True) -> None:
        """With `are_valid`, a parameter that is not finite now is meant so, and is left out.

        That does not hold if most of the trained ones have a NaN: the model has diverged before.
        """
        self._objects = list(objects)
        self._first_step: int | None = None
        self._unfetched: list[tuple[int, Tensor]] = []  # a step, and a flag on some device
        self._fetched_at = -math.inf
        self._found: list[Tensor] = []  # holding them keeps their ids unique
        self._is_watched: dict[int, bool] = {}
        self._watched: list[Tensor] = []
        self._groups = _Groups([])
        self._has_lazy = False
        self.was_diverged = _is_mostly_nan(parameters_of(self._objects))
        self._find(allows_nan=are_valid and not self.was_diverged)

    def observe(self, step: int, finds_new: bool = True) -> None:
        """Read the weights as they are after this step. Only a new parameter waits for its GPU."""
        if self._first_step is None:
            if finds_new:
                self._find()
            self._unfetched += [(step, flag) for flag in self._flags()]

    def first_step(self, waits: bool) -> int | None:
        """Return the first step at which a weight was observed not to be finite, if any.

        Unless it `waits` for the GPU, the answer may be some seconds old.
        """
        is_free = bool(self._unfetched) and _is_on_host(self._unfetched[0][1])
        if waits or is_free or time.monotonic() - self._fetched_at >= _FETCH_EVERY_S:
            steps = (step for step, flag in self._unfetched if flag.item())
            self._first_step = next(steps, self._first_step)
            self._unfetched, self._fetched_at = [], time.monotonic()
        return self._first_step

    def are_finite(self) -> bool:
        """Return whether the weights are finite now. It waits for the GPU."""
        self._find()
        return not any(flag.item() for flag in self._flags())

    def release(self) -> None:
        """Let go of the weights, whose memory the program may need. What was observed is kept."""
        self._objects, self._found, self._watched, self._is_watched = [], [], [], {}
        self._groups = _Groups([])

    @torch.no_grad()
    def _flags(self) -> list[Tensor]:
        """Return booleans, on the weights' devices, of which one is set if a weight is bad."""
        if not self._groups.are_current():
            self._groups = _Groups(self._watched)
        flags = []
        for (_, _, is_trained), tensors in self._groups.read().items():
            if suspects := _suspects(tensors):
                largest = torch_internals.norms(suspects, math.inf).max()
                # A frozen parameter may be a mask, which gains infinities on purpose.
                flags.append(~largest.isfinite() if is_trained else largest.isnan())
        return flags

    @torch.no_grad()
    def _find(self, allows_nan: bool = False) -> None:
        """Look the parameters up again, since lazy modules, FSDP and programs replace them."""
        found = parameters_of(self._objects)
        is_same = len(found) == len(self._found) and all(map(is_, found, self._found))
        if is_same and not self._has_lazy:
            return
        ready = {id(each): each for each in found if not _is_lazy(each)}
        known = self._is_watched
        self._is_watched = {
            key: known[key] if key in known else _should_watch(each, allows_nan)
            for key, each in ready.items()
        }
        self._watched = [each for key, each in ready.items() if self._is_watched[key]]
        self._groups = _Groups(self._watched)
        self._found, self._has_lazy = found, any(map(_is_lazy, found))


class _Groups:
    """Sorts parameters into groups that can share kernels, and joins each group's small ones.

    It holds views of the small ones only, so a program can still free the memory of the others.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._small: list[Tensor] = []
        self._others: list[Tensor] = []
        self._views: dict[_Kind, list[Tensor]] = {}
        for each in parameters:
            if _is_small(each):
                self._small.append(each)
                kind = each.device, each.dtype, each.requires_grad
                self._views.setdefault(kind, []).append(each.detach().view(-1))
            else:
                self._others.append(each)
        self._signature = self._sign()
        # On a CPU, new memory in each step would cost more than the copy.
        with torch.inference_mode(False):
            self._joined = {
                kind: views[0].new_empty(sum(map(len, views)))
                for kind, views in self._views.items()
            }

    def are_current(self) -> bool:
        """Return whether the views still show their parameters."""
        return self._sign() == self._signature

    def read(self) -> dict[_Kind, list[Tensor]]:
        """Return, for each group, tensors that hold its values as they are now."""
        groups = {
            kind: [torch.cat(views, out=self._joined[kind])] for kind, views in self._views.items()
        }
        for parameter in self._others:
            values = _values(parameter)
            if values.dtype in _DTYPES and _has_memory(values):
                kind = values.device, values.dtype, parameter.requires_grad
                groups.setdefault(kind, []).append(values)
        return groups

    def _sign(self) -> list[list[int]]:
        return [list(map(read, self._small)) for read in _SIGNATURE]


def parameters_of(objects: Iterable[object], looks_inside: bool = True) -> list[Tensor]:
    """Return the objects' parameters. One may come more than once."""
    found: list[Tensor] = []
    for item in objects:
        if isinstance(item, nn.Module):
            found += torch_internals.parameters(item)
        elif isinstance(item, torch.optim.Optimizer):
            for group in item.param_groups:
                found += group["params"]
        elif isinstance(item, nn.Parameter):
            found.append(item)
        elif looks_inside:
            found += parameters_of(list(getattr(item, "__dict__", {}).values()), False)
    return found


def _is_lazy(parameter: Tensor) -> bool:
    return isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta


def _should_watch(parameter: Tensor, allows_nan: bool) -> bool:
    """Return whether a parameter that is seen for the first time can be read, and is no mask."""
    if not _can_be_read(parameter):
        return False
    largest = _largest(parameter)
    # A frozen one may hold any bits, such as 4-bit weights that are packed into floats.
    is_diverged = math.isnan(largest) and parameter.requires_grad and not allows_nan
    return math.isfinite(largest) or is_diverged


@torch.no_grad()
def _is_mostly_nan(parameters: Iterable[Tensor]) -> bool:
    trained = {id(each): each for each in parameters if each.requires_grad and not _is_lazy(each)}
    readable = [each for each in trained.values() if _can_be_read(each)]
    are_nan = [math.isnan(_largest(each)) for each in readable if _has_memory(_values(each))]
    return 2 * sum(are_nan) > len(are_nan)


def _can_be_read(parameter: Tensor) -> bool:
    values = _local(parameter)
    return checksums.is_plain(values) and values.dtype in (*_DTYPES, *_COMPLEX_DTYPES)


def _largest(parameter: Tensor) -> float:
    """Return the largest magnitude, or 0 if it is surely finite. It waits for the GPU."""
    values = _values(parameter)
    is_suspect = _has_memory(values) and _suspects([values])
    return torch_internals.norms([values], math.inf).item() if is_suspect else 0


def _is_small(parameter: Tensor) -> bool:
    """Return whether a parameter is best read from a copy that it shares with others."""
    return (
        type(parameter) is nn.Parameter
        and parameter.dtype in _DTYPES
        and parameter.is_contiguous()
        and 0 < parameter.nbytes <= parameter.untyped_storage().nbytes() <= _SMALL_BYTES
    )


def _local(parameter: Tensor) -> Tensor:
    is_sharded = type(parameter) is not nn.Parameter and state.is_sharded(parameter)
    return parameter.to_local() if is_sharded else parameter  # type: ignore[attr-defined]


def _values(parameter: Tensor) -> Tensor:
    """Return this rank's part of a parameter, as real numbers."""
    values = _local(parameter)
    return torch.view_as_real(values) if values.dtype in _COMPLEX_DTYPES else values


def _has_memory(values: Tensor) -> bool:
    # FSDP and offloading free the storage of a tensor that keeps its shape.
    return bool(values.numel() and values.untyped_storage().nbytes())


def _suspects(tensors: list[Tensor]) -> list[Tensor]:
    """Return those that may hold a value that is not finite. All are on the same device."""
    if not _is_on_host(tensors[0]):
        return tensors
    # On a CPU this norm is twenty times as fast as the largest magnitude, but it may overflow.
    norms = torch_internals.norms(tensors, 2).tolist()
    return [each for each, norm in zip(tensors, norms, strict=True) if not math.isfinite(norm)]


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu
