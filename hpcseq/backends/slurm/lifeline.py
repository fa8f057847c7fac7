"""Ending the step of a job with spare nodes once keeper 0 has exited.

In other jobs srun's `--wait` keeps a stuck keeper or a dead node from holding the job. But that
counts from the first exit of any task, and so would end a run that has replaced a node. Here keeper
0 holds a FIFO open in its place, and the batch script counts from the moment that closes.
"""

import os
from contextlib import suppress

LIFELINE = "HPCSEQ_LIFELINE"  # the FIFO's path. Queued jobs have this name in their scripts.
BEFORE_SRUN = [f'export {LIFELINE}="$(mktemp -u)"; mkfifo -m 600 "${LIFELINE}"']


def after_srun(stragglers_s: int) -> list[str]:
    """Return the shell lines that wait for an srun which was started in the background."""
    # `read -t` and not `sleep`, which would outlive its shell. If srun is killed, its step is too.
    watch = (
        f'exec 3<"${LIFELINE}" && rm "${LIFELINE}" && ! read -u 3 && '
        f"! read -t {stragglers_s} <>/proc/self/fd/3 && kill -KILL $_srun"
    )
    return [
        "_srun=$!",
        f"({watch}) &",
        "_watch=$!",
        "wait $_srun",
        f'kill $_watch 2>/dev/null; rm -f "${LIFELINE}"; unset {LIFELINE}',
    ]


def hold(is_keeper_0: bool) -> None:
    """Have keeper 0 keep the FIFO open until it exits. No keeper passes the variable on."""
    if (path := os.environ.pop(LIFELINE, None)) and is_keeper_0:
        with suppress(OSError):  # sbatch's `--batch` may have put the script on another node
            os.open(path, os.O_RDWR)
