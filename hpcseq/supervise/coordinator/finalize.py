"""Opens and closes an attempt's record, applies the restart policy, and requeues the job.

The coordinator calls these from threads. If it dies first, `after_keepers` does the same from the
batch script's last line, or from the local queue. If that dies too, the coordinator of the next
allocation calls `close_abandoned`.
"""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial

from msgspec.structs import replace

from hpcseq.backends import job_script
from hpcseq.backends.protocol import Allocation, BackendError, Interruption, NoNextAllocation
from hpcseq.config.schema import Config
from hpcseq.diagnosis import storage_errors
from hpcseq.runs import metrics, snapshots, unwritable
from hpcseq.runs.events import EventLog
from hpcseq.runs.folder import RunFolder, Superseded
from hpcseq.runs.records import FINAL_STATES, INTERRUPTIONS, Attempt, Decision, Failure
from hpcseq.runs.root import Root
from hpcseq.runs.rungs import Standing
from hpcseq.supervise.coordinator import policy, progress, pruning, resume_flag
from hpcseq.supervise.coordinator.sweep_nodes import SweepNodes
from hpcseq.trackers import forwarder

_RETRY_AFTER_S = 5
_LAUNCH_FAILED = re.compile(r"Task launch for \S+ failed on node (\S+): ")  # srun's words
_STOPS = (*INTERRUPTIONS, "cancelled")  # the scheduler's SIGKILL may be near
_STOP_MESSAGES = {
    "preempted": "the job was preempted, requeued or sent SIGTERM",
    "time_limit": "the job reached its time limit",
    "cancelled": "the run was cancelled",
}


def stop_failure(cause: Interruption, config: Config, allocation: Allocation) -> Failure:
    """Describe a stop as a failure. To a job's tasks, a lost node looks like a preemption."""
    down = allocation.down_hosts() if cause == "preempted" else []
    if config.cluster.kind == "slurm" and config.resources.spare_nodes:
        down = [host for host in down if host == allocation.host()]  # the job outlives the others
    if down:
        return Failure("node_lost", f"Slurm set {', '.join(down)} down", host=down[0])
    if cause == "cancelled" and (message := allocation.explain_cancel()):
        return Failure(cause, message)
    return Failure(cause, _STOP_MESSAGES[cause])


def is_wanted(run: RunFolder, submission: int) -> bool:
    """Return whether this submission of the run should still run.

    Slurm may requeue a job whose run has ended. It also starts a job whose dependency failed so
    long ago that it has forgotten it, and the child of a packed run however that ended.
    """
    latest = None if run.is_lost() else run.submission()
    if not latest or latest.number != submission or run.final_state(submission):
        return False
    parents = ((run.sibling(run_id), number) for run_id, number in latest.after.items())
    return bool(run.attempt_numbers()) or all(has_succeeded(*parent) for parent in parents)


def has_succeeded(run: RunFolder, submission: int) -> bool:
    """Return whether this submission of the run has completed, or was pruned."""
    return run.final_state(submission) == "completed" or Standing(run).was_pruned(submission)


def begin(
    run: RunFolder, number: int, submission: int, allocation: Allocation, step_in_memory: int = 0
) -> Attempt:
    """Create an attempt's folder and its open record."""
    return unwritable.retry(
        lambda: run.begin_attempt(number, submission, allocation.name, step_in_memory)
    )


def close(
    run: RunFolder,
    config: Config,
    attempt: Attempt,
    allocation: Allocation,
    log: EventLog,
    spares: policy.Spares | None = None,
    step_in_memory: int = 0,
) -> Decision:
    """Decide and record what follows an attempt of this job, whose failure, if any, is known."""
    ended = time.time()
    earlier = _record_end(lambda: _assess(run, config, attempt, ended, step_in_memory))
    decision = _decide(run, config, [*earlier, attempt], allocation, spares)
    sweep = SweepNodes.of(run, config, allocation, log)
    if (config.tracker or sweep) and decision.action in FINAL_STATES:
        # The tracker and the sweep are to be up to date once `wait` returns, but may take a minute.
        # Should the job be killed meanwhile, this keeps a finished run from being taken for lost.
        _record_end(lambda: run.save_attempt(replace(attempt, decision=None)))
    if sweep:
        sweep.note_end(attempt, decision)
        failure = attempt.failure
        is_hurried = failure and failure.cause in _STOPS and not failure.is_pruned
        if decision.action != "restart" and not is_hurried:
            sweep.review()
            if decision.action == "fail":  # the review may have convicted its node
                decision = _decide(run, config, [*earlier, attempt], allocation, spares)
    _record_end(lambda: _wrap_up(run, attempt, decision))
    _finish_tracker(run, config, attempt, decision)
    _record_end(lambda: run.save_attempt(attempt))
    log.add("closed", attempt.number, failure=attempt.failure, decision=decision)
    return decision


def foresee(
    run: RunFolder,
    config: Config,
    attempt: Attempt,
    allocation: Allocation,
    spares: policy.Spares | None,
    step_in_memory: int,
) -> Decision:
    """Return what `close` would decide if keepers kept this step in memory. Nothing is recorded."""
    attempt, ended = deepcopy(attempt), time.time()
    earlier = _record_end(lambda: _assess(run, config, attempt, ended, step_in_memory))
    return _decide(run, config, [*earlier, attempt], allocation, spares)


def _finish_tracker(run: RunFolder, config: Config, attempt: Attempt, decision: Decision) -> None:
    if attempt.failure and attempt.failure.is_pruned:
        forwarder.finish(run, config, attempt.number, "pruned")
    elif decision.action in FINAL_STATES:
        forwarder.finish(run, config, attempt.number, FINAL_STATES[decision.action])


def _record_end(write: Callable[[], unwritable.Result]) -> unwritable.Result:
    return unwritable.retry(write, unwritable.TO_RECORD_AN_END)


def _assess(
    run: RunFolder, config: Config, attempt: Attempt, ended: float, step_in_memory: int = 0
) -> list[Attempt]:
    """Add to an attempt's record what the policy goes by, and return the attempts before it."""
    if attempt.failure and attempt.failure.cause == "exit" and not run.free_mb():
        attempt.failure.message = "No space left on device, so the rank could not log its error"
        attempt.failure.code = "disk_full"
    run.revoke_staging(attempt.number)
    earlier = [
        other
        for other in run.attempts()
        if other.submission == attempt.submission and other.number < attempt.number
    ]
    attempt.ended = ended
    attempt.cannot_save = run.warnings.has(attempt.number, "cannot_save")
    if attempt.cannot_save and not attempt.failure:
        attempt.failure = _unsaved(run, attempt)
    if failure := attempt.failure:
        failure.code = storage_errors.code_of(failure.message, failure.stack) or failure.code
        if resume_flag.had_nothing_to_resume(run, config, attempt.number, failure):
            failure.code = "nothing_to_resume"
        attempt.failure = pruning.failure_of(run, config, attempt)
    else:
        pruning.warn_if_never_judged(run, config, attempt.number)
    attempt.unsaved_s = progress.unsaved_s(run, config, attempt, step_in_memory)
    attempt.progressed = progress.was_made(run, config, attempt, earlier, step_in_memory)
    return earlier


def _decide(
    run: RunFolder,
    config: Config,
    history: list[Attempt],
    allocation: Allocation,
    spares: policy.Spares | None = None,
) -> Decision:
    """Apply the policy, and ask the scheduler only if the decision needs other nodes or memory."""
    bad_nodes = Root.holding(run).bad_nodes.hosts()
    decide = partial(
        policy.decide, history, config.restart, bad_nodes, pack=config.cluster.pack, spares=spares
    )
    decision = decide()
    is_moving = decision.action == "requeue" and decision.code == "other_nodes"
    avoid = decision.exclude[0] if is_moving else None
    if (avoid or decision.mem_mb) and not allocation.could_get(run, avoid, decision.mem_mb):
        decision = decide(can_move=False)
    if decision.action == "fail" and run.debug_rank is not None:
        decision.reason = "--debug allows no second attempt"
    return decision


def _wrap_up(run: RunFolder, attempt: Attempt, decision: Decision) -> None:
    attempt.decision = decision
    if decision.action != "restart":
        metrics.bookmark(run.metrics_file)
    if decision.action in FINAL_STATES:
        snapshots.report_strays(run, attempt.number)


def _unsaved(run: RunFolder, attempt: Attempt) -> Failure:
    """Return the failure of an attempt whose program finished without its last checkpoint."""
    found = (w for w in run.warnings.read() if w[:2] == (attempt.number, "cannot_save"))
    detail = next((w.detail for w in found if w.detail), "the last checkpoint could not be written")
    return Failure("exit", f"the program finished, but {detail}; make room and resume")


def close_abandoned(run: RunFolder, config: Config, allocation: Allocation, log: EventLog) -> None:
    """Fence off and close the last attempt, if its coordinator died before closing it."""
    if not (attempt := run.last_attempt()) or attempt.decision:
        return
    ended = run.last_written(attempt.number)
    unwritable.retry(partial(run.fence, attempt.number))
    if not (attempt := run.attempt(attempt.number)).decision:  # it may have been only cut off
        if not (attempt.failure or attempt.ended):
            host = attempt.ranks[0].host if attempt.ranks else None
            attempt.failure = Failure("node_lost", "keeper 0 was lost", rank=0, host=host)
        earlier = _assess(run, config, attempt, attempt.ended or ended)
        decision = _decide(run, config, [*earlier, attempt], allocation)
        if sweep := SweepNodes.of(run, config, allocation, log):
            sweep.note_end(attempt, decision)
        _wrap_up(run, attempt, decision)
        unwritable.retry(partial(run.save_fenced_attempt, attempt))
        _finish_tracker(run, config, attempt, decision)
        log.add("fenced", attempt.number, failure=attempt.failure, decision=decision)


def requeue(run: RunFolder, attempt: Attempt, allocation: Allocation, log: EventLog) -> None:
    """Do the requeue that an attempt decided on, and record what the scheduler made of it.

    A request that gets no answer is repeated until it gets one, or until another job has taken the
    run over: this node may be cut off, and Slurm may have requeued the job already.
    """
    decision, submission = attempt.decision, attempt.submission
    assert decision
    while not run.is_fenced(attempt.number):
        run.check_claim()
        try:
            avoided = allocation.request_next(run, submission, decision.exclude)
            attempt.decision = replace(decision, exclude=avoided)
            log.add("requeue", attempt.number, outcome="done", exclude=avoided)
            break
        except BackendError as error:
            log.add("requeue", attempt.number, outcome="failed", error=str(error))
            if not error.is_transient:
                attempt.decision = _without_next(error)
                break
        if run.cancel_requested(submission):
            break
        time.sleep(_RETRY_AFTER_S)
    if attempt.decision != decision:
        _record_end(lambda: run.save_attempt(attempt))


def _without_next(error: BackendError) -> Decision:
    if isinstance(error, NoNextAllocation):
        return Decision("fail", str(error))
    reason = f"Slurm neither requeued the job nor took a new one ({error})"
    return Decision("fail", reason, code="no_next_job")


def after_keepers(run: RunFolder, submission: int, allocation: Allocation, job_output: str) -> None:
    """Close the last attempt and requeue the job, unless the coordinator lived to do so.

    Call it once every keeper has exited.
    """
    if is_wanted(run, submission):
        log = EventLog(run)
        with suppress(Superseded):
            _stand_in(run, submission, allocation, job_output, log)
        log.flush()


def _stand_in(
    run: RunFolder, submission: int, allocation: Allocation, job_output: str, log: EventLog
) -> None:
    config, last = run.config(), run.last_attempt()
    is_ours = last is not None and last.allocation == allocation.name
    if not (last and is_ours) or (last.decision and last.decision.action == "restart"):
        # The coordinator ended before it began the attempt that was due, so record that one.
        if allocation.is_over():
            return
        close_abandoned(run, config, allocation, log)
        if run.final_state(submission):
            return
        last = begin(run, last.number + 1 if last else 1, submission, allocation)
        last.failure = job_script.told_failure(job_output) or _not_started(allocation, job_output)
    if last.ended and not last.decision:  # only the tracker or the sweep was left to see to
        close(run, config, last, allocation, log)
    if not last.decision:
        log.add("coordinator_lost", last.number)
        cause = "cancelled" if run.cancel_requested(submission) else allocation.interruption()
        if cause and (cause == "cancelled" or not last.failure):
            last.failure = stop_failure(cause, config, allocation)
        elif told := job_script.told_failure(job_output):
            last.failure = told
        elif not last.failure:
            last.failure = Failure("node_lost", "keeper 0 was lost", 0, allocation.host())
            last.failure.output = job_output
        if last.failure.code == "setup_failed":
            last.failure.host = allocation.host()
        close(run, config, last, allocation, log)
    if last.decision and last.decision.action == "requeue":
        requeue(run, last, allocation, log)


def _not_started(allocation: Allocation, job_output: str) -> Failure:
    """Return the failure of an allocation whose keepers never started an attempt."""
    here = allocation.host()
    host = [here, *_LAUNCH_FAILED.findall(job_output)][-1]  # earlier allocations wrote there too
    if host != here:
        message = f"srun on {here} could not start the keepers of {host}"
        return Failure("node_lost", message, host=host, peer=here, output=job_output)
    return Failure("node_lost", "keeper 0 ended before it could start the ranks", output=job_output)
