"""A cheap checksum of a batch or a state dict, to tell whether it is the same as before."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

_SAMPLE = 4096  # elements of each tensor


def digest(value: object, with_versions: bool = False) -> int:
    """Checksum the plain values in `value`, and a sample of each tensor and array.

    Objects of other types are left out. `with_versions` also shows any in-place operation on a
    tensor, but holds only within one process.
    """
    checksum = 0
    for leaf in _leaves(value):
        checksum = zlib.crc32(_as_bytes(leaf), checksum)
        if with_versions and isinstance(leaf, torch.Tensor) and not leaf.is_inference():
            checksum = zlib.crc32(_as_bytes(leaf._version), checksum)
    return checksum


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):  # by key, since an order that came from a set differs by process
        value = [value[key] for key in sorted(value, key=str)]
    elif is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _as_bytes(leaf: Any) -> bytes:
    if isinstance(leaf, int | float | str | bytes | range | np.number):
        return ascii(leaf).encode()
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf.flat[:: _stride(leaf.size)].tobytes()
    if isinstance(leaf, torch.Tensor):
        with suppress(RuntimeError, TypeError):  # sparse, nested and quantised ones have no bytes
            local = leaf.to_local() if hasattr(leaf, "to_local") else leaf
            sample = local.detach().reshape(-1)[:: _stride(local.numel())]
            packed = sample.clone(memory_format=torch.contiguous_format)
            return bytes(packed.cpu().view(torch.uint8).numpy())
    return b""


def _stride(size: int) -> int:
    return size // _SAMPLE | 1  # odd, so that it does not stay in one column
