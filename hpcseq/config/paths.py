"""Reads paths as users type them, and raises UsageError for those that cannot be used."""

import os
from pathlib import Path

from hpcseq.errors import UsageError


def expanded(path: str) -> Path:
    """Expand a leading `~`."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UsageError(f"{path} names no user's home folder; write the path out") from None


def resolved(path: str) -> Path:
    """Return the absolute path, with `~` expanded and links followed.

    A loop of links raises nothing here, but only when the path is used.
    """
    if "\0" in path:
        raise UsageError(f"the path {path!r} holds a null character; remove it")
    return Path(os.path.realpath(expanded(path)))
