"""The restart loop, which keeper 0 runs for the whole gang."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from hpcseq.config.schema import Config
from hpcseq.console import notice
from hpcseq.errors import UsageError
from hpcseq.ipc import messages
from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder, Superseded
from hpcseq.runs.records import FINAL_STATES
from hpcseq.runs.unwritable import Unwritable
from hpcseq.supervise import network
from hpcseq.supervise.clock import GATHERING_S, patience_s
from hpcseq.supervise.coordinator import finalize, own_checkpoints
from hpcseq.supervise.coordinator.attempt import Watch
from hpcseq.supervise.coordinator.stopping import Stopping
from hpcseq.supervise.coordinator.worker_group import WorkerGroup
from hpcseq.supervise.placement import Placement

# Between looks at whether the run's folder is still there. A cluster runs thousands of jobs.
_LOCAL_LOOK_S, _SLURM_LOOK_S = 2, 30


async def coordinate(placement: Placement, config: Config) -> None:
    group = WorkerGroup(placement, patience_s(config.restart))
    await group.open()
    stopping = Stopping(placement, config, group)
    gathering = group.until(
        lambda: len(group.keepers) == group.size or group.lost or stopping.is_requested(),
        GATHERING_S,
    )
    await _while_claimed(
        placement.run, config, gathering
    )  # the rendezvous file goes with the folder
    group.master_address = await asyncio.to_thread(
        network.master_address, config.cluster, placement.nodes, group.reached_at
    )
    try:
        await _while_claimed(
            placement.run, config, _restart_loop(placement, config, group, stopping)
        )
    except Superseded as error:
        notice(str(error))
        group.send(messages.Kill())  # with no save, which could land in another run's folder
    except Unwritable as error:
        notice(
            error.complaint(placement.run.dir.parent)
        )  # the job's output is open, and needs no inode
    stopping.close()
    await group.dismiss()


async def _while_claimed(run: RunFolder, config: Config, work: Awaitable[object]) -> None:
    """Await the work, or cancel it and raise Superseded if the run is lost first."""
    look_s = _LOCAL_LOOK_S if config.cluster.is_local else _SLURM_LOOK_S
    tasks = [asyncio.ensure_future(duty) for duty in (work, _watch_claim(run, look_s))]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.gather(*done)


async def _watch_claim(run: RunFolder, look_s: float) -> None:
    """Raise Superseded once the run's folder is deleted, since no command can cancel it then."""
    device = await asyncio.to_thread(files.device, run.dir)
    while True:
        await asyncio.sleep(look_s)
        # A file system that is unmounted or in trouble has not lost the run.
        with suppress(OSError, UsageError):
            if await asyncio.to_thread(files.device, run.dir) == device:
                await asyncio.to_thread(run.check_claim)


async def _restart_loop(
    placement: Placement, config: Config, group: WorkerGroup, stopping: Stopping
) -> None:
    # Files are touched from threads: a stalled file server must not silence the coordinator.
    if not await asyncio.to_thread(_take_over, placement, config):
        return
    run = placement.run
    number = max(await asyncio.to_thread(run.attempt_numbers), default=0)
    while True:
        number += 1
        attempt = await asyncio.to_thread(
            finalize.begin, run, number, placement.submission, placement.allocation
        )
        attempt.gpus = placement.gpus * placement.nodes
        async with own_checkpoints.protected(run, number):
            attempt.failure = await Watch(placement, config, group, stopping, attempt).to_the_end()
        decision = await asyncio.to_thread(finalize.close, run, config, attempt)
        if decision.action in FINAL_STATES:
            return
        if decision.action == "restart" or config.cluster.is_local:  # Slurm has a wait of its own
            await group.until(stopping.is_requested, decision.delay_s)
        if decision.action == "requeue":
            await asyncio.to_thread(finalize.requeue, run, attempt, placement.allocation)
            return


def _take_over(placement: Placement, config: Config) -> bool:
    """Whether the run still wants this job."""
    run = placement.run
    if not finalize.is_wanted(run, placement.submission):
        return False
    finalize.close_abandoned(run, config)
    return run.final_state(placement.submission) is None
