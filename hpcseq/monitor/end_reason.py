"""Why a run is over when neither its attempts nor its backend can say."""

from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Failure

CANCELLED = Failure("cancelled", "the run was cancelled")
NEVER_SUBMITTED = Failure("exit", "it was never submitted, since its submitter was cut short")


def of_earlier_submission(run: RunFolder, number: int) -> Failure | None:
    """Return what ended a submission of a run that has been resumed since, if that is recorded."""
    if run.cancel_requested(number):
        return CANCELLED
    attempts = [attempt for attempt in run.attempts() if attempt.submission == number]
    return attempts[-1].failure if attempts else None


def parent_failed(run_id: str, failure: Failure | None) -> Failure:
    reason = failure.first_line if failure else "it never started"
    return _of_child(run_id, f"did not complete: {reason}")


def parent_gone(run_id: str) -> Failure:
    return _of_child(run_id, "is gone or damaged")


def parent_replaced(run_id: str) -> Failure:
    return _of_child(run_id, "was deleted and started anew")


def _of_child(parent_id: str, fate: str) -> Failure:
    return Failure("exit", f"it was to run after {parent_id}, which {fate}", code="parent_failed")
