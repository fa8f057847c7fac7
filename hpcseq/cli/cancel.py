"""`hpcseq cancel`"""

from argparse import Namespace

from hpcseq.cli.following import without_deleted
from hpcseq.display import table
from hpcseq.launch import control
from hpcseq.monitor import lookup
from hpcseq.runs.root import Root


def main(args: Namespace) -> int:
    runs = lookup.find(Root.default(), args.runs)
    control.cancel(runs)
    table.show_briefly(without_deleted(control.wait(runs)), as_json=False)
    return 0
