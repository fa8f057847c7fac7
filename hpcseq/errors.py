"""The one error that is the user's to fix, and the makings of its messages."""

import math
from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Bad usage, config or data. Its message is one line: the cause, then the fix."""


def at_least(key: str, value: float | None, least: int) -> None:
    if value is not None and not least <= value < math.inf:
        raise UsageError(f"{key}={value} is out of range; set it to {least} or more")


def fraction(key: str, value: float) -> None:
    if not 0 <= value < 1:
        raise UsageError(f"{key}={value} is out of range; set it to 0 or more and below 1")


def suggest(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """The fix for a misspelt word: the nearest known one, else `otherwise`, else all of them."""
    choices = sorted(known)
    if nearest := get_close_matches(word, choices, n=1):
        return f"did you mean {nearest[0]}?"
    return otherwise or f"choose from {', '.join(choices)}"
