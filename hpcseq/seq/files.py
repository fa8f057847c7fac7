"""Reads lines of text in constant memory: gzipped or not, in UTF-8 or UTF-16, with any line end."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from hpcseq.errors import UsageError

MAX_LINE_CHARACTERS = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
# This handler decodes a bad byte as NUL. Text holds no NUL, while UTF-32, and UTF-16 without a byte
# order mark, are full of them. So one test for NUL finds every wrong encoding.
codecs.register_error("hpcseq-nul", lambda error: ("\0", error.end))


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a file or a pipe, as `lines_of` does."""
    try:
        with path.open("rb") as file:
            # A pipe, as in `<(head corpus)`, cannot be read twice.
            yield from lines_of(file if file.seekable() else io.BytesIO(file.read()), str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None


def lines_of(file: IO[bytes], name: str) -> Iterator[str]:
    """Yield the lines of a seekable file, with white space normalised to single spaces.

    They are the lines that `wc -l` counts, plus an unfinished last one. `name` is for errors.
    """
    try:
        if _peek(file, 2) == _GZIP_MAGIC:
            file = gzip.open(file)  # type: ignore[assignment]  # noqa: SIM115
        start = _peek(file, 4 * MAX_LINE_CHARACTERS)
        is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "UTF-16" if is_wide else "UTF-8"
        # Only LF ends a line, or a stray CR would shift the alignment; but a file may have no LF.
        ending = "\n" if "\n" in start.decode(encoding, "ignore") else "\r"
        text = io.TextIOWrapper(file, encoding, "hpcseq-nul", ending)
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS), ""), 1):
            if "\0" in line:
                raise UsageError(
                    f"{name}, line {number}, is not {encoding} text; "
                    "convert the file with `iconv -f ITS_ENCODING -t UTF-8`"
                )
            if len(line) == MAX_LINE_CHARACTERS:
                raise UsageError(
                    f"{name}, line {number}, has over a million characters; "
                    "put one sentence on each line"
                )
            # Files joined with `cat` have byte order marks in the middle.
            if line := line.replace("\ufeff", ""):
                yield " ".join(line.split())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{name} is a damaged gzip file ({error}); copy it again") from None


def _peek(file: IO[bytes], size: int) -> bytes:
    start = file.read(size)
    file.seek(0)
    return start
