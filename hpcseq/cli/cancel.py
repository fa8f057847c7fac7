"""`hpcseq cancel`"""

from argparse import Namespace

from hpcseq.cli import table
from hpcseq.cli.following import without_deleted
from hpcseq.launch import control, finding
from hpcseq.runs.root import Root


def main(args: Namespace) -> int:
    runs = finding.find(Root.default(), args.runs)
    control.cancel(runs)
    table.show_briefly(without_deleted(control.wait(runs)), as_json=False)
    return 0
