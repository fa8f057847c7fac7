"""The restart loop, which keeper 0 runs for the whole gang."""

import asyncio
import sys

from hpcseq.config.schema import Config
from hpcseq.runs.records import FINAL_STATES, Attempt
from hpcseq.runs.run import Superseded
from hpcseq.supervise import network, own_checkpoints, settle
from hpcseq.supervise.clock import patience_s
from hpcseq.supervise.gang import GATHERING_S, Gang
from hpcseq.supervise.post import Post
from hpcseq.supervise.stopping import Stopping
from hpcseq.supervise.watch import Watch


async def coordinate(post: Post, config: Config) -> None:
    gang = Gang(post, patience_s(config.restart))
    await gang.open()
    stopping = Stopping(post, config, gang)
    await gang.until(
        lambda: len(gang.keepers) == gang.size or gang.lost or stopping.is_requested(), GATHERING_S
    )
    gang.master_address = await asyncio.to_thread(
        network.master_address, config.cluster, post.nodes, gang.reached_at
    )
    try:
        if await asyncio.to_thread(_take_over, post, config):
            await _restart_loop(post, config, gang, stopping)
    except Superseded as error:
        print(f"hpcseq: {error}", file=sys.stderr)
    stopping.close()
    await gang.dismiss()


async def _restart_loop(post: Post, config: Config, gang: Gang, stopping: Stopping) -> None:
    # Files are touched from threads: a stalled file server must not silence the coordinator.
    run = post.run
    number = max(await asyncio.to_thread(run.attempt_numbers), default=0)
    while True:
        number += 1
        attempt: Attempt = await asyncio.to_thread(
            run.begin_attempt, number, post.submission, post.allocation.name
        )
        attempt.gpus = post.gpus * post.nodes
        async with own_checkpoints.protected(run, number):
            attempt.failure = await Watch(post, config, gang, stopping, attempt).to_the_end()
        decision = await asyncio.to_thread(settle.close, run, config, attempt)
        if decision.action in FINAL_STATES:
            return
        if decision.action == "restart" or config.cluster.is_local:  # Slurm has a wait of its own
            await gang.until(stopping.is_requested, decision.delay_s)
        if decision.action == "requeue":
            await asyncio.to_thread(settle.requeue, run, attempt, post.allocation)
            return


def _take_over(post: Post, config: Config) -> bool:
    """Whether the run still wants this job."""
    run = post.run
    if not settle.is_wanted(run, post.submission):
        return False
    settle.close_abandoned(run, config)
    return run.final_state(post.submission) is None
