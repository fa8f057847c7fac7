"""The restart loop, which keeper 0 runs for the whole gang."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from hpcseq.backends.protocol import Task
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


async def coordinate(task: Task, config: Config) -> None:
    group = WorkerGroup(task, patience_s(config.restart))
    await group.open()
    stopping = Stopping(task, config, group)
    gathering = group.until(
        lambda: len(group.keepers) == group.size or group.lost or stopping.is_requested(),
        GATHERING_S,
    )
    await _while_claimed(task, gathering)  # the rendezvous file goes with the folder
    group.master_address = await asyncio.to_thread(
        network.master_address, config.cluster, task.nodes, group.reached_at
    )
    try:
        await _while_claimed(task, _restart_loop(task, config, group, stopping))
    except Superseded as error:
        notice(str(error))
        group.send(messages.Kill())  # with no save, which could land in another run's folder
    except Unwritable as error:
        notice(error.complaint(task.run.dir.parent))  # the job's output is open, and needs no inode
    stopping.close()
    await group.dismiss()


async def _while_claimed(task: Task, work: Awaitable[object]) -> None:
    """Await the work, or cancel it and raise Superseded if the run is lost first."""
    run, look_s = task.run, task.allocation.claim_check_s
    tasks = [asyncio.ensure_future(duty) for duty in (work, _watch_claim(run, look_s))]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for duty in pending:
        duty.cancel()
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


async def _restart_loop(task: Task, config: Config, group: WorkerGroup, stopping: Stopping) -> None:
    # Files are touched from threads: a stalled file server must not silence the coordinator.
    if not await asyncio.to_thread(_take_over, task, config):
        return
    run = task.run
    number = max(await asyncio.to_thread(run.attempt_numbers), default=0)
    while True:
        number += 1
        attempt = await asyncio.to_thread(
            finalize.begin, run, number, task.submission, task.allocation
        )
        attempt.gpus = task.gpus * task.nodes
        async with own_checkpoints.protected(run, number):
            attempt.failure = await Watch(task, config, group, stopping, attempt).to_the_end()
        decision = await asyncio.to_thread(finalize.close, run, config, attempt)
        if decision.action in FINAL_STATES:
            return
        if decision.action == "restart" or not task.allocation.delays_next:
            await group.until(stopping.is_requested, decision.delay_s)
        if decision.action == "requeue":
            await asyncio.to_thread(finalize.requeue, run, attempt, task.allocation)
            return


def _take_over(task: Task, config: Config) -> bool:
    """Whether the run still wants this job."""
    run = task.run
    if not finalize.is_wanted(run, task.submission):
        return False
    finalize.close_abandoned(run, config)
    return run.final_state(task.submission) is None
