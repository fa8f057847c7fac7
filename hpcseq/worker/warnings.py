"""A rank's warnings to the user."""

import os
from contextlib import suppress

from hpcseq.runs.warnings import Kind, RunWarning
from hpcseq.worker import context


def warn(text: str) -> None:
    """Write a warning to the rank's log."""
    with suppress(OSError):  # the log's disk may be full
        os.write(2, f"hpcseq: warning: {text}\n".encode())


def report(kind: Kind, detail: str) -> None:
    """Write a warning to the rank's log, and record it for `status` and `why`."""
    warn(RunWarning(context.attempt(), kind, detail).text)
    if run := context.run():
        run.warnings.add(context.attempt(), kind, detail)
