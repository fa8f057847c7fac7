"""A state dict as its tensors, and a pickle of everything else."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from torch import Tensor


def split(state: object) -> tuple[bytes, list[Tensor]]:
    """Return the pickle and the tensors themselves. Equal states give equal pickles."""
    try:
        return _split(state, has_memo=False)  # a memo records which objects happen to be the same
    except (RecursionError, ValueError):  # but a cycle needs one
        return _split(state, has_memo=True)


def _split(state: object, has_memo: bool) -> tuple[bytes, list[Tensor]]:
    pickler = _Pickler(file := io.BytesIO())
    pickler.fast = not has_memo
    pickler.dump(state)
    return file.getvalue(), pickler.tensors


def join(skeleton: bytes, tensors: Sequence[Tensor]) -> Any:
    """Undo `split`. It unpickles, so the skeleton must come from a rank of this attempt."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return tensors.__getitem__ if found is _TensorNumber else found

    return Unpickler(io.BytesIO(skeleton)).load()


class _TensorNumber:
    """Stands for a tensor in a pickle."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        self.tensors.append(value)
        return _TensorNumber, (len(self.tensors) - 1,)
