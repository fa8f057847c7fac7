"""Starting runs from a command, and showing them until they end."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hpcseq import api
from hpcseq.config.request import Request
from hpcseq.console import notice
from hpcseq.display import explain, table
from hpcseq.display.progress import Progress
from hpcseq.launch import control, submit
from hpcseq.monitor.status import Observer, Status
from hpcseq.runs.folder import RunFolder

_MAX_EXPLAINED = 3
_PAUSE_S = 0.5  # a local run may need every core


def launch(requests: Sequence[Request], args: Namespace, keep_code: bool = False) -> int:
    """Submit, then follow the runs or show where they stand."""
    api.prepare(requests)
    runs = [RunFolder.of(request) for request in requests]
    is_local = all(request.config.cluster.is_local for request in requests)
    waits = args.wait or (is_local and not args.detach)
    progress = progress_of(runs, to_stderr=args.json)
    if waits:
        with cancelling_on_interrupt(runs):
            submit.submit(requests, keep_code=keep_code, fresh=args.fresh)
            return follow(runs, progress, args.json)
        return follow([run for run in runs if run.exists], progress, args.json) or 1
    submit.submit(requests, keep_code=keep_code, fresh=args.fresh)
    table.show_briefly(Observer().look(runs), args.json)
    return 0


@contextmanager
def cancelling_on_interrupt(runs: Sequence[RunFolder]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        control.cancel([run for run in runs if run.exists])  # first: a pipe's reader is dead too
        notice("cancelling; press Ctrl-C again to leave without waiting")


def progress_of(runs: Sequence[RunFolder], to_stderr: bool) -> Progress:
    return Progress(runs, sys.stderr if to_stderr else sys.stdout, with_output=len(runs) == 1)


def follow(runs: Sequence[RunFolder], progress: Progress, as_json: bool) -> int:
    """Show the runs until they end, and return the exit code that they earn."""
    with progress:
        statuses = control.wait(runs, progress.show, longest_pause_s=_PAUSE_S)
    has_completed = all(status.state == "completed" for status in statuses)
    statuses = without_deleted(statuses)
    failed = [status for status in statuses if status.state == "failed"]
    for status in failed[:_MAX_EXPLAINED]:
        print(f"\n{explain.explanation(status)}\n", file=sys.stderr, flush=True)
    if len(failed) > _MAX_EXPLAINED:
        notice(f"{len(failed) - _MAX_EXPLAINED} more failed; see `hpcseq why RUN`")
    table.show_briefly(statuses, as_json)
    return 0 if has_completed else 1


def without_deleted(statuses: Sequence[Status]) -> list[Status]:
    """Return the statuses whose runs still have their records, and tell of the others."""
    left = [status for status in statuses if status.submission and status.run.exists]
    if deleted := {status.run.id for status in statuses} - {status.run.id for status in left}:
        others = f" and of {len(deleted) - 1:,} more" if len(deleted) > 1 else ""
        notice(f"the records of {min(deleted)}{others} were deleted, which ends a run")
    return left
