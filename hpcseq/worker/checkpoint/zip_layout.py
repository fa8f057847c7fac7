"""Where each byte of an uncompressed zip file lies, so that several processes can write one.

`zipfile` and torch's own writer both write a file from its start to its end, in one process. The
structures are those of PKWARE's APPNOTE, always in their 64-bit form.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

_ALIGNMENT = 64  # of each record's data, as in `torch.save`, for tensors that are memory-mapped
_VERSION, _FIRST_DATE, _SEE_ZIP64 = 45, 0x21, 0xFFFFFFFF
_LOCAL = struct.Struct("<4s5H3I2H")
_LOCAL_EXTRA = struct.Struct("<2H2Q2sH")  # the sizes, and then the head of the padding
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_CENTRAL_EXTRA = struct.Struct("<2H3Q")
_END = struct.Struct("<4sQ2H2I4Q" + "4sIQI" + "4s4H2IH")  # the 64-bit end, its locator, the end
_CRC_POLYNOMIAL, _CRC_ONE = 0xEDB88320, 1 << 31  # CRC-32 keeps x^0 in its highest bit


class Record(NamedTuple):
    name: str
    size: int


class Span(NamedTuple):
    """Some of the data of a record, which is given by its number."""

    record: int
    start: int
    stop: int


class ZipLayout:
    """The offsets in a zip file of these records, in this order."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self.header_offsets = [0]  # the last is that of the central directory
        self._data_offsets: list[int] = []
        for name, size in records:
            header_end = self.header_offsets[-1] + _LOCAL.size + len(name) + _LOCAL_EXTRA.size
            self._data_offsets.append(header_end + -header_end % _ALIGNMENT)
            self.header_offsets.append(self._data_offsets[-1] + size)
        entries = sum(_CENTRAL.size + len(name) + _CENTRAL_EXTRA.size for name, _ in records)
        self.size = self.header_offsets[-1] + entries + _END.size

    def spans(self, part: range) -> list[Span]:
        """Return the records' data that lies in a part of the file."""
        spans = (self._span(number, part) for number in range(len(self._records)))
        return [span for span in spans if span.start < span.stop]

    def contents(self, part: range, crcs: Sequence[int]) -> Iterator[bytes | Span]:
        """Yield what fills a part of the file, in order: the zip's own bytes, and the `spans`."""
        for number, offset in enumerate(self.header_offsets[:-1]):
            if part.start < self._data_offsets[number] and offset < part.stop:
                yield _within(part, offset, self._local_header(number, crcs[number]))
            if (span := self._span(number, part)).start < span.stop:
                yield span
        if part.stop > self.header_offsets[-1]:
            yield _within(part, self.header_offsets[-1], self._central_directory(crcs))

    def _span(self, number: int, part: range) -> Span:
        offset, size = self._data_offsets[number], self._records[number].size
        return Span(number, max(0, part.start - offset), min(size, part.stop - offset))

    def _local_header(self, number: int, crc: int) -> bytes:
        name, size = self._records[number]
        extra = self._data_offsets[number] - self.header_offsets[number] - _LOCAL.size - len(name)
        padding = extra - _LOCAL_EXTRA.size
        return (
            _LOCAL.pack(b"PK\3\4", *_common_fields(name, crc), extra)
            + name.encode("ascii")
            + _LOCAL_EXTRA.pack(1, 16, size, size, b"FB", padding)
            + bytes(padding)
        )

    def _central_directory(self, crcs: Sequence[int]) -> bytes:
        rest = _CENTRAL_EXTRA.size, 0, 0, 0, 0, _SEE_ZIP64
        entries = b"".join(
            _CENTRAL.pack(b"PK\1\2", _VERSION, *_common_fields(name, crc), *rest)
            + name.encode("ascii")
            + _CENTRAL_EXTRA.pack(1, 24, size, size, offset)
            for (name, size), crc, offset in zip(
                self._records, crcs, self.header_offsets[:-1], strict=True
            )
        )
        count, size, offset = len(self._records), len(entries), self.header_offsets[-1]
        short = (*[min(count, 0xFFFF)] * 2, min(size, _SEE_ZIP64), min(offset, _SEE_ZIP64))
        return entries + _END.pack(
            *(b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, size, offset),
            *(b"PK\6\7", 0, offset + size, 1),
            *(b"PK\5\6", 0, 0, *short, 0),
        )


def _common_fields(name: str, crc: int) -> tuple[int, ...]:
    """Return the version, flags, method, time, date, CRC, two sizes, and the name's length."""
    return _VERSION, 0, 0, 0, _FIRST_DATE, crc, _SEE_ZIP64, _SEE_ZIP64, len(name)


def _within(part: range, offset: int, content: bytes) -> bytes:
    return content[max(0, part.start - offset) : part.stop - offset]


def combine_crcs(first: int, second: int, second_size: int) -> int:
    """Return the CRC-32 of two byte strings in a row. Python's zlib lacks `crc32_combine`."""
    bits = 8 * second_size
    for power in range(bits.bit_length() if first else 0):
        if bits >> power & 1:
            first = _multiply(first, _x_to_the_two_to_the(power))
    return first ^ second


@cache
def _x_to_the_two_to_the(power: int) -> int:
    if power == 0:
        return _CRC_ONE >> 1
    root = _x_to_the_two_to_the(power - 1)
    return _multiply(root, root)


def _multiply(left: int, right: int) -> int:
    """Multiply two polynomials over GF(2), modulo that of CRC-32."""
    product = 0
    for degree in range(32):
        if left & _CRC_ONE >> degree:
            product ^= right
        right = right >> 1 ^ (_CRC_POLYNOMIAL if right & 1 else 0)
    return product
