"""Copying a rank's output to a stream, through restarts if it is followed."""

import shutil
from collections.abc import Sequence
from typing import BinaryIO, Literal

from hpcseq.api import queries, waiting
from hpcseq.console import notice
from hpcseq.errors import UsageError
from hpcseq.monitor.status import Status
from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder

Outcome = Literal["copied", "not_started_yet", "never_started", "rank_not_started"]
_PAUSE_S = 0.1


def copy_log(
    run: RunFolder, stream: BinaryIO, *, rank: int, attempt: int | None, follow: bool
) -> Outcome:
    """Write the rank's output in an attempt, by default the latest, to the stream.

    With `follow`, continue until the run ends, and into later attempts unless one was named.
    """
    numbers = run.attempt_numbers()
    if attempt is not None and attempt not in numbers:
        raise UsageError(f"{run.id} has had {len(numbers)} attempts; choose one, counting from 1")
    if not numbers and not follow:
        [status] = queries.statuses([run])
        return "not_started_yet" if status.is_live else "never_started"
    first = attempt or max(numbers, default=1)
    rank_count = len(run.attempt(first).ranks) if numbers else 0  # 0 until the ranks have started
    if rank < 0 or 0 < rank_count <= rank:
        raise UsageError(f"there is no rank {rank}; choose from 0 to {max(rank_count, 1) - 1}")
    offsets: dict[int, int] = {}  # how much of each attempt's log has been copied

    def copy_new(_: Sequence[Status] = ()) -> None:
        last = max(run.attempt_numbers(), default=0) if follow and not attempt else first
        for number in range(max(offsets, default=first), last + 1):
            path = run.log_file(number, rank)
            if not files.exists(path):
                continue
            if offsets and number not in offsets:
                notice(f"attempt {number}")
            with path.open("rb") as log:
                log.seek(offsets.get(number, 0))
                shutil.copyfileobj(log, stream)
                offsets[number] = log.tell()
            stream.flush()

    if follow:
        waiting.wait([run], copy_new, longest_pause_s=_PAUSE_S)
    copy_new()
    return "copied" if offsets else "rank_not_started"
