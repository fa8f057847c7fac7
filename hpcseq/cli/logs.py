"""`hpcseq logs`"""

import shutil
import sys
from argparse import Namespace
from collections.abc import Sequence

from hpcseq.console import notice
from hpcseq.display import output
from hpcseq.errors import UsageError
from hpcseq.launch import control
from hpcseq.monitor import lookup
from hpcseq.monitor.status import Observer, Status
from hpcseq.runs import files
from hpcseq.runs.root import Root


def main(args: Namespace) -> int:
    run = lookup.find_one(Root.default(), args.run)
    numbers = run.attempt_numbers()
    if args.attempt is not None and args.attempt not in numbers:
        raise UsageError(f"{run.id} has had {len(numbers)} attempts; choose one, counting from 1")
    if not numbers and not args.follow:
        is_live = Observer().look([run])[0].is_live
        fix = "add -f to wait for it" if is_live else f"see `hpcseq why {output.handle(run)}`"
        notice(f"{run.id} has started no rank; {fix}")
        return 0
    first = args.attempt or max(numbers, default=1)
    ranks = len(run.attempt(first).ranks) if numbers else 0
    if args.rank < 0 or args.rank >= ranks > 0:
        raise UsageError(f"there is no rank {args.rank}; choose from 0 to {max(ranks, 1) - 1}")
    offsets: dict[int, int] = {}

    def print_new(_: Sequence[Status] = ()) -> None:
        last = max(run.attempt_numbers(), default=0) if args.follow and not args.attempt else first
        for attempt in range(max(offsets, default=first), last + 1):
            path = run.log_file(attempt, args.rank)
            if not files.exists(path):
                continue
            if offsets and attempt not in offsets:
                notice(f"attempt {attempt}")
            with path.open("rb") as log:
                log.seek(offsets.get(attempt, 0))
                shutil.copyfileobj(log, sys.stdout.buffer)
                offsets[attempt] = log.tell()
            sys.stdout.flush()

    if args.follow:
        control.wait([run], print_new)
    print_new()
    if not offsets:
        notice(f"rank {args.rank} was not started; see `hpcseq why {output.handle(run)}`")
    return 0
