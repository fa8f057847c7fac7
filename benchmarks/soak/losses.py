"""Checks that a run warns of a lost step exactly when it has lost one, and lost it for a reason."""

import re
from itertools import pairwise


def told(run):
    """Return the steps that the run says it has lost, by attempt."""
    warnings = (each for each in run.warnings.read() if each.kind == "step_lost")
    return {each.attempt: int(re.search(r"\d+", each.detail)[0]) for each in warnings}


def complaints(run):
    lost = told(run)
    for attempt, following in pairwise(run.attempts()):
        number, step = attempt.number, attempt.from_step
        if number in lost:
            if following.from_step >= lost[number]:
                yield f"attempt {number} says that it lost step {lost[number]}, but did not"
            elif not _has_lost_a_keeper(run, attempt):
                yield f"attempt {number} lost step {lost[number]}, although no keeper was lost"
        elif following.from_step < step and not _is_explained(run, attempt, lost):
            yield f"attempt {number} lost step {step}, and does not say so"
    if run.last_attempt().number in lost:
        yield "the attempt that completed the run says that it lost a step"


def _has_lost_a_keeper(run, attempt):
    events = run.events_file(attempt.number)
    if attempt.failure and attempt.failure.cause == "node_lost":
        return True
    return events.exists() and re.search('"event":"(keeper|coordinator)_lost"', events.read_text())


def _is_explained(run, attempt, lost):
    """Return whether its first step was damaged on the disk, or a later attempt tells the loss."""
    is_damaged = run.checkpoints.path(attempt.from_step).with_suffix(".damaged").exists()
    return is_damaged or attempt.from_step in lost.values()
