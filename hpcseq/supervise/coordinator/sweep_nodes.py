"""A job's part in finding its sweep's bad nodes. There is no daemon, so every job does all of it.

It logs its own attempts, and reviews the sweep's log at the end of each and now and then while one
runs. A review lists or clears nodes, keeps the queued runs off them, and runs failed ones again.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from msgspec.structs import replace

from hpcseq.backends.protocol import Allocation, BackendError
from hpcseq.config.schema import Config
from hpcseq.diagnosis import nodes
from hpcseq.errors import UsageError
from hpcseq.runs.bad_nodes import EXPIRY_S
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.events import EventLog
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.node_log import Entry, Outcome
from hpcseq.runs.records import INTERRUPTIONS, Action, Attempt, BadNode, Decision
from hpcseq.runs.root import Root
from hpcseq.supervise.coordinator import policy

_FIRST_REVIEW_S, _LONGEST_PAUSE_S = 40, 1800  # the pause doubles
_NOT_THE_NODES = (*INTERRUPTIONS, "cancelled", "node_lost", "diverged")
_OUTCOMES: dict[Action, Outcome] = {"fail": "failed", "requeue": "left"}
_MAX_ERROR = 200
_MAX_FAILURES = 500  # in the log, which every run reads


class SweepNodes:
    """One run's view of its sweep's log. No method raises: the run itself matters more."""

    def __init__(
        self, run: RunFolder, batch: JobBatch, allocation: Allocation, log: EventLog
    ) -> None:
        self._run, self._allocation, self._events = run, allocation, log
        self._bad_nodes = Root.holding(run).bad_nodes
        self._batch, self._log = batch, batch.node_log

    @classmethod
    def of(
        cls, run: RunFolder, config: Config, allocation: Allocation, log: EventLog
    ) -> "SweepNodes | None":
        """Return None for a run that has no siblings, no other nodes, or no second attempt."""
        if config.cluster.kind == "local" or not config.restart.enabled:
            return None
        sweep = Root.holding(run).sweep_of(run)
        return cls(run, sweep, allocation, log) if sweep else None

    def note_start(self, attempt: Attempt, hosts: Collection[str]) -> None:
        with self._sparing_the_run():
            for host in hosts:
                self._log.add(Entry(host, self._run.id, "running", int(attempt.started)))

    def note_end(self, attempt: Attempt, decision: Decision) -> None:
        """Log how an attempt has ended. A failure counts only once the run gives the node up."""
        failure, times = attempt.failure, (int(attempt.started), int(attempt.ended or 0))
        wants_room = decision.code in ("more_memory", "alone")
        outcome = None if wants_room else _OUTCOMES.get(decision.action)
        if failure and failure.host in decision.replaced:
            outcome = "left"
        with self._sparing_the_run():
            entries = self._log.read()
            outdated = [e for e in entries if e.run_id == self._run.id and e.outcome == "running"]
            if not failure or failure.is_pruned:  # either way, its nodes work
                hosts = {rank.host for rank in attempt.ranks}
                for host in hosts:
                    self._log.add(Entry(host, self._run.id, "completed", *times))
                completed = (e for e in entries if e.outcome == "completed" and e.host in hosts)
                outdated += [entry for entry in completed if entry.started < times[0]]
            elif failure.host and outcome and failure.cause not in _NOT_THE_NODES:
                self._log.add(Entry(failure.host, self._run.id, outcome, *times))
                failed = sorted((e for e in entries if e.has_failed), key=lambda e: e.ended)
                outdated += failed[:-_MAX_FAILURES]
            for entry in outdated:
                self._log.remove(entry)

    def review(self) -> None:
        """Bring the root's list, the queued jobs and the failed runs in line with the log."""
        with self._sparing_the_run():
            verdict = nodes.judge(self._log.read(), time.time())
            self._update_list(verdict)
            avoid = list(dict.fromkeys([*self._bad_nodes.hosts(), *verdict.to_avoid]))
            if sorted(avoid) != sorted(self._log.avoided()):
                self._allocation.keep_queued_off(self._run, self._batch, avoid)
                self._log.save_avoided(avoid)
                self._events.add("avoiding", hosts=avoid)
            for host in verdict.convicted:
                for entry in verdict.suspects[host]:
                    if entry.outcome == "failed" and entry.run_id != self._run.id:
                        with self._sparing_the_run():
                            self._run_again(entry, avoid)

    def _update_list(self, verdict: nodes.Verdict) -> None:
        listed = {node.host: node for node in self._bad_nodes.read()}
        for host, node in listed.items():
            if node.batch == self._batch.name and host not in verdict.suspects:
                self._bad_nodes.remove(host)
        for host in verdict.convicted:
            failures = verdict.suspects[host]
            runs = sorted({failure.run_id for failure in failures})
            expires = max(failure.ended for failure in failures) + EXPIRY_S
            known = listed.get(host)
            if not known or (known.expires, len(known.runs)) < (expires, len(runs)):
                error = self._error_on(host, runs)
                self._bad_nodes.add(BadNode(host, expires, self._batch.name, runs, error))

    def _error_on(self, host: str, run_ids: Sequence[str]) -> str:
        for run_id in run_ids:
            for attempt in reversed(self._run.sibling(run_id).attempts()):
                if attempt.failure and attempt.failure.host == host:
                    return attempt.failure.first_line[:_MAX_ERROR]
        return ""

    def _run_again(self, entry: Entry, avoid: Sequence[str]) -> None:
        """Requeue a sibling that has failed on a bad node, unless someone has seen to it since."""
        run = self._run.sibling(entry.run_id)
        submission, attempt = run.submission(), run.last_attempt()
        if not (submission and attempt and attempt.decision):  # its job may still be deciding
            return
        is_as_it_failed = (
            submission.sweep == self._batch.name
            and int(attempt.started) == entry.started
            and run.final_state(submission.number) == "failed"
            and not run.cancel_requested(submission.number)
        )
        self._log.add(entry._replace(outcome="left"))
        if not (self._log.remove(entry) and is_as_it_failed):
            return
        if attempt.cannot_save or attempt.unsaved_s > policy.MAX_REPEATED_S:
            return
        if not self._allocation.could_get(run, avoid=entry.host):
            return
        requeued = replace(attempt, decision=policy.leaving_bad_node(entry.host))
        reopen = partial(run.save_fenced_attempt, requeued)
        try:
            self._allocation.run_again(run, submission, [entry.host, *avoid], reopen)
        except (OSError, BackendError) as error:
            run.save_fenced_attempt(attempt)
            if isinstance(error, OSError) or error.is_transient:  # the next review tries again
                self._log.add(entry)
            raise
        self._events.add("ran_again", run=run.id, host=entry.host)

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UsageError, BackendError) as error:
            self._events.add("review_failed", error=str(error))


@asynccontextmanager
async def following(
    sweep: SweepNodes | None,
    attempt: Attempt,
    hosts: Collection[str],
    is_stopping: Callable[[], bool],
) -> AsyncIterator[None]:
    """Log an attempt as running, and review the log while it runs: it may be the one to get on."""
    if not sweep:
        yield
        return
    await asyncio.to_thread(sweep.note_start, attempt, hosts)
    reviewing = asyncio.create_task(_review_now_and_then(sweep, is_stopping))
    try:
        yield
    finally:
        reviewing.cancel()


async def _review_now_and_then(sweep: SweepNodes, is_stopping: Callable[[], bool]) -> None:
    pause_s = _FIRST_REVIEW_S
    while True:
        await asyncio.sleep(pause_s)
        if is_stopping():  # perhaps by `scancel` of the whole array, which leaves no mark
            return
        await asyncio.to_thread(sweep.review)
        pause_s = min(_LONGEST_PAUSE_S, 2 * pause_s)
