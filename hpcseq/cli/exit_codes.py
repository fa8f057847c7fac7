"""Turning each way in which a command can end into an exit code, and at most one line."""

import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from hpcseq.console import notice
from hpcseq.errors import UsageError


def exit_code_of(command: Callable[[], int]) -> int:
    """Run a command, and return its exit code. Only a bug of hpcseq's gets a traceback."""
    try:
        _prepare_streams()
        try:
            return command()
        finally:  # also after `--help`, which exits
            sys.stdout.flush()
    except UsageError as error:
        return _refuse(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`
        _discard(sys.stdout)
        return 128 + signal.SIGPIPE
    except OSError as error:
        _discard(sys.stdout)  # or Python would try to flush it again, and complain
        return _refuse(_explain(error))


def _prepare_streams() -> None:
    """Make the standard streams safe to use, even if they are closed or take only ASCII."""
    is_output_closed = sys.stdout is None
    # Otherwise the next file that is opened would take a closed stream's descriptor.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    if is_output_closed:
        raise UsageError("standard output is closed; send it to /dev/null instead")
    for stream in (sys.stdin, sys.stdout):  # a login node may have an ASCII locale
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _explain(error: OSError) -> str:
    try:
        Path.cwd()
    except FileNotFoundError:
        return "the current folder has been deleted; change to another"
    if error.filename:
        return f"cannot use {error.filename} ({error.strerror}); check that path and its disk"
    return f"cannot read or write ({error.strerror or error}); check the root and the output"


def _refuse(message: str) -> int:
    try:
        notice(" ".join(message.splitlines()))
    except OSError:
        _discard(sys.stderr)
    return 2


def _discard(stream: TextIO) -> None:
    """Send whatever is still to be written to the stream to /dev/null."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
