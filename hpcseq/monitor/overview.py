"""Summarises many runs at once, for `status`, `top` and `report`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hpcseq.config.request import DEFAULTS
from hpcseq.console import warn_skipped
from hpcseq.errors import UsageError
from hpcseq.monitor.status import Observer, Status
from hpcseq.monitor.usage import Measured
from hpcseq.runs import metrics
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Failure
from hpcseq.runs.warnings import RunWarning

_UNSET = "unset"
_NUMBERS = re.compile(r"\d+(?:_\d+)?|0x[0-9a-f]+")  # sizes, job ids and addresses


@dataclass(frozen=True)
class Overview:
    """What a table shows of one run."""

    status: Status  # its state, job and last attempt
    differing: dict[str, Any]  # the keys that set it apart from the other shown runs of its name
    step: int  # the furthest step that was logged or saved
    metrics: dict[str, Any]  # the latest value of each, which may be NaN; absent until logged
    time_left_s: float | None  # until its last step, at its pace so far; None if unknown
    warnings: list[RunWarning]  # the latest of each kind
    logged_nan: bool = False  # whether any value of a metric was NaN or infinite
    with_slow_ranks: Measured | None = None  # its attempt, if that is running and has some

    @property
    def has_diverged(self) -> bool:
        """Whether its weights turned NaN, and it either failed for that or went on with them."""
        failure = self.status.failure if self.status.state == "failed" else None
        has_failed = failure is not None and failure.cause == "diverged"
        return has_failed or any(warning.kind == "diverged" for warning in self.warnings)

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """Each metric's lowest and highest value, NaN aside. They are read on first use."""
        return metrics.ranges(self.run.metrics_file)

    @property
    def run(self) -> RunFolder:
        return self.status.run

    @property
    def restarts(self) -> int:
        return self.status.attempt.number - 1 if self.status.attempt else 0

    @property
    def expected_start(self) -> str | None:
        """When Slurm expects the run's pending job to start, in Slurm's own words."""
        job = self.status.job
        return job.expected_start if job else None


@dataclass(frozen=True)
class FailureGroup:
    """Runs that failed for the same cause."""

    cause: str  # for the user, with N in the place of numbers if those differ
    runs: list[RunFolder]  # the runs that failed this way
    common: dict[str, Any]  # config values that all of these runs have, and some others do not


@dataclass(frozen=True)
class WarningGroup:
    """Runs that have the same kind of warning."""

    first: RunWarning  # the first run's warning, as an example
    runs: list[RunFolder]  # every run that has one of that kind


def survey(runs: Sequence[RunFolder]) -> list[Overview]:
    """Look up the runs' states, and return their overviews. Skips damaged runs with a notice."""
    return of(Observer(skips_damaged=True).look(runs))


def of(statuses: Sequence[Status]) -> list[Overview]:
    """Return the overviews of runs whose states are known. Skips damaged runs with a notice."""
    differing, found = _differing([status.run for status in statuses]), []
    for status in statuses:
        run = status.run
        try:
            latest = metrics.latest(run.metrics_file) if status.attempt else metrics.Latest()
            step = _step(status, latest)
        except OSError as error:
            warn_skipped(run.id, error)
        else:
            left_s, warnings = _time_left_s(status, latest), current_warnings(status)
            keys, values = differing[run], latest.exact_values
            has_nan, slow = latest.has_nan, _with_slow_ranks(status)
            found.append(Overview(status, keys, step, values, left_s, warnings, has_nan, slow))
    return found


def current_warnings(status: Status) -> list[RunWarning]:
    """Return the latest warning of each kind. A failed save counts only in the last attempt."""
    if not status.attempt:
        return []
    latest = {
        warning.kind: warning
        for warning in status.run.warnings.read()
        if warning.kind != "cannot_save" or warning.attempt == status.attempt.number
    }
    if (spares := latest.get("spare_nodes")) and _was_requeued_since(status, spares.attempt):
        del latest["spare_nodes"]  # the run has its spares back
    return list(latest.values())


def _was_requeued_since(status: Status, attempt: int) -> bool:
    assert status.attempt
    if status.state == "queued":
        return True
    with suppress(UsageError):
        return status.run.attempt(attempt).allocation != status.attempt.allocation
    return False


def warning_groups(overviews: Sequence[Overview]) -> list[WarningGroup]:
    """Group the runs by the kinds of their warnings."""
    by_kind: dict[str, WarningGroup] = {}
    for each in overviews:
        for warning in each.warnings:
            by_kind.setdefault(warning.kind, WarningGroup(warning, [])).runs.append(each.run)
    return list(by_kind.values())


def failure_groups(overviews: Sequence[Overview]) -> list[FailureGroup]:
    """Group the failed runs by cause, the largest group first."""
    by_cause: dict[str, list[Overview]] = {}
    for each in overviews:
        if each.status.state == "failed" and (failure := each.status.failure):
            # Sizes, addresses and job ids differ among runs that fail alike.
            by_cause.setdefault(_NUMBERS.sub("N", _cause(failure)), []).append(each)
    groups = []
    for pattern, (first, *others) in by_cause.items():
        causes = {_cause(each.status.failure) for each in (first, *others) if each.status.failure}
        common = {
            key: value
            for key, value in first.differing.items()
            if all(other.differing.get(key, _UNSET) == value for other in others)
        }
        runs = [each.run for each in (first, *others)]
        groups.append(FailureGroup(causes.pop() if len(causes) == 1 else pattern, runs, common))
    return sorted(groups, key=lambda group: -len(group.runs))


def _step(status: Status, latest: metrics.Latest) -> int:
    """Return the furthest step that was logged or saved."""
    if not status.attempt:
        return 0
    if saved_step := status.run.checkpoints.last_step():
        return max(latest.step, saved_step)
    # Its steps may be read from its output, or `clean --all` may have taken its checkpoints.
    pace = status.run.pace(status.attempt.number)
    return max(latest.step, pace.step if pace else 0)


def _with_slow_ranks(status: Status) -> Measured | None:
    """Return a running attempt whose ranks wait for some of their number, with what it used."""
    attempt = status.own_attempt
    if status.state != "running" or not attempt or len(attempt.ranks) < 2:
        return None
    use = status.run.resource_use(attempt.number)
    return Measured(attempt, use) if use and use.slow_ranks else None


def _cause(failure: Failure) -> str:
    """Return a short text for a failure, by which runs are grouped."""
    if failure.cause in ("exception", "exit", "signal", "device"):
        line = failure.first_line
        return line if len(line) <= 120 else f"{line[:120]}..."
    return failure.cause.replace("_", " ")


def _differing(runs: Sequence[RunFolder]) -> dict[RunFolder, dict[str, Any]]:
    """Return for each run its values of the keys that vary among the runs of its name.

    Where neither those keys nor a fork's parent tell the runs apart, the command is added.
    """
    sweeps: dict[str, list[RunFolder]] = {}
    for run in runs:
        sweeps.setdefault(run.identity.name, []).append(run)
    found: dict[RunFolder, dict[str, Any]] = {}
    for sweep in sweeps.values():
        first = sweep[0].identity.keys
        varied = sorted(
            {
                key
                for run in sweep
                for key in first | run.identity.keys
                if _value(first, key) != _value(run.identity.keys, key)
            }
        )
        shown = [
            {k: run.identity.keys[k] for k in varied if k in run.identity.keys} for run in sweep
        ]
        commands = {tuple(run.identity.command) for run in sweep}
        told_apart = {
            repr(each) for each in zip(shown, (r.identity.parent for r in sweep), strict=True)
        }
        if len(told_apart) < len(sweep) and len(commands) > 1:
            for run, keys in zip(sweep, shown, strict=True):
                keys["command"] = " ".join(run.identity.command)
        found |= dict(zip(sweep, shown, strict=True))
    return found


def _value(keys: dict[str, Any], key: str) -> Any:
    """Return a key's value, or its default. A Hydra job stores only its overrides."""
    return keys.get(key, DEFAULTS.get(key, _UNSET))


def _time_left_s(status: Status, latest: metrics.Latest) -> float | None:
    """Estimate how long a running run still needs, from its pace in this attempt."""
    attempt = status.own_attempt
    if status.state != "running" or not attempt:
        return None
    pace = status.run.pace(attempt.number)
    if not pace:
        return None
    step, took_s = pace.step, pace.seconds
    if latest.step > step and latest.time > pace.began:
        step, took_s = latest.step, latest.time - pace.began
    if pace.total is None or step <= pace.first_step:
        return None
    return max(0, pace.total - step) * took_s / (step - pace.first_step)
