"""What a command prints once the runs that it waited for have ended."""

import sys
from collections.abc import Sequence

from hpcseq.console import notice
from hpcseq.display import explain, table
from hpcseq.monitor.status import Status

_MAX_EXPLAINED = 3


def print_ends(statuses: Sequence[Status], as_json: bool) -> None:
    """Explain the first few failures on standard error, and then print the table of the runs."""
    statuses = _without_deleted(statuses)
    failed = [status for status in statuses if status.state == "failed"]
    for status in failed[:_MAX_EXPLAINED]:
        print(f"\n{explain.explanation(status)}\n", file=sys.stderr, flush=True)
    if len(failed) > _MAX_EXPLAINED:
        notice(f"{len(failed) - _MAX_EXPLAINED} more failed; see `hpcseq why RUN`")
    table.print_briefly(statuses, as_json)


def print_cancelled(statuses: Sequence[Status]) -> None:
    """Print the table of the runs, and explain no failure."""
    table.print_briefly(_without_deleted(statuses), as_json=False)


def _without_deleted(statuses: Sequence[Status]) -> list[Status]:
    """Return the statuses whose runs still have their records, and report the others."""
    left = [status for status in statuses if status.submission and status.run.exists]
    if deleted := {status.run.id for status in statuses} - {status.run.id for status in left}:
        others = f" and of {len(deleted) - 1:,} more" if len(deleted) > 1 else ""
        notice(f"the records of {min(deleted)}{others} were deleted, which ends a run")
    return left
