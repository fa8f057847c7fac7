"""What `top` does to a run. Each returns a line to show, or raises as a command would."""

import os
import subprocess
import sys

from hpcseq.errors import UsageError
from hpcseq.launch import control
from hpcseq.runs.folder import RunFolder


def cancel(run: RunFolder) -> str:
    return f"asked {run.id} to save and stop" if control.cancel([run]) else f"{run.id} has ended"


def resume(run: RunFolder) -> str:
    """By the command itself, since submitting changes the environment and standard error."""
    done = subprocess.run(
        [sys.executable, "-m", "hpcseq", "resume", "--detach", run.id],
        env=os.environ | {"HPCSEQ_ROOT": str(run.dir.parent)},  # a path with = reads as an override
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    notices = [line.removeprefix("hpcseq: ") for line in done.stderr.splitlines()]
    if done.returncode:
        raise UsageError(f"cannot resume {run.id}: {notices[-1] if notices else 'it was killed'}")
    return "; ".join([f"resumed {run.id}", *notices])
