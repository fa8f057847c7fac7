"""What ended each of a run's attempts, and what was decided then: the facts behind `why`."""

from typing import NamedTuple

from hpcseq.monitor.status import Status
from hpcseq.runs.records import Decision, Failure
from hpcseq.supervise.coordinator import policy


class Ending(NamedTuple):
    attempt: int
    failure: Failure
    decision: Decision


def endings(status: Status) -> list[Ending]:
    """Return an ending for every attempt that did not complete, the oldest first.

    If the job ended without recording why, the last ending is the reason that was inferred.
    """
    attempts = status.run.attempts()
    found = [
        Ending(attempt.number, attempt.failure, attempt.decision)
        for attempt in attempts
        if attempt.failure and attempt.decision
    ]
    if status.vanished:
        if status.state == "cancelled":
            decision = policy.cancelling()
        else:
            decision = Decision("fail", "nothing of the job was left to restart it")
        # It ended the attempt that is still open, or else the one that was to come.
        is_open = bool(attempts) and not attempts[-1].decision
        number = len(attempts) if is_open else len(attempts) + 1
        found.append(Ending(number, status.vanished, decision))
    return found
