"""Checksums of tensors, computed on their devices at the speed of memory.

On a GPU, a tensor's bytes are laid out as rows of 64-bit words, and summed as integers. Only the
sums reach the host. The rows' lengths are prime, so that they line up with no dimension of a model.
"""

import ctypes
import hashlib
import io
from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor

_WORD_BYTES, _ROW_WORDS, _LAST_ROW_WORDS = 8, 1021, 509
# Below these sizes, copying a tensor next to others takes less time than a call of its own.
_SMALL_ON_HOST_BYTES, _SMALL_ON_DEVICE_BYTES = 1 << 11, 1 << 19
_BATCH_BYTES = 1 << 23  # of a GPU's memory, for those copies


class Checksum:
    """One checksum of many tensors, cheap enough for every step: a single read of each.

    It holds views, so it follows writes but not a change of storage. After such a change it must
    not be computed. It skips the tensors that `_memory_of` cannot view.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        by_device: dict[torch.device, list[Tensor]] = {}
        for tensor in tensors:
            if (content := _memory_of(tensor)) is not None and len(content):
                by_device.setdefault(tensor.device, []).append(content)
        self._parts = [
            HostHash(contents) if device.type == "cpu" else DeviceSums(contents)
            for device, contents in by_device.items()
        ]

    def compute(self) -> bytes:
        """Return the checksum, which is empty for no tensors. Waits for the current streams."""
        return b"".join(part.compute() for part in self._parts)


class HostHash:
    """A hash of byte tensors in the host's memory."""

    def __init__(self, contents: list[Tensor]) -> None:
        self._contents = contents  # which keep the memory alive
        # `Tensor.numpy` would forbid the program to resize the tensor.
        views: list[Any] = [
            (ctypes.c_char * len(each)).from_address(each.data_ptr()) for each in contents
        ]
        self._small = [each for each in views if len(each) < _SMALL_ON_HOST_BYTES]
        self._large = [each for each in views if len(each) >= _SMALL_ON_HOST_BYTES]

    def compute(self) -> bytes:
        hashes = map(xxhash.xxh3_64_digest, [b"".join(self._small), *self._large])
        return xxhash.xxh3_64_digest(b"".join(hashes))


class DeviceSums:
    """Sums of byte tensors on one device. They miss values that only swap places within a column.

    A large tensor takes one kernel, and small ones share theirs. Every call launches the same ones.
    """

    def __init__(self, contents: list[Tensor]) -> None:
        self._tables: list[Tensor] = []
        pieces = []
        for content in contents:
            if len(content) < _SMALL_ON_DEVICE_BYTES:
                pieces.append(content)
            else:
                head, table, tail = _cut(content)
                self._tables.append(table)
                pieces += [edge for edge in (head, tail) if len(edge)]
        self._batches = _in_batches(pieces)
        for batch in self._batches:
            padding = -sum(map(len, batch)) % (_ROW_WORDS * _WORD_BYTES)
            batch.append(contents[0].new_zeros(padding))
        words = (len(self._tables) + len(self._batches)) * _ROW_WORDS
        self._padding = contents[0].new_zeros(-words % _LAST_ROW_WORDS, dtype=torch.int64)

    def compute(self) -> bytes:
        sums = [table.sum(0) for table in self._tables]
        for batch in self._batches:
            sums.append(torch.cat(batch).view(torch.int64).view(-1, _ROW_WORDS).sum(0))
        total = torch.cat([*sums, self._padding]).view(-1, _LAST_ROW_WORDS).sum(0)
        return xxhash.xxh3_64_digest(to_host(total))


def digest(tensor: Tensor) -> bytes:
    """Of a tensor's type, shape and values, wherever it lies. It sums both rows and columns."""
    found = hashlib.blake2b(f"{tensor.dtype}{tuple(tensor.shape)}".encode(), digest_size=16)
    if is_plain(tensor):
        content = flat_bytes(tensor)
        _, table, tail = _cut(content.clone() if _misalignment(content) else content)
        for part in (table.sum(0), table.sum(1), tail) if len(table) else (tail,):
            found.update(to_host(part))
    elif not tensor.is_meta:
        torch.save(tensor.detach().cpu(), saved := io.BytesIO())
        found.update(saved.getbuffer())
    return found.digest()


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor's values are simply those in its storage."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg())
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def _memory_of(tensor: Tensor) -> Tensor | None:
    """Return a view of a tensor's memory, or None unless it is plain, with no gaps or overlaps."""
    if not is_plain(tensor):
        return None
    if tensor.is_contiguous():
        return flat_bytes(tensor)
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    in_order = tensor.detach().permute(axes)
    return flat_bytes(in_order) if in_order.is_contiguous() else None


def flat_bytes(tensor: Tensor) -> Tensor:
    """Return a plain tensor's bytes in row-major order, as a view if it is contiguous."""
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def to_host(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def _in_batches(contents: list[Tensor]) -> list[list[Tensor]]:
    """Split byte tensors, in their order, into lists of at most `_BATCH_BYTES`."""
    batches: list[list[Tensor]] = []
    room = 0
    for content in contents:
        if len(content) > room:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append(content)
        room -= len(content)
    return batches


def _cut(content: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes as those before the first whole word, a table of words, and those left over."""
    start = _misalignment(content)
    if (rows := (len(content) - start) // (_ROW_WORDS * _WORD_BYTES)) < 1:
        return content[:0], content[:0], content
    end = start + rows * _ROW_WORDS * _WORD_BYTES
    return content[:start], content[start:end].view(torch.int64).view(rows, -1), content[end:]


def _misalignment(content: Tensor) -> int:
    return -int(content.storage_offset()) % _WORD_BYTES
