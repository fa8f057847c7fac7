"""A drill's result: what each fault cost, and whether the run came out the same."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from hpcseq.drill import schedule
from hpcseq.drill.comparison import Comparison, compare
from hpcseq.runs.folder import RunFolder


class FaultReport(Struct):
    fault: str
    rank: int
    attempt: int
    step: int | None
    steps_lost: int | None


class Report(Struct):
    """What `hpcseq drill --json` prints."""

    survived: bool
    faults: list[FaultReport]
    faults_missed: int
    steps_lost: int | None
    seconds_lost: float
    comparison: Comparison
    dir: str | None  # where both runs are kept, if the drill failed


def of(injector: schedule.FaultInjector, has_completed: bool) -> Report:
    """Compare the injector's run, which has ended, with the undisturbed one."""
    undisturbed, disturbed = injector.baseline.run, injector.run
    faults = list(_faults_that_hit(disturbed, injector.injected))
    losses = [fault.steps_lost for fault in faults if fault.steps_lost is not None]
    comparison = compare(undisturbed, disturbed)
    survived = has_completed and bool(faults) and not comparison.diverges
    return Report(
        survived=survived,
        faults=faults,
        faults_missed=injector.count - len(faults),
        steps_lost=sum(losses) if losses else schedule.repeated_steps(disturbed),
        seconds_lost=round(schedule.duration_s(disturbed) - schedule.duration_s(undisturbed), 1),
        comparison=comparison,
        dir=None if survived else str(disturbed.dir.parent),
    )


def _faults_that_hit(
    run: RunFolder, injected: Sequence[schedule.Injection]
) -> Iterator[FaultReport]:
    """Yield a report for each fault, unless its attempt completed all the same."""
    attempts = {attempt.number: attempt for attempt in run.attempts()}
    for each in injected:
        failure, next_attempt = attempts[each.attempt].failure, attempts.get(each.attempt + 1)
        if not failure:
            continue
        steps_lost = None
        if next_attempt and failure.step is not None:
            steps_lost = failure.step - next_attempt.from_step
        yield FaultReport(each.fault.name, each.rank, each.attempt, failure.step, steps_lost)
