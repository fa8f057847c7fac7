"""Putting spare nodes in the place of others, within one allocation. `policy.py` decides when."""

import asyncio
import threading

from hpcseq.backends.protocol import BackendError, Task
from hpcseq.ipc import rank_state
from hpcseq.runs.events import EventLog
from hpcseq.runs.records import Attempt, Decision
from hpcseq.runs.root import Root
from hpcseq.supervise.coordinator import policy
from hpcseq.supervise.coordinator.stopping import StopMonitor
from hpcseq.supervise.coordinator.worker_group import WorkerGroup

LATE_S = 30  # how much later than the others a node's keepers may connect
_BROKEN_S = 0.25  # for a keeper to publish its rank's records, should only its connection be lost


class Replacer:
    """Tells the policy which spares there are, carries its decision out, and tells the user.

    In a job without spare nodes it does nothing.
    """

    def __init__(self, task: Task, group: WorkerGroup, stop: StopMonitor, log: EventLog) -> None:
        self._task, self._group, self._stop, self._log = task, group, stop, log
        self._late_at = group.clock.now() + LATE_S
        self._attempt = 0
        self._hosts: list[str] = []  # at the last offer
        self._news: list[str] = []
        self._writing: asyncio.Task[None] | None = None
        if task.spare_nodes:
            group.on_died = self._give_up_records

    async def bench_suspects(self) -> None:
        """Make spares of the nodes that the job wanted to exclude, but could not do without."""
        group = self._group
        if not group.spares.count():
            return
        suspects = await asyncio.to_thread(self._suspects)
        for position, host in group.whole_nodes().items():
            if position and host in suspects:
                await self._await_late_spares()
                ready = (spare for spare in group.spares.ready_hosts() if spare not in suspects)
                if position in group.whole_nodes() and (spare := next(ready, None)):
                    group.replace(position, spare, stays_as_spare=True)
                    self._log.add("replaced", host=host, spare=spare, is_suspect=True)

    def begin_attempt(self, number: int) -> None:
        """Note which attempt gets the warnings from now on."""
        self._attempt = number
        self._group.spares.on_lost = self._tell
        for text in self._group.spares.take_early_losses():
            self._tell(text)

    async def offer(self, attempt: Attempt) -> policy.Spares | None:
        """Return what the policy needs in order to replace nodes, or None if it cannot."""
        group = self._group
        if not attempt.failure or not group.spares.count() or self._stop.is_requested():
            return None
        if not group.spares.ready_hosts():
            await self._await_late_spares()
        try:
            self._hosts = await group.hosts()
        except BackendError:
            return None
        whole = group.whole_nodes()
        lost = [host for position, host in enumerate(self._hosts) if position not in whole]
        return policy.Spares(group.spares.ready_hosts(), self._hosts, lost)

    def carry_out(self, decision: Decision) -> None:
        for host, spare in decision.replaced.items():
            self._group.replace(self._hosts.index(host), spare)
            self._log.add("replaced", host=host, spare=spare)
            self._tell(f"{spare} took the place of {host}")

    def _give_up_records(self, rank: int) -> None:
        """Keep the just-in-time checkpoint from waiting for a rank whose keeper has died.

        A silent keeper gets the whole wait: it may only be cut off, and takes seconds to publish.
        """
        staging = self._task.run.staging_dir(self._attempt)
        timer = threading.Timer(_BROKEN_S, rank_state.publish_none, (staging, rank))
        timer.daemon = True  # the file server may have stalled
        timer.start()

    async def _await_late_spares(self) -> None:
        group = self._group
        await group.until(
            lambda: group.spares.are_all_here or self._stop.is_requested(),
            self._late_at - group.clock.now(),
        )

    def _suspects(self) -> list[str]:
        run, submission = self._task.run, self._task.submission
        history = [attempt for attempt in run.attempts() if attempt.submission == submission]
        return [*policy.suspects(history), *Root.holding(run).bad_nodes.hosts()]

    def _tell(self, text: str) -> None:
        """Rewrite the warning that sums up what has become of this allocation's spares."""
        self._news.append(text)
        left = f"{self._group.spares.count()} of {self._task.spare_nodes} left"
        detail = "; ".join([*self._news[-3:], left])
        self._writing = asyncio.create_task(self._write(self._attempt, detail, self._writing))

    async def _write(self, attempt: int, detail: str, earlier: "asyncio.Task[None] | None") -> None:
        if earlier:
            await earlier
        await asyncio.to_thread(self._task.run.warnings.add, attempt, "spare_nodes", detail)
