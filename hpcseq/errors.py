"""`UsageError`, for mistakes that the user can fix, and helpers that word its messages."""

import math
from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """A mistake in a command, a config or the data. The user sees it without a traceback.

    Its message is one line: first the cause, then the fix.
    """


def at_least(key: str, value: float | None, least: int) -> None:
    """Raise UsageError unless a config key's value is None, or finite and at least `least`."""
    if value is not None and not least <= value < math.inf:
        raise UsageError(f"{key}={value} is out of range; set it to {least} or more")


def fraction(key: str, value: float) -> None:
    """Raise UsageError unless a config key's value is at least 0 and below 1."""
    if not 0 <= value < 1:
        raise UsageError(f"{key}={value} is out of range; set it to 0 or more and below 1")


def suggest(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Return the advice for a misspelt word, to end an error message with.

    It names the nearest known word. If none is near, it is `otherwise`, or else lists them all.
    """
    choices = sorted(known)
    if nearest := get_close_matches(word, choices, n=1):
        return f"did you mean {nearest[0]}?"
    return otherwise or f"choose from {', '.join(choices)}"
