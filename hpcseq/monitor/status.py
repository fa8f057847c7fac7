"""Where runs stand, from their folders and the scheduler together."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hpcseq.backends.local import machine
from hpcseq.backends.slurm import commands
from hpcseq.console import notice, warn_skipped
from hpcseq.errors import UsageError
from hpcseq.monitor import end_reason
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import (
    FINAL_STATES,
    NOBODY,
    Attempt,
    Failure,
    Handover,
    Process,
    State,
    Submission,
)
from hpcseq.runs.root import Root

_ASK_SLURM_EVERY_S = 10
_SUBMITTING_S = 300  # after that a batch may be taken from its submitter, which is safe anyhow


@dataclass(frozen=True)
class Status:
    run: RunFolder
    state: State
    submission: Submission | None
    attempt: Attempt | None  # the last one
    handover: Handover | None = None  # None while it is being submitted
    job: commands.Job | None = None  # of a live run
    other_cluster: str | None = None  # the one that has a live run's job, if it is not this one
    waiting_for: str = ""
    vanished: Failure | None = None  # the job's end, where no attempt recorded it

    @classmethod
    def unrecorded(cls, run: RunFolder) -> "Status":
        """The status of a run whose folder was deleted, wholly or in part."""
        reason = "it has no record of a submission" if run.exists else "its folder was deleted"
        return cls(run, "failed", None, None, NOBODY, vanished=Failure("exit", reason))

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")

    def is_stopping(self) -> bool:
        """Whether the run is live, but was told to cancel, or Slurm is ending its job."""
        if not (self.is_live and self.submission):
            return False
        failure = self.own_attempt.failure if self.own_attempt else None
        return (
            (self.job is not None and self.job.state == "COMPLETING")
            or (failure is not None and failure.cause == "cancelled")
            or self.run.cancel_requested(self.submission.number)
        )

    @property
    def job_id(self) -> str | None:
        if self.submission and self.handover:
            return self.handover.job_id(self.submission.index)
        return None

    @property
    def queue(self) -> Process | None:
        return self.handover.queue if self.handover else None

    @property
    def batch(self) -> JobBatch:
        assert self.submission
        return Root.holding(self.run).batch(self.submission.batch)

    @property
    def own_attempt(self) -> Attempt | None:
        """The last attempt, if it belongs to the latest submission."""
        last, submission = self.attempt, self.submission
        return last if last and submission and last.submission == submission.number else None

    @property
    def failure(self) -> Failure | None:
        """What ended a failed or cancelled run."""
        if self.state not in ("failed", "cancelled"):
            return None
        return self.vanished or (self.attempt.failure if self.attempt else None)


class Observer:
    """Looks at runs as often as asked, writes nothing, and spares the controller."""

    def __init__(self, *, skips_damaged: bool = False) -> None:
        self.complaint: str | None = None  # why Slurm's last answer is missing
        self._skips_damaged = skips_damaged
        self._damaged: set[RunFolder] = set()
        self._asked_at = -math.inf
        self._jobs: dict[
            str, commands.Job | str
        ] = {}  # a forgotten job has at most a recorded state
        self._foreign: set[str] = set()  # batches that were submitted to another cluster
        self._handovers: dict[str, Handover] = {}  # recorded, and so final
        self._adopted: dict[str, Handover] = {}  # of batches whose submitter left no record

    def look(self, runs: Sequence[RunFolder]) -> list[Status]:
        recorded = self._read_with_parents(runs)
        unended = [status for status in recorded.values() if status.is_live]
        # Processes and the scheduler first: once those are gone, the records are final.
        orphans = {batch for batch in self._unanswered(unended) if not _is_in_hand(batch)}
        self._ask_slurm(unended, orphans & self._unanswered(unended))
        queues = {self._with_handover(status).queue for status in unended}
        dead_queues = {queue for queue in queues if queue and _is_alive(queue) is False}
        statuses = dict(recorded)
        for status in unended:
            del statuses[status.run]
            with self._guarding(status.run):
                statuses[status.run] = self._settled(self._with_handover(status), dead_queues)
        children = [run for run in statuses if _awaits_parents(statuses[run])]
        for child in sorted(children, key=lambda run: run.identity.created):
            statuses[child] = _after_parents(statuses[child], statuses)
        return [statuses[run] for run in runs if run in statuses]

    def _read_with_parents(self, runs: Sequence[RunFolder]) -> dict[RunFolder, Status]:
        found: dict[RunFolder, Status] = {}
        unread = list(runs)
        for run in unread:
            if run not in found:
                with self._guarding(run):
                    status = found[run] = self._read(run)
                    if status.submission and _awaits_parents(status):
                        parents = map(run.sibling, status.submission.after)
                        unread += [parent for parent in parents if parent.exists]
        return found

    def _read(self, run: RunFolder) -> Status:
        """As far as the folder tells: a run with no recorded end counts as queued."""
        if not (submission := run.submission()):
            return Status.unrecorded(run)
        status = Status(run, "queued", submission, run.last_attempt())
        return self._with_handover(_as_decided(status) or status)

    def _with_handover(self, status: Status) -> Status:
        assert status.submission
        if status.handover:
            return status
        name = status.submission.batch
        if name not in self._handovers and (recorded := status.batch.handover()):
            self._handovers[name] = recorded
        return replace(status, handover=self._handovers.get(name) or self._adopted.get(name))

    def _unanswered(self, statuses: Sequence[Status]) -> set[JobBatch]:
        by_name = {s.submission.batch: s for s in statuses if s.submission and not s.handover}
        return {s.batch for s in by_name.values() if not self._with_handover(s).handover}

    def _ask_slurm(self, unended: Sequence[Status], orphans: set[JobBatch]) -> None:
        on_slurm = {s.batch.name for s in unended if not s.handover and not _is_local(s)}
        self._adopted |= {batch.name: NOBODY for batch in orphans if batch.name not in on_slurm}
        if time.monotonic() - self._asked_at < _ASK_SLURM_EVERY_S:
            return
        try:
            if lost := [batch.name for batch in orphans if batch.name in on_slurm]:
                ids = commands.jobs_by_folder()
                for name in lost:
                    self._adopted[name] = Handover.to_job_of(ids[name]) if name in ids else NOBODY
            self._jobs, self.complaint = (
                self._jobs_of(list(map(self._with_handover, unended))),
                None,
            )
        except commands.SlurmError as error:
            complaint = f"Slurm cannot be asked ({error}); states may be out of date"
            if not self.complaint:
                notice(complaint)
            self._jobs, self.complaint = {}, complaint
        self._asked_at = time.monotonic()

    def _jobs_of(self, statuses: Sequence[Status]) -> dict[str, commands.Job | str]:
        submitted = [(s.job_id, s.submission) for s in statuses if s.job_id and s.submission]
        listed = commands.jobs({job_id for job_id, _ in submitted})
        known, unknown = {}, []
        for job_id, submission in submitted:
            # Job ids wrap around, so one may be a stranger's by now.
            if job_id in listed and submission.batch in listed[job_id].script:
                known[job_id] = listed[job_id]
            else:
                unknown.append((job_id, submission))
        if not unknown:
            return {**known}
        here = commands.cluster(site := commands.config())
        self._foreign |= {each.batch for _, each in unknown if each.cluster not in (None, here)}
        forgotten = [job_id for job_id, each in unknown if each.batch not in self._foreign]
        recorded = commands.recorded_states(forgotten) if commands.keeps_accounts(site) else {}
        return {**dict.fromkeys(forgotten, ""), **recorded, **known}

    def _settled(self, status: Status, dead_queues: set[Process]) -> Status:
        run, submission = status.run, status.submission
        assert submission
        if submission.batch in self._foreign:
            return _on_other_cluster(replace(status, other_cluster=submission.cluster))
        job = self._jobs.get(status.job_id or "")
        if status.job_id:
            is_gone = job.has_ended if isinstance(job, commands.Job) else job is not None
        else:
            is_gone = status.handover == NOBODY or (status.queue in dead_queues and _is_unkept(run))
        if is_gone and (latest := run.submission()) and latest.batch != submission.batch:
            return self._read(run)  # a successor has taken over since
        if is_gone:
            status = replace(status, attempt=run.last_attempt())
            if ended := _as_decided(status):
                return ended
            slurm_state = job.state if isinstance(job, commands.Job) else job
            return _ended_by(end_reason.cause(status, slurm_state), status)
        return _living(replace(status, job=job if isinstance(job, commands.Job) else None))

    @contextmanager
    def _guarding(self, run: RunFolder) -> Iterator[None]:
        try:
            yield
        except (UsageError, OSError) as error:
            if not self._skips_damaged:
                raise
            if run not in self._damaged:
                self._damaged.add(run)
                warn_skipped(run.id, error)


def _as_decided(status: Status) -> Status | None:
    own = status.own_attempt
    if own and own.decision and own.decision.action in FINAL_STATES:
        return replace(status, state=FINAL_STATES[own.decision.action])
    return None


def _ended_by(failure: Failure, status: Status) -> Status:
    state: State = "cancelled" if failure.cause == "cancelled" else "failed"
    return replace(status, state=state, vanished=failure, job=None, waiting_for="")


def _living(status: Status) -> Status:
    assert status.submission
    own, job = status.own_attempt, status.job
    pending = job if job and job.state == "PENDING" else None
    action = own.decision.action if own and own.decision else None
    if own and action != "requeue" and (own.ranks or own.number > 1):
        # Slurm's answer may be older than the attempt, or the attempt may have lost its node.
        job_id, _, restarts = own.allocation.rpartition(".")
        is_stale = pending and (job_id != status.job_id or int(restarts) < pending.restarts)
        if not is_stale:
            return replace(status, state="running")
    is_idle = _is_local(status) and (not own or action)
    if is_idle and status.run.cancel_requested(status.submission.number):
        return _ended_by(end_reason.CANCELLED, status)
    if not status.handover:
        return replace(status, waiting_for="being submitted")
    reason = pending.reason if pending and pending.reason != "None" else ""
    return replace(status, waiting_for=reason)


def _on_other_cluster(status: Status) -> Status:
    """Only the records can tell, and they do not show a job that has ended without a word."""
    assert status.submission
    own, run = status.own_attempt, status.run
    if own and not (own.decision and own.decision.action == "requeue"):
        limit_s = run.config().resources.time_min * 60 or math.inf
        if time.time() - own.started < limit_s:
            return replace(status, state="running")
    if run.cancel_requested(status.submission.number):
        return _ended_by(end_reason.CANCELLED, status)
    return replace(status, waiting_for=f"on the cluster {status.other_cluster}")


def _awaits_parents(status: Status) -> bool:
    return bool(status.submission and status.submission.after and not status.attempt)


def _after_parents(child: Status, statuses: dict[RunFolder, Status]) -> Status:
    """A run that has never started shares the fate of the runs that it waits for."""
    assert child.submission
    if child.run.cancel_requested(child.submission.number):
        return child
    for run_id, number in child.submission.after.items():
        parent = statuses.get(child.run.sibling(run_id))
        if failure := end_reason.of_parent(run_id, number, parent):
            return _ended_by(failure, child)
        if parent and child.state == "failed" and _was_replaced(parent.run, child):
            return _ended_by(end_reason.of_deleted_parent(run_id), child)
        if parent and parent.is_live and child.is_live:
            child = replace(child, waiting_for=f"after {run_id}")
    return child


def _was_replaced(parent: RunFolder, child: Status) -> bool:
    """Whether the run that has the parent's id was made after the child began to wait."""
    is_first = child.submission is not None and child.submission.number == 1
    return is_first and parent.identity.created > child.run.identity.created


def _is_local(status: Status) -> bool:
    return bool(status.submission and status.submission.local)


def _is_alive(process: Process) -> bool | None:
    return machine.is_alive(process.host, process.pid, process.time)


def _is_in_hand(batch: JobBatch) -> bool:
    submitter = batch.submitter()
    if not submitter or time.time() - submitter.time > _SUBMITTING_S:
        return False
    return _is_alive(submitter) is not False


def _is_unkept(run: RunFolder) -> bool:
    """Keepers outlive a queue that was killed."""
    last = run.last_attempt()
    return not (
        last and any(machine.is_alive(r.host, r.keeper_pid, last.started) for r in last.ranks)
    )
