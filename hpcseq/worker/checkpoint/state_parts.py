"""Flattens the objects' states at every step, without redoing the bulk that has not changed.

Most of a state is a module's table of weights, or an optimiser's table of moments. Training writes
to those tensors and seldom replaces one, so a table that holds the same objects as at the last step
is not flattened again.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, compress
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import flattening, state
from hpcseq.worker.checkpoint.flattening import Flattened

_IMMUTABLE = (int, float, str, type(None))


class PartName(NamedTuple):
    owner: str  # the object's name
    is_moments: bool = False  # an optimiser's entry "state", which is a part of its own


class StateReader:
    """Reads the states of a `Loop`'s objects, again and again."""

    def __init__(self, objects: state.Objects) -> None:
        self._objects = objects
        self._modules = {name: _ModuleTable() for name in objects}
        self._moments = {name: _MomentsTable() for name in objects}

    def read(self) -> tuple[dict[PartName, Flattened], list[str]]:
        """Return the parts of the states, and the names of the modules whose state is plain.

        The part of such a module has its tensors by their names, but not the modules' versions.
        """
        parts, plain_modules = {}, []
        for name, item in self._objects.items():
            if isinstance(item, nn.Module) and (table := self._modules[name].flatten(item)):
                parts[PartName(name)] = table
                plain_modules.append(name)
            else:
                parts.update(self._parts_of(name, item))
        return parts, plain_modules

    def _parts_of(self, name: str, item: state.Stateful) -> Iterator[tuple[PartName, Flattened]]:
        whole = state.of(item)
        is_optimizer = isinstance(item, torch.optim.Optimizer)
        if is_optimizer and isinstance(whole, dict) and "state" in whole:
            rest = whole.copy()
            rest["state"] = None
            yield PartName(name), flattening.flatten(rest)
            yield PartName(name, is_moments=True), self._moments[name].flatten(whole["state"])
        else:
            yield PartName(name), flattening.flatten(whole)


def join(parts: Mapping[PartName, Any]) -> dict[str, Any]:
    """Return the objects' states, given their unflattened parts."""
    states = {name.owner: part for name, part in parts.items() if not name.is_moments}
    for name, part in parts.items():
        if name.is_moments:
            states[name.owner]["state"] = part
    return states


class _Contents:
    """What some dicts hold at one moment. Keys are compared by value, and values by identity."""

    def __init__(self, dicts: Sequence[Any], others: object) -> None:
        """`others` is compared by value too. Raises TypeError if one of `dicts` is no dict."""
        # A loop in Python would take several times as long as these.
        sizes = list(map(len, dicts))
        filled = list(compress(dicts, sizes))
        self.values = list(chain.from_iterable(map(dict.values, filled)))
        self.keys = sizes, list(chain.from_iterable(filled)), others

    def matches(self, other: "_Contents | None") -> bool:
        if other is None or self.keys != other.keys:
            return False
        return all(map(is_, self.values, other.values))


class _ModuleTable:
    """The parameters and buffers of a module, flattened anew only if one has been replaced."""

    def __init__(self) -> None:
        self._modules: list[nn.Module] = []
        self._contents: _Contents | None = None
        self._flattened: Flattened | None = None

    def flatten(self, module: nn.Module) -> Flattened | None:
        """Return None if the module's `state_dict` may hold anything else."""
        contents = self._read()
        if not (contents and contents.matches(self._contents)):
            self._modules = list(module.modules())
            self._contents = self._read()
            plain = torch_internals.plain_module_state(module)
            self._flattened = None if plain is None else flattening.flatten(plain)
        return self._flattened

    def _read(self) -> _Contents | None:
        try:
            return _Contents(*torch_internals.module_registries(self._modules))
        except TypeError:  # TorchScript's modules have no dicts
            return None


class _MomentsTable:
    """An optimiser's state for each parameter, flattened anew only if a value has been replaced."""

    def __init__(self) -> None:
        self._contents: _Contents | None = None
        self._flattened = flattening.flatten(None)

    def flatten(self, moments: Any) -> Flattened:
        if type(moments) is not dict or not set(map(type, moments.values())) <= {dict}:
            return flattening.flatten(moments)
        contents = _Contents(list(moments.values()), list(moments))
        if not contents.matches(self._contents):
            self._flattened = flattening.flatten(moments)
            # A list, for one, may change and still be the same object.
            is_fixed = all(isinstance(each, (Tensor, *_IMMUTABLE)) for each in contents.values)
            self._contents = contents if is_fixed else None
        return self._flattened
