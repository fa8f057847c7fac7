"""Telling the user something beside a command's output."""

import sys


def notice(text: str) -> None:
    # With its newline in one write, or the lines of two threads could run together.
    print(f"hpcseq: {escaped(text)}\n", end="", file=sys.stderr, flush=True)


def escaped(text: str, but: str = "") -> str:
    """With its control characters spelt out, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in but else repr(c)[1:-1] for c in text)


def warn_skipped(name: str, reason: object) -> None:
    notice(f"skipping {name}: {reason}")
