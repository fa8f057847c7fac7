"""A checksum of a batch or a state dict, to tell whether it is the same as before."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from hpcseq.worker.checkpoint import checksums


def digest(value: object) -> int:
    """Checksum the tensors, arrays and plain values in `value`. Other objects are left out."""
    checksum = 0
    for leaf in _leaves(value):
        checksum = zlib.crc32(_as_bytes(leaf), checksum)
    return checksum


def _leaves(value: Any, parents: tuple[int, ...] = ()) -> Iterator[Any]:
    if id(value) in parents:  # as in a tree whose nodes know their parent
        return
    parents += (id(value),)
    if isinstance(value, Mapping):  # by key, since an order that came from a set differs by process
        value = [value[key] for key in sorted(value, key=str)]
    elif is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if not isinstance(value, list | tuple):
        yield value
    elif set(map(type, value)) <= {int, float, str}:  # such as tokens, too many to take one by one
        yield ascii(list(value))
    else:
        for item in value:
            yield from _leaves(item, parents)


def _as_bytes(leaf: Any) -> bytes:
    if isinstance(leaf, int | float | str | bytes | range | np.number):
        return ascii(leaf).encode()
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf.tobytes()
    if isinstance(leaf, torch.Tensor):
        local = leaf.to_local() if hasattr(leaf, "to_local") else leaf
        if checksums.is_plain(local):
            return checksums.digest(local)
    return b""
