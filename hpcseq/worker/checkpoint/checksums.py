"""Checksums of tensors, computed on their devices at the speed of memory.

A tensor's bytes are laid out as rows of 64-bit words, and summed as integers. Only the sums reach
the host. The rows' lengths are prime, so that they line up with no dimension of a model.
"""

import hashlib
import io
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

_WORD_BYTES, _ROW_WORDS, _LAST_ROW_WORDS = 8, 1021, 509


class Checksum:
    """One checksum of many tensors, cheap enough for every step: a single read of each.

    It holds views, so it follows writes but not a change of storage. It skips the tensors
    that `_memory_of` cannot view, and misses values that only swap places within a column.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._parts: dict[torch.device, tuple[list[Tensor], list[Tensor]]] = {}
        for tensor in tensors:
            if (content := _memory_of(tensor)) is not None:
                tables, edges = self._parts.setdefault(tensor.device, ([], []))
                head, table, tail = _cut(content)
                tables += [table] if len(table) else []
                edges += [edge for edge in (head, tail) if len(edge)]
        for device, (tables, edges) in self._parts.items():
            size = len(tables) * _ROW_WORDS * _WORD_BYTES + sum(map(len, edges))
            padding = -size % (_LAST_ROW_WORDS * _WORD_BYTES)
            edges.append(torch.zeros(padding, dtype=torch.uint8, device=device))

    def compute(self) -> int:
        """Waits for the devices' current streams."""
        checksum = 0
        for tables, edges in self._parts.values():
            if len(content := torch.cat([*(t.sum(0).view(torch.uint8) for t in tables), *edges])):
                sums = content.view(torch.int64).view(-1, _LAST_ROW_WORDS).sum(0)
                checksum = zlib.crc32(to_host(sums), checksum)
        return checksum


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
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    in_order = tensor.detach().permute(axes)
    return flat_bytes(in_order) if in_order.is_contiguous() else None


def flat_bytes(tensor: Tensor) -> Tensor:
    """Return a plain tensor's bytes in row-major order, as a view if it is contiguous."""
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def to_host(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def _cut(content: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes as those before the first whole word, a table of words, and those left over."""
    start = _misalignment(content)
    if (rows := (len(content) - start) // (_ROW_WORDS * _WORD_BYTES)) < 1:
        return content[:0], content[:0], content
    end = start + rows * _ROW_WORDS * _WORD_BYTES
    return content[:start], content[start:end].view(torch.int64).view(rows, -1), content[end:]


def _misalignment(content: Tensor) -> int:
    return -int(content.storage_offset()) % _WORD_BYTES
