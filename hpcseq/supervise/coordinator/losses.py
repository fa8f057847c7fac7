"""Which host is to blame when keeper 0 has lost another keeper, or never heard from it."""

import asyncio
from contextlib import suppress

from hpcseq.backends.slurm.commands import SlurmError
from hpcseq.runs.records import Failure
from hpcseq.supervise.coordinator.worker_group import Gang
from hpcseq.supervise.placement import Post


async def explain(post: Post, gang: Gang) -> Failure:
    here = post.allocation.host()
    host: str | None = None
    if gang.lost:
        rank = gang.lost[0]
        host = gang.keepers[rank].host
        if rank not in gang.silent:
            return Failure("node_lost", f"the keeper of rank {rank} died", rank, host)
        message = f"the keeper of rank {rank} fell silent: its node or the network to it is down"
    else:
        rank = min(set(range(gang.size)) - gang.keepers.keys())
        message = f"the keeper of rank {rank} never reached keeper 0"
        with suppress(SlurmError):
            host = (await asyncio.to_thread(post.allocation.hosts))[rank * post.nodes // gang.size]
    if host in (here, None):
        return Failure("node_lost", message, rank, host)
    others = {rank for rank, keeper in gang.keepers.items() if keeper.host != here}
    if others <= gang.silent and not await asyncio.to_thread(post.allocation.is_in_reach):
        return Failure("node_lost", f"{here} lost touch with the other nodes and Slurm", 0, here)
    return Failure("node_lost", message, rank, host, peer=here)
