"""Submitting what is missing of the requested runs, and nothing twice."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from hpcseq.backends.local import machine
from hpcseq.backends.slurm import commands, sbatch
from hpcseq.backends.slurm.throttle import Throttle
from hpcseq.config.request import Request
from hpcseq.console import notice
from hpcseq.errors import UsageError
from hpcseq.launch import batches, chains, orphans
from hpcseq.launch.batches import Order
from hpcseq.launch.snapshot import Snapshots
from hpcseq.monitor.status import Observer, Status
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import NOBODY
from hpcseq.runs.root import Root

_RIVAL_POLL_S = 0.5
_STOPPING_S, _STOPPING_POLL_S = 120, 1
_MAX_NAMED = 3


def groups(requests: Sequence[Request]) -> list[list[Request]]:
    """Requests that can share one job array, or one local queue."""
    grouped: dict[str, list[Request]] = {}
    for request in requests:
        config, cluster = request.config, request.config.cluster
        shape = None if cluster.is_local else (sbatch.options(config), cluster.setup)
        key = (config.root, chains.awaited_by(request), cluster.max_parallel, shape)
        grouped.setdefault(repr(key), []).append(request)
    return list(grouped.values())


def check(requests: Sequence[Request]) -> None:
    """Refuse what could not run, before anything is written."""
    for group in groups(requests):
        Root.of(group[0].config).check_writable()
        if not group[0].config.cluster.is_local:
            sbatch.check(sbatch.options(group[0].config))
    chains.check(requests)
    for request in requests:
        if request.config.cluster.is_local:
            machine.fit(request.config.resources)
    for request in {(r.cwd, *r.command[:1], repr(r.config.cluster)): r for r in requests}.values():
        _check_program(request)


def submit(
    requests: Sequence[Request],
    *,
    keep_code: bool = False,
    fresh: bool = False,
    snapshots: Snapshots | None = None,
) -> None:
    """Start the checked requests that are new or stopped, and say where the others stand."""
    snapshots = snapshots or Snapshots()
    if new := [request for request in requests if not RunFolder.of(request).exists]:
        orphans.end(new)
    known = _look_once_stopped(requests)
    if fresh:
        # These may refuse, and then nothing should have moved.
        chains.check(requests, fresh=True)
        snapshots.read_all(requests)
        _set_aside(list(known.values()))
        orphans.end([request for request in requests if RunFolder.of(request) in known])
        known = {}
    remarks: dict[str, list[str]] = {}
    orders = []
    for request in requests:
        order, remark = _order(request, known.get(RunFolder.of(request)), snapshots, keep_code)
        orders += [order] if order else []
        remarks.setdefault(remark, []).append(request.id)
    for remark, ids in remarks.items():
        for subject in ids if len(ids) <= _MAX_NAMED else [f"each of {len(ids):,} runs"]:
            if remark:
                notice(f"{subject} {remark}")
    while orders := _submit_all(orders, snapshots):
        time.sleep(_RIVAL_POLL_S)
        known = _look([order.request for order in orders])
        again = (_order_again(order, known.get(RunFolder.of(order.request))) for order in orders)
        orders = [order for order in again if order]


def _look_once_stopped(requests: Sequence[Request]) -> dict[RunFolder, Status]:
    """Wait for runs that are stopping. Just after `scancel`, a run still counts as running."""
    known = _look(requests)
    deadline = time.monotonic() + _STOPPING_S
    if stopping := [run for run in known if known[run].is_stopping()]:
        others = f" and {len(stopping) - 1:,} more" if len(stopping) > 1 else ""
        notice(f"waiting for {stopping[0].id}{others} to stop")
    while stopping:
        if time.monotonic() > deadline:
            raise UsageError(
                f"{stopping[0].id} has not stopped yet; try again after `hpcseq cancel` returns"
            )
        time.sleep(_STOPPING_POLL_S)
        known = _look(requests)
        stopping = [run for run in stopping if run in known and known[run].is_stopping()]
    return known


def _look(requests: Sequence[Request]) -> dict[RunFolder, Status]:
    runs = list(map(RunFolder.of, requests))
    if blocked := next((run for run in runs if run.is_foreign), None):
        raise UsageError(f"{blocked.dir} is in the way, and holds no run; move it elsewhere")
    statuses = {status.run: status for status in Observer().look([r for r in runs if r.exists])}
    # Write down what became of batches whose submitter did not, so that no late job can differ.
    said = {s.batch: s.handover for s in statuses.values() if s.submission and s.handover}
    if [batch for batch, handover in said.items() if batch.hand_over(handover) != handover]:
        return _look(requests)
    return statuses


def _order(
    request: Request, status: Status | None, snapshots: Snapshots, keep_code: bool
) -> tuple[Order | None, str]:
    """What to submit for the request, if anything, and what to tell the user of it."""
    last = status.submission if status else None
    old = last.code if last else None
    has_changed = old is not None and snapshots.has_changed(request, old)
    if status and last and status.is_live and not status.handover:
        return Order(request, last.number, snapshots.code_of(request)), ""  # should its rival fail
    if status and (status.is_live or status.state == "completed"):
        changed = ", with code that has changed since; `hpcseq run --fresh` starts it anew"
        return None, f"is already {status.state}{changed * has_changed}"
    if status:
        status.run.checkpoints.refuse_newer()
    number = last.number + 1 if last else 1
    if old and keep_code and request.config.snapshot:
        remark = "goes on with its old code; --new-code would take today's"
        return Order(request, number, old), remark * has_changed
    remark = "goes on with the code as it is now"
    return Order(request, number, snapshots.code_of(request)), remark * has_changed


def _order_again(order: Order, status: Status | None) -> Order | None:
    """Another submitter had claimed the run. It is ours again only if that one came to nothing."""
    number = status.submission.number if status and status.submission else 0
    if not status or number < order.number or status.handover == NOBODY:
        return order._replace(number=number + 1)
    return order._replace(number=number) if status.is_live and not status.handover else None


def _set_aside(statuses: Sequence[Status]) -> None:
    if live := [status for status in statuses if status.is_live]:
        raise UsageError(f"{live[0].run.id} is {live[0].state}; cancel it before starting afresh")
    moved = {status.run.id: Root.holding(status.run).set_aside(status.run) for status in statuses}
    if len(moved) > _MAX_NAMED:
        notice(f"the {len(moved):,} old runs are now in {next(iter(moved.values())).parent}")
    for run_id in moved if len(moved) <= _MAX_NAMED else ():
        notice(f"the old {run_id} is now {moved[run_id]}")


def _submit_all(orders: Sequence[Order], snapshots: Snapshots) -> list[Order]:
    """Return the orders whose runs another submitter has claimed."""
    left = {RunFolder.of(order.request): order for order in orders}
    throttle, array_size = Throttle(), 0
    for group in groups([order.request for order in orders]):
        config, waiting = group[0].config, [left[RunFolder.of(request)] for request in group]
        try:
            while waiting:
                size = len(waiting)
                if size > 1 and not config.cluster.is_local:
                    array_size = array_size or commands.max_array_size()
                    size = min(size, array_size)
                try:
                    for run in _submit_batch(waiting[:size], throttle, snapshots):
                        del left[run]
                    del waiting[:size]
                except commands.SlurmError as error:
                    if not error.is_over_limit or size == 1:
                        raise sbatch.refusal(error, sbatch.options(config)) from None
                    array_size = size // 2  # a part may still fit
        except UsageError as error:
            if len(left) == len(orders):
                raise
            done = f"{len(orders) - len(left):,} of {len(orders):,} runs were submitted"
            raise UsageError(f"{error} ({done}, and the same command submits the rest)") from None
    return list(left.values())


def _submit_batch(
    orders: Sequence[Order], throttle: Throttle, snapshots: Snapshots
) -> list[RunFolder]:
    request = orders[0].request
    waits, limit = chains.waits(request), request.config.cluster.max_parallel
    waits.dependency.extend(throttle.dependency(limit, len(orders)))
    runs, handover = batches.submit(Root.of(request.config), orders, waits, snapshots)
    if handover.job:
        throttle.add(limit, len(orders), handover.job)
    return runs


def _check_program(request: Request) -> None:
    if not Path(request.cwd).is_dir():
        raise UsageError(f"{request.id} starts in {request.cwd}, which is gone; put it back")
    cluster = request.config.cluster
    if not request.command or cluster.setup or cluster.prefix or "PATH" in cluster.env:
        return
    program = request.command[0]
    path = str(Path(request.cwd, program)) if "/" in program else program
    if not shutil.which(path):
        is_script = program.endswith(".py") and Path(request.cwd, program).is_file()
        fix = f"write `-- python {program}`" if is_script else "check its name, and that it may run"
        raise UsageError(f"cannot find a program {program!r}; {fix}")
