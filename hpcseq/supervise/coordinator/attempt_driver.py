"""Runs one attempt: feeds its state machine with events, and carries out the orders.

No decision is made here. Files and the scheduler are reached from threads, so that the event loop
keeps hearing the keepers while either of them stalls.
"""

import asyncio
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from hpcseq.backends.protocol import Task
from hpcseq.config.schema import Config
from hpcseq.ipc import messages
from hpcseq.runs import files
from hpcseq.runs.events import EventLog
from hpcseq.runs.records import Attempt
from hpcseq.runs.warnings import Kind
from hpcseq.supervise.coordinator import attempt, finalize
from hpcseq.supervise.coordinator import attempt_protocol as protocol
from hpcseq.supervise.coordinator.stopping import StopMonitor
from hpcseq.supervise.coordinator.usage import Tally
from hpcseq.supervise.coordinator.worker_group import WorkerGroup


class AttemptDriver:
    """Runs the attempts of one allocation, one at a time."""

    def __init__(
        self, task: Task, config: Config, group: WorkerGroup, stop: StopMonitor, log: EventLog
    ) -> None:
        self._run, self._allocation = task.run, task.allocation
        self._config = config
        self._group = group
        self._stop = stop
        self._log = log

    async def run(self, record: Attempt, usage: Tally) -> Attempt:
        """Run an attempt to its end. Return its record, with no failure if the run is complete."""
        group = self._group
        earlier = await asyncio.to_thread(self._run.attempts)
        self._stop.earlier_save_s = next((a.save_s for a in reversed(earlier) if a.save_s), 0)
        state, orders = attempt.begin(self._setup(earlier), record, group.clock.now())
        group.take_reports()  # those of the attempt before
        self._log.add("stage", stage=state.stage.name.lower())

        events: deque[protocol.Event] = deque()
        has_moved = False
        while True:
            for order in orders:
                if answer := await self._carry_out(order, record.number):
                    events += [self._news(usage), answer]  # the news came while it was awaited
            if state.stage is attempt.Stage.ENDED:
                return state.record
            if not events:
                if not has_moved:
                    await group.next_news()
                events.append(self._news(usage))
            before = state.stage
            state, orders = attempt.step(state, events.popleft(), group.clock.now())
            has_moved = state.stage is not before
            if has_moved:
                self._log.add("stage", stage=state.stage.name.lower(), hang=state.hang)

    def _setup(self, earlier: list[Attempt]) -> attempt.Setup:
        return attempt.Setup(
            world_size=self._group.size,
            keepers=dict(self._group.keepers),
            hang_after_s=self._config.restart.hang_after_s,
            earlier_hangs=sum(a.failure.cause == "hang" for a in earlier if a.failure),
            save_deadline_s=self._config.checkpoint.deadline_s,
        )

    def _news(self, usage: Tally) -> protocol.News:
        group, limit = self._group, self._stop.limit
        reports, beats = group.take_reports()
        return protocol.News(
            reports=reports,
            beats=beats,
            lost=tuple(group.lost),
            save_s=group.save_s,
            is_signalled=bool(group.signals),
            stop_cause=self._stop.cause,
            limit=protocol.Limit(limit.deadline, limit.grace_s),
            over_mem_limit=usage.over_mem_limit,
        )

    async def _carry_out(self, order: protocol.Order, number: int) -> protocol.Answer | None:
        self._log.add_message("order", order)
        answer = await self._obey(order, number)
        if answer:
            self._log.add_message("answer", answer)
        return answer

    async def _obey(self, order: protocol.Order, number: int) -> protocol.Answer | None:
        group, stop = self._group, self._stop
        match order:
            case protocol.CheckCancel():
                await stop.check_cancel_mark()
                return protocol.CancelChecked(stop.cause == "cancelled")
            case protocol.CheckStop():
                await stop.check_all_sources()
                return protocol.StopChecked(stop.cause, stop.needs_requeue)
            case protocol.ProbeFileServer():
                await asyncio.to_thread(files.refresh, self._run.config_file)
                return protocol.FileServerAnswered()
            case protocol.ExplainStop(cause):
                failure = await asyncio.to_thread(
                    finalize.stop_failure, cause, self._config, self._allocation
                )
                return protocol.Explained(failure)
            case protocol.ExplainLoss(rank):
                return protocol.Explained(await group.explain_loss(rank))
            case protocol.SaveRecord(record):
                with suppress(OSError):  # a full disk is no reason to abandon running ranks
                    await asyncio.to_thread(self._run.save_attempt, record)
                return protocol.Recorded()
            case protocol.SaveWarnings(details):
                await asyncio.to_thread(self._save_warnings, number, details)
            case protocol.StartRanks():
                group.start(number)
            case messages.Stop() | messages.Save() | messages.Kill():
                group.send(order)
            case protocol.RequeueEarly():
                await stop.requeue_early()
            case protocol.SetPatience(seconds):
                group.patience_s = seconds
            case protocol.DropKeepers(ranks):
                for rank in ranks:
                    group.drop(rank)
        return None

    def _save_warnings(self, number: int, details: Mapping[Kind, str]) -> None:
        for kind, detail in details.items():
            self._run.warnings.add(number, kind, detail)
