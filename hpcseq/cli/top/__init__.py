"""`hpcseq top`: watch runs, their curves and their logs, in a full-screen app."""

import os
import sys
from argparse import Namespace

from hpcseq.api import queries
from hpcseq.cli.top.board import Board
from hpcseq.errors import UsageError
from hpcseq.runs.root import Root


def main(args: Namespace) -> int:
    if not (os.isatty(0) and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        raise UsageError("top needs a terminal; use `hpcseq status`, or connect with `ssh -t`")
    queries.find(args.runs)  # a wrong name gets its one line before the screen is taken
    from hpcseq.cli.top.app import Top

    app = Top(Board(Root.default(), args.runs))
    app.run()
    app.finish_actions()
    return app.return_code or 0
