"""Where one keeper stands."""

import signal
from pathlib import Path
from typing import NamedTuple

from hpcseq.backends.protocol import Allocation
from hpcseq.runs.folder import RunFolder

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# `scancel --signal` sends the others to every process of the job, and means them for the program.
KEEPER_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT)


class Placement(NamedTuple):
    run: RunFolder
    submission: int
    allocation: Allocation
    gpus: int  # on this node
    cpus: int  # for this rank
    rank: int
    local_rank: int
    node: int
    nodes: int
    world_size: int

    @property
    def rendezvous_file(self) -> Path:
        return self.run.rendezvous_file(self.submission, self.allocation.name)
