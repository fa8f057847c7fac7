"""`hpcseq why`: explain what ended each attempt."""

from argparse import Namespace

from hpcseq.api import queries
from hpcseq.display import explain


def main(args: Namespace) -> int:
    [status] = queries.statuses([queries.find_one(args.run)])
    if args.json:
        explain.print_json(status)
    else:
        print(explain.explanation(status))
    return 0
