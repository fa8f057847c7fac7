"""Why a run is over, when none of its attempts says."""

from typing import TYPE_CHECKING

from hpcseq.backends import job_script
from hpcseq.runs import files
from hpcseq.runs.records import Cause, Failure

if TYPE_CHECKING:
    from hpcseq.monitor.status import Status

CANCELLED = Failure("cancelled", "the run was cancelled")
# What Slurm's last word, or its line in the job's output, says of a job that recorded nothing.
_SLURM_CAUSES: dict[str, Cause] = {
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
    "DUE TO TIME LIMIT": "time_limit",
    "OUT_OF_MEMORY": "out_of_memory",
    "oom-kill": "out_of_memory",
    "oom_kill": "out_of_memory",
    "NODE_FAIL": "node_lost",
    "BOOT_FAIL": "node_lost",
    "DUE TO NODE FAILURE": "node_lost",
    "PREEMPTED": "preempted",
    "DUE TO PREEMPTION": "preempted",
    "DUE TO JOB REQUEUE": "cancelled",  # it left the queue that it was put back in
    "CANCELLED": "cancelled",
}


def cause(status: "Status", slurm_state: str | None) -> Failure:
    """Of a run whose job or local queue is gone."""
    assert status.submission
    if status.run.cancel_requested(status.submission.number):
        return CANCELLED
    if status.job_id:
        return _of_job(status, status.job_id, slurm_state)
    if status.queue:
        output = job_script.output(status.batch.queue_log)
        died = Failure("node_lost", "the local queue died", output=output)
        return job_script.told_failure(output) or died
    return Failure("exit", "it was never submitted, since its submitter was cut short")


def of_parent(run_id: str, submission: int, parent: "Status | None") -> Failure | None:
    """Of a run that waits for this submission of its parent, if that has come to nothing."""
    if parent is None or parent.submission is None:
        return _parent_failed(run_id, "is gone or damaged")
    if parent.submission.number > submission:  # resumed since, but as another job
        attempts = [each for each in parent.run.attempts() if each.submission == submission]
        failure = attempts[-1].failure if attempts else None
        failure = CANCELLED if parent.run.cancel_requested(submission) else failure
    elif parent.state in ("failed", "cancelled"):
        failure = parent.failure
    else:
        return None
    reason = failure.first_line if failure else "it never started"
    return _parent_failed(run_id, f"did not complete: {reason}")


def of_deleted_parent(run_id: str) -> Failure:
    return _parent_failed(run_id, "was deleted and started anew")


def _parent_failed(run_id: str, fate: str) -> Failure:
    return Failure("exit", f"it was to run after {run_id}, which {fate}", code="parent_failed")


def _of_job(status: "Status", job_id: str, state: str | None) -> Failure:
    log, own = status.batch.job_log(job_id), status.own_attempt
    has_log, output = files.exists(log), job_script.output(log)
    if told := job_script.told_failure(output):
        return told
    message = f"job {job_id} ended " + (f"as {state}" if state else "and was forgotten")
    if not has_log and state in ("", "CANCELLED"):
        return Failure("cancelled", f"{message} without having started")
    if not has_log and state not in _SLURM_CAUSES:
        root = status.run.dir.parent
        return Failure("exit", f"{message} and wrote nothing: is {root} on the nodes too?")
    if not state and own and own.decision and own.decision.action == "requeue":
        return Failure("cancelled", f"{message} without having started again")
    last_lines = "\n".join(output.split("\n")[-5:])
    causes = (cause for sign, cause in _SLURM_CAUSES.items() if sign in (state or last_lines))
    message += " before its keepers recorded why"
    return Failure(next(causes, "exit"), message, output=output)
