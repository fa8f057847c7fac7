"""`hpcseq wait`"""

from argparse import Namespace

from hpcseq.cli.following import follow, progress_of
from hpcseq.monitor import lookup
from hpcseq.runs.root import Root


def main(args: Namespace) -> int:
    runs = lookup.find(Root.default(), args.runs)
    return follow(runs, progress_of(runs, to_stderr=False), as_json=False)
