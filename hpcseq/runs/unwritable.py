"""Waiting for a root that refuses writes, as when a file server fails over or a quota is hit."""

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
# Seconds to wait, by error. A full disk seldom clears by itself.
TO_START = dict.fromkeys(FULL, 10.0) | dict.fromkeys(READ_ONLY, 120.0)
TO_RECORD_AN_END = dict.fromkeys(FULL + READ_ONLY, 1800.0)  # or finished work would be run again
COMPLAINT = "cannot write to the root"
MIN_FREE_MB = 10  # with less, the root counts as full
_PAUSE_S = 0.5


class Unwritable(OSError):
    """The root refused writes for longer than they could wait."""

    def complaint(self, root: Path) -> str:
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
    """Return the error's text. "No space left" misleads where it is inodes that ran out."""
    if error.errno == errno.ENOSPC and is_out_of_inodes(folder):
        return f"{error.strerror}: the file system is out of inodes"
    return str(error.strerror)


def is_out_of_inodes(folder: Path) -> bool:
    with suppress(OSError):
        usage = os.statvfs(folder)
        # A write that failed has given back the few inodes that it got.
        return bool(usage.f_files) and usage.f_favail < 16
    return False
