"""A rank's place in its job, and the signals that its keeper handles."""

import signal
from typing import NamedTuple

from hpcseq.backends.protocol import Allocation, Task
from hpcseq.ipc.messages import Start
from hpcseq.runs.folder import RunFolder

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# `scancel --signal` sends the others to every process of the job, and means them for the program.
KEEPER_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT)


class Placement(NamedTuple):
    """Which rank a keeper runs in one attempt, on which node and with what resources."""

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

    @classmethod
    def of(cls, task: Task, start: Start) -> "Placement":
        """Combine what the keeper has from its job with what the coordinator gave it."""
        return cls(
            run=task.run,
            submission=task.submission,
            allocation=task.allocation,
            gpus=task.gpus,
            cpus=task.cpus,
            rank=start.rank,
            local_rank=start.local_rank,
            node=start.node,
            nodes=start.nodes,
            world_size=start.world_size,
        )
