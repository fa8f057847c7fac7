"""Runs that start after others."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from hpcseq.config.request import Request
from hpcseq.errors import UsageError
from hpcseq.launch.batches import Waits
from hpcseq.monitor import lookup
from hpcseq.monitor.status import Observer
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root

MAX_PARENTS = 1000


def with_parent_ids(requests: Sequence[Request]) -> list[Request]:
    """However a parent was named, its child is the same run."""

    @cache
    def ids(root: str, names: tuple[str, ...], own_name: str) -> list[str]:
        parents = lookup.find(Root(Path(root)), names)
        if outsider := next((run for run in parents if str(run.dir.parent) != root), None):
            raise UsageError(f"{outsider.dir} is not under {root}; give both runs one root")
        if own_name in names:
            raise UsageError(f"after={own_name} would name this run too; give it another name")
        if len(parents) > MAX_PARENTS:
            raise UsageError(f"a run may come after {MAX_PARENTS:,} others at most; name fewer")
        return sorted(run.id for run in parents)

    found = {}
    for request in requests:
        if names := tuple((config := request.config).parents):
            config = replace(config, after=ids(config.root, names, config.name))
            request = replace(request, config=config)
        found[config.root, request.id] = request
    return list(found.values())


def children(root: Root) -> dict[RunFolder, list[str]]:
    """The runs that come after others, each with its parents' ids."""
    found = {}
    for run in root.runs():
        with suppress(UsageError):
            if parents := run.identity.keys.get("after"):
                found[run] = parents
    return found


def awaited_by(request: Request) -> list[str]:
    """A run that has once started waits no more."""
    config = request.config
    has_started = config.parents and RunFolder.of(request).attempt_numbers()
    return [] if has_started else config.parents


def check(requests: Sequence[Request], fresh: bool = False) -> None:
    """Refuse a child that could never start, and a fresh start that would strand one."""
    ids = {request.id for request in requests}
    kinds = {}
    for request in requests:
        config = request.config
        parents = config.parents if fresh else awaited_by(request)
        kinds[config.root, config.cluster.is_local, tuple(parents)] = request
    for (*_, parent_ids), request in kinds.items():
        _waits(request, [parent for parent in parent_ids if parent not in ids])
    for root in {request.config.root for request in requests} if fresh else ():
        needy = [run for run, parents in children(Root(Path(root))).items() if ids & {*parents}]
        for child in Observer(skips_damaged=True).look(needy):
            if child.is_live:
                raise UsageError(
                    f"{child.run.id} is {child.state}, and comes after a run that --fresh would "
                    "move; cancel it first"
                )


def waits(request: Request) -> Waits:
    return _waits(request, awaited_by(request))


def _waits(request: Request, parent_ids: Sequence[str]) -> Waits:
    root, found = Root.of(request.config), Waits({}, [])
    for parent in Observer().look(list(map(root.run, parent_ids))):
        name = parent.run.id
        if not parent.run.exists:
            raise UsageError(f"{request.id} is to run after {name}, which is gone; run that again")
        if failure := parent.failure:
            reason = failure.first_line
            raise UsageError(
                f"{request.id} is to run after {name}, which did not complete ({reason}); "
                "resume that first"
            )
        assert parent.submission
        found.parents[name] = parent.submission.number
        if parent.is_live and parent.other_cluster and not request.config.cluster.is_local:
            raise UsageError(
                f"{name} is on the cluster {parent.other_cluster}; submit there, or let it end"
            )
        if parent.is_live and parent.job_id:
            found.dependency.append(f"afterok:{parent.job_id}")
        elif parent.is_live and not request.config.cluster.is_local:
            raise UsageError(f"Slurm cannot wait for {name}, which has no job; let it end first")
    return found
