"""The FIFO from keeper 0 to the batch script of a job with spare nodes. It does two things.

In other jobs srun's `--wait` keeps a stuck keeper or a dead node from holding the job. But that
counts from the first exit of any task, and so would end a run that has replaced a node. Here the
script counts from keeper 0's exit, which closes the FIFO.

srun also kills its whole step, even under `--no-kill`, if a node reboots before Slurm has set it
down. So at the first sign of a lost node, keeper 0 writes a line, and the script detaches the step
by killing srun. A second line says that keeper 0 is exiting in good order.
"""

import atexit
import os
import shutil
from contextlib import suppress

LIFELINE = "HPCSEQ_LIFELINE"  # the FIFO's path. Queued jobs have this name in their scripts.
# Not in TMPDIR, which may be missing, relative, or on a file system that has no FIFOs.
BEFORE_SRUN = [
    "for _dir in /tmp /dev/shm; do",
    f'  export {LIFELINE}="$(mktemp -u -p $_dir)"; mkfifo -m 600 "${LIFELINE}" && break',
    "done",
]
_FOR_EVER_S = 999_999_999  # without `-t`, `read` gives up after TMOUT, which many sites export

_held: list[int] = []  # keeper 0's end, until it has detached the step


def after_srun(stragglers_s: int) -> list[str]:
    """Return the shell lines that wait for the keepers, whose srun runs in the background.

    They share their shell with `cluster.setup`, and so with its options and traps.
    """
    next_line = f"read -t {_FOR_EVER_S} -u 3"
    pause = f"read -t {stragglers_s} <>/proc/self/fd/3"  # `sleep` would outlive its shell
    return [
        "_srun=$!",
        # Children first: srun has one that cancels the step as soon as srun dies.
        "_detach() { for _child in $(pgrep -P $1); do _detach $_child; done; kill -KILL $1; }",
        "_follow_keeper_0() {",
        f'  trap - USR2; exec 3<"${LIFELINE}" && rm "${LIFELINE}" || return',
        f"  if {next_line}; then",
        "    trap '' HUP TERM USR1 USR2",  # the script now lasts only as long as this does
        f"    _detach $_srun; {next_line} || {pause}",
        f"  else {pause}; kill -KILL $_srun; fi",
        "}",
        "_await() { while kill -0 $1; do wait $1; done; }",  # a trapped signal ends a `wait`
        "_await_keepers() {",
        "  _follow_keeper_0 & _follower=$!",
        "  _await $_srun; kill -USR2 $_follower; _await $_follower",
        "}",
        "_await_keepers 2>/dev/null || :",  # `||` turns `set -e` and an ERR trap off within
        f'rm -f "${LIFELINE}"; unset {LIFELINE}',
    ]


def hold(is_keeper_0: bool) -> None:
    """Have keeper 0 keep the FIFO open until it exits. No keeper passes the variable on."""
    if (path := os.environ.pop(LIFELINE, None)) and is_keeper_0:
        with suppress(OSError):  # the script has said why it could not make the FIFO
            descriptor = os.open(path, os.O_RDWR)
            if shutil.which("pgrep"):
                _held.append(descriptor)


def detach_step() -> None:
    """Have the script kill srun and spare its step. Does nothing the second time, or elsewhere."""
    if _held:
        descriptor = _held.pop()
        os.write(descriptor, b"\n")
        atexit.register(os.write, descriptor, b"\n")
