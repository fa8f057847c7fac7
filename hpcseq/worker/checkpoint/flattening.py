"""Takes a state dict apart into its tensors and a pickle of everything else, and rebuilds it.

The pickles are compared, and passed between the ranks of one attempt. No checkpoint holds one.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Flattened(NamedTuple):
    structure: bytes  # a pickle, with an index into `tensors` in the place of each tensor
    tensors: list[Tensor]  # the state's own, not copies


def flatten(state: object) -> Flattened:
    """Separate a state's tensors from the rest. Equal states give equal structures."""
    try:
        return _flatten(state, has_memo=False)  # a memo records which objects happen to be the same
    except (RecursionError, ValueError):  # but a reference cycle needs one
        return _flatten(state, has_memo=True)


def unflatten(structure: bytes, tensors: Sequence[Tensor]) -> Any:
    """Undo `flatten`. It unpickles, so the structure must come from a rank of this attempt."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return tensors.__getitem__ if found is _TensorIndex else found

    return Unpickler(io.BytesIO(structure)).load()


def _flatten(state: object, has_memo: bool) -> Flattened:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.fast = not has_memo
    pickler.dump(state)
    return Flattened(file.getvalue(), pickler.tensors)


class _TensorIndex:
    """Stands for a tensor in a pickle."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        self.tensors.append(value)
        return _TensorIndex, (len(self.tensors) - 1,)
