"""What an attempt has gained and lost, which the restart policy goes by."""

from collections.abc import Sequence
from contextlib import suppress

from hpcseq.config.schema import FATAL_CAUSES, Config
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Attempt, Pace
from hpcseq.runs.root import Root
from hpcseq.supervise.coordinator import own_checkpoints, policy

_COLLECTIVE_TIMEOUT_S = 1800  # torch's longest by default
_START_SHARE = 0.1  # of an attempt's steps: one first seen sooner began at the start


def unsaved_s(run: RunFolder, config: Config, attempt: Attempt, step_in_memory: int = 0) -> float:
    """Return how long an attempt that has ended had run since it began or last saved.

    This may search the program's folders, so it is 0 after a fault that is restarted at any cost.
    """
    assert attempt.ended is not None
    cause = attempt.failure.cause if attempt.failure else None
    if (
        not (cause in (*FATAL_CAUSES, "hang") or attempt.stalled)
        or step_in_memory > attempt.from_step
    ):
        return 0
    saved_at = attempt.started
    if step := run.checkpoints.last_step():
        with suppress(OSError):
            saved_at = run.checkpoints.path(step).stat().st_mtime
    elif not step_in_memory and _resumes_by_itself(run, config, attempt):
        # A sweep's runs share their starting folder, so what is there may be a sibling's.
        folders = own_checkpoints.own_folders(run) if Root.holding(run).sweep_of(run) else None
        if own := own_checkpoints.saved_since(run, attempt.started, folders):
            saved_at = own[0].mtime_ns / 1e9
    return max(0, attempt.ended - max(saved_at, attempt.started))


def _resumes_by_itself(run: RunFolder, config: Config, attempt: Attempt) -> bool:
    """Return whether there is reason to think that the program loads what it saves."""
    has_started_over = run.warnings.has(attempt.number, "starts_over")
    return bool(config.restart.args or attempt.number > 1) and not has_started_over


def was_made(
    run: RunFolder,
    config: Config,
    attempt: Attempt,
    earlier: Sequence[Attempt],
    step_in_memory: int = 0,
) -> bool:
    """Return whether an attempt that has ended saved a later step, on the disk or in memory.

    If the program's saves are unknown, it must have reached a later step than the `earlier`
    attempts. If its steps are unknown too, it must have run long enough.
    """
    failure, saved_step = attempt.failure, max(run.checkpoints.last_step(), step_in_memory)
    if config.metrics.is_set and not saved_step and (pace := run.pace(attempt.number)):
        paces = filter(None, (run.pace(other.number) for other in earlier))
        if pace.step > max((other.step for other in paces), default=0):
            return True
        return _steps_may_mislead(run, attempt, pace) and _has_run_long(run, config, attempt)
    if saved_step or not run.identity.command or (failure and failure.step is not None):
        return saved_step > attempt.from_step
    return _has_run_long(run, config, attempt)


def _steps_may_mislead(run: RunFolder, attempt: Attempt, pace: Pace) -> bool:
    """Return whether the steps were misread, or count from the start in a program that resumed."""
    if run.warnings.has(attempt.number, "metrics"):
        return True
    return (
        pace.first_step <= max(1, _START_SHARE * pace.step)
        and not run.warnings.has(attempt.number, "starts_over")
        and bool(own_checkpoints.saved_since(run, attempt.started))
    )


def _has_run_long(run: RunFolder, config: Config, attempt: Attempt) -> bool:
    assert attempt.ended is not None
    lasted_s = attempt.ended - attempt.started
    # An error or a standstill at the program's end would return after each run of it, however long.
    is_guess = attempt.failure and policy.is_guess(attempt.failure, config.restart)
    if (is_guess or attempt.stalled) and attempt.unsaved_s >= lasted_s:
        return False
    if attempt.failure and attempt.failure.cause in ("hang", "network"):  # waiting is not working
        lasted_s -= config.restart.hang_after_s or _COLLECTIVE_TIMEOUT_S
    return lasted_s >= config.restart.healthy_after_s
