"""`hpcseq drill`: rehearse faults on a run, and compare it with an undisturbed one."""

import sys
from argparse import Namespace

from hpcseq.api.drill import drill
from hpcseq.api.errors import Interrupted
from hpcseq.console import notice
from hpcseq.display import drill_report, explain
from hpcseq.display.progress import Progress


def main(args: Namespace) -> int:
    try:
        with Progress(sys.stderr, with_output=False) as progress:
            status, report = drill(
                args.overrides,
                args.command,
                args.config_dir,
                fault_count=args.faults,
                seed=args.seed,
                progress_of=progress.watching,
            )
    except Interrupted:
        return 1
    if status.state != "completed":
        print(f"\n{explain.explanation(status, with_advice=False)}\n", file=sys.stderr)
    if not report:
        notice("the run fails with no fault dealt; fix that first")
        return 1
    drill_report.print_report(report, args.json)
    return 0 if report.survived else 1
