"""Whether the gang should stop, and why."""

import asyncio
from contextlib import suppress

from hpcseq.backends.protocol import BackendError, Interruption, Task
from hpcseq.config.schema import Config
from hpcseq.supervise.coordinator.time_limit import TimeLimit
from hpcseq.supervise.coordinator.worker_group import WorkerGroup

_SIGNAL_S = 2  # for a signal that has reached a rank to reach a keeper too
_MIN_GRACE_S, _CANCEL_GRACE_S = 5, 30
_LAST_MOMENT_S = 1


class Stopping:
    """Also sees to it that the job is requeued before its end, whatever else is waited for."""

    def __init__(self, task: Task, config: Config, group: WorkerGroup) -> None:
        self._task, self._group, self._may_requeue = task, group, config.restart.enabled
        self._cause: Interruption | None = None
        self.limit = TimeLimit(task.allocation, config, group.clock)
        self.earlier_save_s = 0.0
        duties = (self.limit.follow(), self._heed_time_limit(), self._heed_signals())
        self._tasks = list(map(asyncio.create_task, duties))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def is_requested(self) -> bool:
        return bool(self._cause or self._group.signals)

    async def check_for_cancel(self) -> None:
        if await asyncio.to_thread(self._task.run.cancel_requested, self._task.submission):
            self._cause = "cancelled"

    async def cause(self) -> Interruption | None:
        """Asks the scheduler even unprompted: its signal may reach a rank before any keeper."""
        run, allocation = self._task.run, self._task.allocation
        await self.check_for_cancel()
        if not self.is_requested() and await asyncio.to_thread(allocation.may_be_in_grace):
            await self._group.until(self.is_requested, _SIGNAL_S)
        told = await asyncio.to_thread(allocation.interruption)
        if told == "cancelled" or "SIGINT" in self._group.signals:
            self._cause = "cancelled"
        self._cause = self._cause or told or ("preempted" if self._group.signals else None)
        if told and self._wants_requeue():
            # Slurm is ending the job, and SIGKILL may come before the ranks are done.
            with suppress(BackendError):
                await asyncio.to_thread(allocation.request_next, run, self._task.submission)
        return self._cause

    @property
    def grace_s(self) -> float:
        """How long ranks get to save and exit."""
        wanted_s = _CANCEL_GRACE_S if self._cause == "cancelled" else self.limit.saving_s
        return max(_MIN_GRACE_S, self.limit.shortened(wanted_s))

    def _wants_requeue(self) -> bool:
        return self._may_requeue and self._cause != "cancelled"

    def _is_time_to_stop(self) -> bool:
        self.limit.allow_for(max(self.earlier_save_s, self._group.save_s))
        return self.limit.left_s <= self.limit.lead_s

    async def _heed_time_limit(self) -> None:
        await self._group.until(self._is_time_to_stop)
        self._cause = self._cause or "time_limit"
        self._group.wake()
        await self._group.until(lambda: self.limit.left_s <= _LAST_MOMENT_S)
        # This touches no file, since a stalled file server may be what has held the attempt up.
        if self._wants_requeue():
            with suppress(BackendError):
                await asyncio.to_thread(self._task.allocation.requeue)

    async def _heed_signals(self) -> None:
        """Ask again at each new signal: a preemption's grace time may be over."""
        signals, heard = self._group.signals, 0

        def has_news() -> bool:
            return len(signals) > heard

        while await self._group.until(has_news):
            heard = len(signals)
            await self.cause()
