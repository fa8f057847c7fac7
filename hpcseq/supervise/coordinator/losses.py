"""Which host is to blame when keeper 0 has lost another keeper, or never heard from it."""

import asyncio
from contextlib import suppress

from hpcseq.backends.protocol import BackendError, Task
from hpcseq.runs.records import Failure
from hpcseq.supervise.coordinator.worker_group import WorkerGroup


async def explain(task: Task, group: WorkerGroup) -> Failure:
    here = task.allocation.host()
    host: str | None = None
    if group.lost:
        rank = group.lost[0]
        host = group.keepers[rank].host
        if rank not in group.silent:
            return Failure("node_lost", f"the keeper of rank {rank} died", rank, host)
        message = f"the keeper of rank {rank} fell silent: its node or the network to it is down"
    else:
        rank = min(set(range(group.size)) - group.keepers.keys())
        message = f"the keeper of rank {rank} never reached keeper 0"
        with suppress(BackendError):
            host = (await asyncio.to_thread(task.allocation.hosts))[rank * task.nodes // group.size]
    if host in (here, None):
        return Failure("node_lost", message, rank, host)
    others = {rank for rank, keeper in group.keepers.items() if keeper.host != here}
    if others <= group.silent and not await asyncio.to_thread(task.allocation.is_in_reach):
        return Failure("node_lost", f"{here} lost touch with the other nodes and Slurm", 0, here)
    return Failure("node_lost", message, rank, host, peer=here)
