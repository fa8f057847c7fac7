"""`hpcseq status`"""

from argparse import Namespace

from hpcseq.console import notice
from hpcseq.display import table
from hpcseq.monitor import filters, lookup, overview
from hpcseq.runs.root import Root


def main(args: Namespace) -> int:
    root, conditions = Root.default(), [filters.Condition.of(text) for text in args.where]
    everything = overview.survey(lookup.select(root, args.runs))
    shown = filters.matching(everything, conditions)
    shown = [each for each in shown if not args.state or each.status.state in args.state]
    if args.sort:
        filters.check_known(args.sort, everything)
        shown = filters.ordered(shown, args.sort, args.reverse)
    elif args.reverse:
        shown.reverse()
    if args.json:
        table.print_json(shown)
    elif args.csv:
        table.print_csv(shown)
    elif shown:
        table.print_table(shown)
    elif everything:
        notice(f"none of the {len(everything):,} runs matches")
    else:
        notice(f"no runs in {root.dir}; start one with `hpcseq run`, or set HPCSEQ_ROOT")
    return 0
