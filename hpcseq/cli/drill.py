"""`hpcseq drill`"""

import shutil
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence

import msgspec

from hpcseq.api import prepare
from hpcseq.cli.following import cancelling_on_interrupt
from hpcseq.config import sweep
from hpcseq.config.compose import Composer
from hpcseq.config.request import Request
from hpcseq.console import notice
from hpcseq.display import explain, output
from hpcseq.display.progress import Progress
from hpcseq.drill import schedule
from hpcseq.drill.comparison import Comparison, compare
from hpcseq.errors import UsageError
from hpcseq.launch import control, submit
from hpcseq.monitor.status import Status
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root

_MAX_FAULTS = 1000


class FaultReport(msgspec.Struct):
    fault: str
    rank: int
    attempt: int
    step: int | None
    steps_lost: int | None


class Report(msgspec.Struct):
    survived: bool
    faults: list[FaultReport]
    faults_missed: int
    steps_lost: int | None
    seconds_lost: float
    comparison: Comparison
    dir: str | None  # where both runs are kept, if the drill failed


def main(args: Namespace) -> int:
    if not 1 <= args.faults <= _MAX_FAULTS:
        raise UsageError(f"--faults {args.faults} is out of range; use 1 to {_MAX_FAULTS}")
    composer = Composer(args.config_dir)
    asked = sweep.one_request(args.overrides, args.command, composer)
    prepare([asked])
    root = Root.of(asked.config)
    scratch = root.new_scratch_root("drill")
    requests = schedule.twins(asked, scratch, args.faults)
    calm, disturbed = map(RunFolder.of, requests)
    with cancelling_on_interrupt([calm, disturbed]):
        scratch.share_cache_of(root)
        baseline = schedule.Baseline(calm)
        if not _completes(requests[0], baseline.watch):
            notice("the run fails with no fault dealt; mend that first")
            return 1
        saboteur = schedule.Saboteur(disturbed, baseline, args.faults, args.seed)
        report = _report(saboteur, _completes(requests[1], saboteur.watch))
        if report.survived:
            shutil.rmtree(scratch.dir, ignore_errors=True)
        if args.json:
            output.print_json(msgspec.to_builtins(report))
        else:
            _print(report)
        return 0 if report.survived else 1
    return 1


def _completes(request: Request, watch: Callable[[Sequence[Status]], None]) -> bool:
    run = RunFolder.of(request)
    progress = Progress([run], sys.stderr, with_output=False)

    def show(statuses: Sequence[Status]) -> None:
        watch(statuses)
        progress.show(statuses)

    submit.submit([request])
    with progress:
        [status] = control.wait([run], show)
    if status.state != "completed":
        print(f"\n{explain.explanation(status, with_advice=False)}\n", file=sys.stderr)
    return status.state == "completed"


def _report(saboteur: schedule.Saboteur, completed: bool) -> Report:
    calm, run = saboteur.baseline.run, saboteur.run
    faults = list(_felt(run, saboteur.dealt))
    losses = [fault.steps_lost for fault in faults if fault.steps_lost is not None]
    missed, comparison = saboteur.count - len(faults), compare(calm, run)
    survived = completed and bool(faults) and not comparison.diverges
    seconds = round(schedule.duration_s(run) - schedule.duration_s(calm), 1)
    kept_in = None if survived else str(run.dir.parent)
    steps = sum(losses) if losses else schedule.repeated_steps(run)
    return Report(survived, faults, missed, steps, seconds, comparison, kept_in)


def _felt(run: RunFolder, dealt: Sequence[schedule.Dealt]) -> Iterator[FaultReport]:
    attempts = {attempt.number: attempt for attempt in run.attempts()}
    for blow in dealt:
        if failure := attempts[blow.attempt].failure:
            following, lost = attempts.get(blow.attempt + 1), None
            if following and failure.step is not None:
                lost = failure.step - following.from_step
            yield FaultReport(blow.fault.name, blow.rank, blow.attempt, failure.step, lost)


def _print(report: Report) -> None:
    rows = [
        ["-" if cell is None else cell for cell in msgspec.structs.astuple(f)]
        for f in report.faults
    ]
    output.print_table([("FAULT", "RANK", "ATTEMPT", "STEP", "STEPS LOST"), *rows])
    if report.faults_missed:
        print(f"{output.counted(report.faults_missed, 'fault')} missed: the run ended first")
    steps = "unknown, since none were logged" if report.steps_lost is None else report.steps_lost
    print(f"\nsteps lost    {steps}\nseconds lost  {report.seconds_lost}")
    print(f"metrics       {_metrics_verdict(report.comparison)}")
    print(f"weights       {_weights_verdict(report.comparison)}\n")
    if report.survived and (report.comparison.steps_compared or report.comparison.weights_compared):
        print("The run survived.")
    elif report.survived:
        print("The run finished, but left nothing to show whether its result is the same.")
    elif report.faults:
        print(f"The run did not survive unchanged. Both runs are in {report.dir}")
    else:
        print("Nothing was tested. Drill a longer run that keeps its files in $HPCSEQ_RUN_DIR.")


def _metrics_verdict(found: Comparison) -> str:
    if found.metrics_diverge_at is not None:
        names = output.printable(", ".join(found.differing_metrics))
        return f"diverge at step {found.metrics_diverge_at} ({names})"
    if found.steps_compared:
        return f"identical at all {found.steps_compared} logged steps"
    return "not compared: nothing was logged to $HPCSEQ_RUN_DIR/metrics.jsonl"


def _weights_verdict(found: Comparison) -> str:
    if found.weights_diverge_at is not None:
        return f"diverge by the checkpoint of step {found.weights_diverge_at}"
    if found.differing_files:
        return f"differ in {output.printable(', '.join(found.differing_files))}"
    if found.weights_compared:
        return f"identical in {output.counted(found.weights_compared, 'file')}"
    return "not compared: none were saved in $HPCSEQ_RUN_DIR"
