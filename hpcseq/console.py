"""Notices for the user. They go to standard error, apart from a command's own output."""

import sys


def notice(text: str) -> None:
    """Print one line to standard error, after `hpcseq: `."""
    # With its newline in one write, or the lines of two threads could run together.
    print(f"hpcseq: {escaped(text)}\n", end="", file=sys.stderr, flush=True)


def escaped(text: str, but: str = "") -> str:
    """Spell out the control characters in a text, so that it cannot steer a terminal.

    The characters in `but` are left as they are.
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in but else repr(c)[1:-1] for c in text)


def warn_skipped(name: str, reason: object) -> None:
    """Tell the user that a command leaves out one run or folder, and why."""
    notice(f"skipping {name}: {reason}")
