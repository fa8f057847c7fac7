"""The coordinator's main loop: gather the keepers, then run attempts until one is the last here.

    begin an attempt -> run it (attempt.py) -> close it (finalize.py), and decide (policy.py):
        restart                  begin the next attempt in this allocation, perhaps on a spare node
        requeue                  ask for the next allocation, and dismiss the keepers
        complete, fail, cancel   dismiss the keepers

Files are touched only from threads: a stalled file server must not silence the coordinator.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from hpcseq import backends
from hpcseq.backends.protocol import Task
from hpcseq.config.schema import Config
from hpcseq.console import notice
from hpcseq.errors import UsageError
from hpcseq.ipc import messages
from hpcseq.runs import files
from hpcseq.runs.events import EventLog
from hpcseq.runs.folder import Superseded
from hpcseq.runs.records import FINAL_STATES
from hpcseq.runs.unwritable import Unwritable
from hpcseq.supervise import network
from hpcseq.supervise.clock import GATHERING_S, patience_s
from hpcseq.supervise.coordinator import finalize, own_checkpoints, resume_flag, sweep_nodes, usage
from hpcseq.supervise.coordinator.attempt_driver import AttemptDriver
from hpcseq.supervise.coordinator.durability import Durability
from hpcseq.supervise.coordinator.replacing import LATE_S, Replacer
from hpcseq.supervise.coordinator.stopping import StopMonitor
from hpcseq.supervise.coordinator.worker_group import WorkerGroup
from hpcseq.supervise.hooks.run_hooks import RunHooks
from hpcseq.trackers import forwarder


async def coordinate(task: Task, config: Config) -> None:
    """Coordinate the keepers of one allocation, from their rendezvous to their dismissal."""
    log = EventLog(task.run)
    group = WorkerGroup(task, patience_s(config.restart), log)
    await group.open()
    stop = StopMonitor(task, config, group, log)
    await _while_claimed(task, _gather(group, stop))  # a deleted run takes the rendezvous along
    group.master_address = await asyncio.to_thread(
        network.master_address, config.cluster, task.nodes, group.reached_at
    )
    hooks = None
    if config.hooks.is_set and not backends.of_config(config).has_queue:
        hooks = RunHooks(task.run, task.submission, config)
        hooks.follow(stop.is_requested)
    try:
        await _while_claimed(task, _restart_loop(task, config, group, stop, log))
    except Superseded as error:
        notice(str(error))
        log.add("gave_up", error=str(error))
        group.send(messages.Kill())  # with no save, which could land in another run's folder
    except Unwritable as error:
        # The job's output is already open, and needs no inode.
        notice(error.complaint(task.run.dir.parent))
        log.add("gave_up", error=str(error))
    stop.close()
    if hooks:  # before the dismissal, soon after which srun would kill this keeper
        await asyncio.to_thread(hooks.end_in_job, stop.limit.left_s, needs_log=True)
    await group.dismiss()
    await asyncio.to_thread(log.flush)


async def _gather(group: WorkerGroup, stop: StopMonitor) -> None:
    """Wait for the keepers of all the ranks, but not for long if spares can stand in for them."""

    def is_over() -> bool:
        return len(group.keepers) == group.size or bool(group.lost) or stop.is_requested()

    await group.until(lambda: is_over() or group.has_enough_with_spares(), GATHERING_S)
    if group.has_enough_with_spares():
        await group.until(is_over, LATE_S)


async def _restart_loop(
    task: Task, config: Config, group: WorkerGroup, stop: StopMonitor, log: EventLog
) -> None:
    run, allocation = task.run, task.allocation
    if not await asyncio.to_thread(_take_over, task, config, log):
        return
    driver = AttemptDriver(task, config, group, stop, log)
    durability = Durability(task, config, group, stop.limit, log)
    sweep = await asyncio.to_thread(sweep_nodes.SweepNodes.of, run, config, allocation, log)
    replacer = Replacer(task, group, stop, log)
    await replacer.bench_suspects()
    number = max(await asyncio.to_thread(run.attempt_numbers), default=0)
    while True:
        number += 1
        in_memory = await durability.step_to_resume()
        attempt = await asyncio.to_thread(
            finalize.begin, run, number, task.submission, allocation, in_memory
        )
        attempt.gpus, attempt.mem_mb = task.gpus * task.nodes, allocation.mem_mb()
        log.begin_attempt(number, allocation.name)
        replacer.begin_attempt(number)
        hosts = {keeper.host for keeper in group.keepers.values()}
        async with (
            sweep_nodes.following(sweep, attempt, hosts, stop.is_requested),
            own_checkpoints.protected(run, number),
            resume_flag.watched(run, config, number),
            forwarder.following(run, config, number),
            durability.following(number),
            usage.recorded(task, config, group, number, log) as tally,
        ):
            attempt = await driver.run(attempt, tally)
        spares = await replacer.offer(attempt)
        foresee = partial(finalize.foresee, run, config, attempt, allocation, spares)
        in_memory = await durability.before_close(attempt, foresee)
        decision = await asyncio.to_thread(
            finalize.close, run, config, attempt, allocation, log, spares, in_memory
        )
        replacer.carry_out(decision)
        if decision.action in FINAL_STATES:
            return
        if decision.action == "restart" or not allocation.delays_next:
            await group.until(stop.is_requested, decision.delay_s)
        if decision.action == "requeue":
            await asyncio.to_thread(finalize.requeue, run, attempt, allocation, log)
            return


def _take_over(task: Task, config: Config, log: EventLog) -> bool:
    """Close what an earlier allocation left open, and return whether the run wants this job."""
    if not finalize.is_wanted(task.run, task.submission):
        return False
    finalize.close_abandoned(task.run, config, task.allocation, log)
    return task.run.final_state(task.submission) is None


async def _while_claimed(task: Task, work: Awaitable[object]) -> None:
    """Await the work, or cancel it and raise Superseded if the run is lost first."""
    futures = [asyncio.ensure_future(future) for future in (work, _watch_claim(task))]
    done, pending = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    for future in pending:
        future.cancel()
    await asyncio.gather(*done)


async def _watch_claim(task: Task) -> None:
    """Raise Superseded once the run's folder is deleted, since no command can cancel it then."""
    run = task.run
    device = await asyncio.to_thread(files.device, run.dir)
    while True:
        await asyncio.sleep(task.allocation.claim_check_s)
        # A file system that is unmounted or in trouble has not lost the run.
        with suppress(OSError, UsageError):
            if await asyncio.to_thread(files.device, run.dir) == device:
                await asyncio.to_thread(run.check_claim)
