"""`hpcseq run`"""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

from hpcseq import api, backends
from hpcseq.cli.following import launch
from hpcseq.config import frozen, sweep
from hpcseq.config.compose import Composer
from hpcseq.config.request import Request
from hpcseq.display import output
from hpcseq.launch import chains, submit
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root


def main(args: Namespace) -> int:
    composer = Composer(args.config_dir)
    requests = sweep.requests(args.overrides, args.command, composer, multirun=args.multirun)
    requests = chains.with_parent_ids(requests)
    if args.dry_run:
        _check_data(requests)
        _print_plan(requests, args.json)
        return 0
    return launch(requests, args)


def _check_data(requests: Sequence[Request]) -> None:
    from hpcseq.seq import corpus

    for config in api.corpora(requests):
        corpus.check(config.data)


def _print_plan(requests: Sequence[Request], as_json: bool) -> None:
    api.notify_of_cuts(requests)
    plans = []
    for group in submit.groups(requests):
        config, script = group[0].config, None
        if not config.cluster.is_local:
            script = backends.of_config(config).script(
                config, Root.of(group[0].config).new_batch(), len(group)
            )
        for request in group:
            run = RunFolder.of(request)
            plan = {"id": run.id, "name": request.config.name, "dir": str(run.dir)}
            plans.append(plan | {"config": asdict(request.config), "script": script})
            if not as_json:
                command = f"# command: {request.command}\n" if request.command else ""
                print(f"# {run.id}\n{command}{frozen.dump(request.config)}")
        if not as_json:
            print(script or "# cluster=local needs no sbatch script")
    if as_json:
        output.print_json(plans)
