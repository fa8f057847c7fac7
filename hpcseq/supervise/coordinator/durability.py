"""Sees a checkpoint that keepers hold in memory to the disk, or tells that it was lost.

If the ranks restart in place, they load it from memory while one keeper writes it behind them.
Before any other end of an attempt, and once it is overdue, the attempt waits for that write.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

from hpcseq.backends.protocol import Task
from hpcseq.config.schema import Config
from hpcseq.ipc import messages
from hpcseq.ipc.memory_checkpoint import Label
from hpcseq.runs.events import EventLog
from hpcseq.runs.records import Attempt, Decision
from hpcseq.runs.warnings import Kind
from hpcseq.supervise.coordinator.time_limit import TimeLimit
from hpcseq.supervise.coordinator.worker_group import WorkerGroup

_RETRY_AFTER_S = 30
_SHORTEST_WAIT_S = 2  # however near the time limit is
_LOST = "step {} was only in the memory of a keeper that was lost"


def may_stay_in_memory(decision: Decision, hosts: list[str], is_overdue: bool) -> bool:
    """Return whether the next attempt may begin before the step is durable. `hosts` hold it."""
    is_held = any(host not in decision.replaced for host in hosts)
    return decision.action == "restart" and not decision.delay_s and is_held and not is_overdue


class Durability:
    """Call `step_to_resume`, `following` and `before_close` for each attempt, in that order."""

    def __init__(
        self, task: Task, config: Config, group: WorkerGroup, limit: TimeLimit, log: EventLog
    ) -> None:
        self._run, self._policy = task.run, config.checkpoint
        self._group, self._limit, self._log = group, limit, log
        self._attempt = 0
        self._held: dict[int, Label] = {}  # by keeper id
        self._pending: list[Label] = []  # not known to be durable or lost, the oldest first
        self._due_at = 0.0  # for the oldest step since the run was last durable
        self._resumed: Label | None = None  # by this attempt
        self._released_before = 0  # an attempt's number
        self._writer: int | None = None  # a keeper's id
        self._written: messages.Written | None = None  # the answer to the latest order
        self._warned_in: set[int] = set()  # attempts
        self._file_thread = ThreadPoolExecutor(1)  # so that no file is added after its removal
        group.on_memory = self._note

    async def step_to_resume(self) -> int:
        """Return the step that the next attempt gets from memory, or 0 if the disk has the last."""
        self._resumed = await self._take_stock()
        if self._resumed:
            self._release(self._resumed.attempt)
        return self._resumed.step if self._resumed else 0

    @asynccontextmanager
    async def following(self, attempt: int) -> AsyncIterator[None]:
        """Have the step that the attempt resumes from written, while the block runs."""
        self._attempt = attempt
        if not self._resumed:
            self._file_thread.submit(self._review_last_attempt, attempt)
        writing = asyncio.create_task(self._write_behind())
        try:
            yield
        finally:
            writing.cancel()

    async def before_close(self, attempt: Attempt, foresee: Callable[[int], Decision]) -> int:
        """Make the newest step durable, unless the next attempt can take it from memory.

        Return that step in the latter case, or else 0. `foresee` returns the decision that the
        attempt would get with such a step, and is called in a thread.
        """
        if not (label := await self._take_stock()):
            await self._withdraw_warnings()
            return 0
        decision = await asyncio.to_thread(foresee, label.step)
        hosts = list(self._holders(label).values())
        if not may_stay_in_memory(decision, hosts, self._group.clock.now() > self._due_at):
            error = await self._write_now(label)
            if await self._take_stock() != label:  # durable, or lost with an older one left
                return await self.before_close(attempt, foresee)
            if decision.action != "restart":
                detail = f"step {label.step} could not be written from memory: {error}"
                await self._warn("step_lost" if attempt.failure else "cannot_save", detail)
                self._release(label.attempt + 1)
                await self._withdraw_warnings()
                return 0
        self._release(label.attempt)  # which also stops a write that is about to be fenced
        return label.step

    def _note(self, report: messages.MemoryReport) -> None:
        match report:
            case messages.Holding(keeper_id, None):
                self._held.pop(keeper_id, None)
            case messages.Holding(keeper_id, Label() as label):
                self._held[keeper_id] = label
                self._log.add("held_in_memory", step=label.step, keeper_id=keeper_id)
                if label.attempt >= self._released_before and label not in self._pending:
                    if not self._pending:
                        self._due_at = self._group.clock.now() + self._policy.deadline_s
                    self._pending.append(label)
                    self._file_thread.submit(self._run.mark_in_memory, self._attempt, label.step)
            case messages.Writing(step, host):
                self._log.add("write_behind_began", step=step, host=host)
            case messages.Written(attempt, label, host, error):
                self._log.add(
                    "write_behind_ended", attempt, step=label.step, host=host, error=error
                )
                if attempt == self._attempt:
                    self._written = report
        self._group.wake()

    def _holders(self, label: Label) -> dict[int, str]:
        """Return the hosts of the connected keepers that hold it, by their ids."""
        group = self._group
        connected = (each for rank, each in group.keepers.items() if rank not in group.lost)
        return {k.keeper_id: k.host for k in connected if self._held.get(k.keeper_id) == label}

    # Writing

    async def _write_behind(self) -> None:
        """Write the resumed step, and try again for as long as it is pending."""
        if not (label := self._resumed):
            return
        wait_s = max(_SHORTEST_WAIT_S, self._due_at - self._group.clock.now())
        while label in self._pending and self._holders(label):
            error = await self._write(label, wait_s, is_urgent=False)
            await self._settle_durable()  # a loss counts only if the attempt saves no later step
            if label in self._pending and self._holders(label):  # a newer step may have its place
                self._warned_in.add(self._attempt)
                await self._warn("not_durable", f"step {label.step} is not on the disk: {error}")
                await asyncio.sleep(_RETRY_AFTER_S if self._written else 0)
            wait_s = max(_SHORTEST_WAIT_S, self._policy.deadline_s)

    async def _write_now(self, label: Label) -> str:
        if label != self._resumed:
            with suppress(OSError):  # the keeper will say what is wrong
                await asyncio.to_thread(self._run.write_behind_dir(self._attempt, label.step).mkdir)
        left_s = max(_SHORTEST_WAIT_S, self._limit.deadline - self._group.clock.now())
        return await self._write(label, min(self._policy.deadline_s, left_s), is_urgent=True)

    async def _write(self, label: Label, wait_s: float, is_urgent: bool) -> str:
        """Have a holder write it, or another if that fails or is lost. Return the last error.

        A write that is under way goes on, and so does one that outlasts `wait_s`.
        """
        group, self._written = self._group, None
        gives_up_at = group.clock.now() + wait_s

        def answer() -> messages.Written | None:
            return self._written if self._written and self._written.label == label else None

        error, failed = "no keeper holds it any more", set[int]()
        while holders := self._holders(label).keys() - failed:
            self._writer = writer = self._writer if self._writer in holders else min(holders)
            self._written = None
            group.send(messages.WriteBehind(self._attempt, label, writer, is_urgent))
            await group.until(
                lambda: answer() or self._writer not in self._holders(label),
                gives_up_at - group.clock.now(),
            )
            if written := answer():
                if not (error := written.error):
                    break
                failed.add(writer)
            elif group.clock.now() >= gives_up_at:
                return f"its write takes longer than checkpoint.deadline={self._policy.deadline}"
        return error

    # Keeping the books

    async def _take_stock(self) -> Label | None:
        """Settle the steps that are durable or lost, and return the newest of the others."""
        await self._settle_durable()
        lost = []
        while self._pending and not self._holders(self._pending[-1]):
            lost.append(self._pending.pop())
        if lost:
            await self._warn("step_lost", _LOST.format(lost[0].step))
            await self._withdraw_warnings()
        return self._pending[-1] if self._pending else None

    async def _settle_durable(self) -> None:
        if not self._pending:
            return
        resumed, pending = self._resumed, list(self._pending)
        durable_step, is_revoked = await asyncio.to_thread(self._look_at_disk)
        if resumed and is_revoked:  # the ranks have gone back to an older step, and have said so
            await self._settle(resumed)
        for label in pending:
            if label.step <= durable_step and label in self._pending:
                await self._settle(label)

    def _look_at_disk(self) -> tuple[int, bool]:
        """Return the last durable step, and whether the write of the resumed step is fenced."""
        run, resumed = self._run, self._resumed
        with suppress(OSError):  # the file server may be back at the next look
            step = run.checkpoints.last_step()
            if resumed and step < resumed.step:
                return step, not run.may_write_behind(self._attempt, resumed.step)
            return step, False
        return 0, False

    def _review_last_attempt(self, attempt: int) -> None:
        """Have the warnings say what became of a step that was last known to be only in memory.

        Its coordinator may have died with it, or a keeper that counted as lost may have written it.
        Only now that the last attempt is fenced can neither change.
        """
        run, warnings = self._run, self._run.warnings
        if not (step := run.step_in_memory()):
            return
        for each in warnings.read():
            if each.kind == "not_durable":
                warnings.remove(each.attempt, "not_durable")
        if run.attempt(attempt).from_step >= step:
            warnings.remove(attempt - 1, "step_lost")
        elif not warnings.has(attempt - 1, "step_lost"):
            warnings.add(attempt - 1, "step_lost", _LOST.format(step))
        run.unmark_in_memory(attempt)

    async def _settle(self, label: Label) -> None:
        """Free this checkpoint and all older ones."""
        self._release(label.attempt + 1)
        if not self._pending:
            with suppress(OSError):  # the next attempt's review removes it then
                await self._in_order(self._run.unmark_in_memory, self._attempt)
        await self._withdraw_warnings()

    def _release(self, before_attempt: int) -> None:
        self._released_before = max(self._released_before, before_attempt)
        self._pending = [each for each in self._pending if each.attempt >= before_attempt]
        self._group.send(messages.Release(self._released_before))

    async def _warn(self, kind: Kind, detail: str) -> None:
        await self._in_order(self._run.warnings.add, self._attempt, kind, detail)

    async def _withdraw_warnings(self) -> None:
        for attempt in list(self._warned_in):
            await self._in_order(self._run.warnings.remove, attempt, "not_durable")
            self._warned_in.discard(attempt)

    async def _in_order(self, change: Callable[..., object], *arguments: object) -> None:
        await asyncio.get_running_loop().run_in_executor(self._file_thread, change, *arguments)
