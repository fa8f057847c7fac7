"""`hpcseq resume`"""

from argparse import Namespace

from hpcseq.cli.following import launch
from hpcseq.config.compose import Composer
from hpcseq.config.overrides import Amendment
from hpcseq.config.request import Request
from hpcseq.monitor import lookup
from hpcseq.runs.root import Root


def main(args: Namespace) -> int:
    # A run's name may hold a `=` too.
    names = [word for word in args.words if "=" not in word] or args.words[:1]
    overrides = [word for word in args.words if word not in names]
    amendment = Amendment(overrides, Composer(args.config_dir))
    requests = []
    # In the order of their making, which puts a run before those that come after it.
    for run in sorted(lookup.find(Root.default(), names), key=lambda run: run.identity.created):
        config = amendment.applied_to(run.config())
        config.root = str(run.dir.parent)  # it may have been moved
        requests.append(Request(config, run.identity.command, run.identity.cwd, known_id=run.id))
    return launch(requests, args, keep_code=not args.new_code)
