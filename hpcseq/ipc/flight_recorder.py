"""Where a rank's flight recorder is dumped, and how its keeper asks for that.

torch records each rank's latest collectives, in one recorder for NCCL and one for gloo.
"""

from pathlib import Path

from hpcseq.ipc.heartbeat import SharedMemoryFolder
from hpcseq.runs.folder import RunFolder

BACKENDS = ("nccl", "gloo")


def dump_prefix(run: RunFolder, attempt: int, backend: str) -> Path:
    """Return the start of a dump's path, to which torch appends the rank."""
    return run.log_file(attempt, 0).with_name(f"{backend}-trace-")


def dump_file(run: RunFolder, attempt: int, backend: str, rank: int) -> Path:
    return Path(f"{dump_prefix(run, attempt, backend)}{rank}")


def request_fifo(shared: SharedMemoryFolder) -> Path:
    """Return the FIFO on which a byte asks for a dump. The rank removes it when that is done."""
    return shared.dir / "dump-collectives"
