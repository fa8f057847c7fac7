"""Recognising a file system's error in a failure's text, whichever program printed it."""

import re

from hpcseq.runs.records import FailureCode

# ENOLCK, ENOSYS and Cray's ENOTSUPP, and filelock's words for ENOSYS.
_NO_LOCKS = re.compile(r"(?i)errno\W+(37|38|524)\b|not appear to support flock")


def code_of(message: str, stack: str = "") -> FailureCode | None:
    """Return the code of the storage error that the message names, if it names one."""
    if "quota exceeded" in message.lower():
        return "quota_exceeded"
    if _NO_LOCKS.search(message) and "lock" in (stack + message).lower():
        return "no_locks"
    if "No space left" in message:
        return "disk_full"
    return None
