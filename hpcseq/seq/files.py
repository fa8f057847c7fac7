"""Reading lines of text as people save them, in constant memory."""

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
# Text holds no NUL, while UTF-16 without a mark and UTF-32 are full of them: one test finds all.
codecs.register_error("hpcseq-nul", lambda error: ("\0", error.end))


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            # A pipe, as in `<(head corpus)`, cannot be read twice.
            yield from lines_of(file if file.seekable() else io.BytesIO(file.read()), str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None


def lines_of(file: IO[bytes], name: str) -> Iterator[str]:
    """The lines that `wc -l` counts, plus an unfinished last one, with white space made plain."""
    try:
        if _start(file, 2) == _GZIP_MAGIC:
            file = gzip.open(file)  # type: ignore[assignment]  # noqa: SIM115
        start = _start(file, 4 * MAX_LINE_CHARACTERS)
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


def _start(file: IO[bytes], size: int) -> bytes:
    start = file.read(size)
    file.seek(0)
    return start
