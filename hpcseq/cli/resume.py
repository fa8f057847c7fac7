"""`hpcseq resume`: submit failed or cancelled runs again."""

from argparse import Namespace

from hpcseq.api import launching, queries
from hpcseq.cli.run import start


def main(args: Namespace) -> int:
    # A run's name may hold a `=` too, so the first word is a name if no other is.
    names = [word for word in args.words if "=" not in word] or args.words[:1]
    overrides = [word for word in args.words if word not in names]
    requests = launching.resume_requests(queries.find(names), overrides, args.config_dir)
    return start(launching.prepare(requests, keep_code=not args.new_code), args)
