"""Retries the writes that a root refuses, as when a file server fails over or a quota is hit."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

FULL = (errno.ENOSPC, errno.EDQUOT)
READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
# How many seconds to keep trying, by errno. A full disk seldom clears by itself, so a start soon
# gives up. An attempt's end waits far longer: unless it is recorded, finished work is run again.
TO_START = dict.fromkeys(FULL, 10.0) | dict.fromkeys(READ_ONLY, 120.0)
TO_RECORD_AN_END = dict.fromkeys(FULL + READ_ONLY, 1800.0)
COMPLAINT = "cannot write to the root"
MIN_FREE_MB = 10  # with less, the root counts as full
_PAUSE_S = 0.5


class Unwritable(OSError):
    """The root kept refusing a write until `retry` gave up."""

    def complaint(self, root: Path) -> str:
        """Return the message that a job prints when it gives up."""
        return f"{COMPLAINT} {root} ({reason(self, root)})"


def retry(write: Callable[[], Result], patience_s: dict[int, float] = TO_START) -> Result:
    """Repeat an idempotent write until the file system takes it, or raise Unwritable."""
    began = time.monotonic()
    while True:
        try:
            return write()
        except OSError as error:
            if isinstance(error, Unwritable) or error.errno not in patience_s:
                raise
            if time.monotonic() - began >= patience_s[error.errno]:
                raise Unwritable(error.errno, error.strerror, error.filename) from None
        time.sleep(_PAUSE_S)


def reason(error: OSError, folder: Path) -> str:
    """Return the error's text, and say so if "No space left" really means no inodes left."""
    if error.errno == errno.ENOSPC and is_out_of_inodes(folder):
        return f"{error.strerror}: the file system is out of inodes"
    return str(error.strerror)


def is_out_of_inodes(folder: Path) -> bool:
    with suppress(OSError):
        usage = os.statvfs(folder)
        # A write that failed has given back the few inodes that it got.
        return bool(usage.f_files) and usage.f_favail < 16
    return False
