"""`hpcseq logs`: print a rank's output."""

import sys
from argparse import Namespace

from hpcseq.api import logs, queries
from hpcseq.console import notice
from hpcseq.display import output


def main(args: Namespace) -> int:
    run = queries.find_one(args.run)
    outcome = logs.copy_log(
        run, sys.stdout.buffer, rank=args.rank, attempt=args.attempt, follow=args.follow
    )
    if outcome == "not_started_yet":
        notice(f"{run.id} has started no rank; add -f to wait for it")
    elif outcome == "never_started":
        notice(f"{run.id} has started no rank; see `hpcseq why {output.run_argument(run)}`")
    elif outcome == "rank_not_started":
        notice(f"rank {args.rank} was not started; see `hpcseq why {output.run_argument(run)}`")
    return 0
