"""A drill's report, as text or JSON."""

import msgspec

from hpcseq.display import output
from hpcseq.drill.comparison import Comparison
from hpcseq.drill.report import Report


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        output.print_json(msgspec.to_builtins(report))
        return
    rows = [
        ["-" if cell is None else cell for cell in msgspec.structs.astuple(fault)]
        for fault in report.faults
    ]
    output.print_table([("FAULT", "RANK", "ATTEMPT", "STEP", "STEPS LOST"), *rows])
    if report.faults_missed:
        print(f"{output.counted(report.faults_missed, 'fault')} missed: the run ended first")
    steps = "unknown, since none were logged" if report.steps_lost is None else report.steps_lost
    print(f"\nsteps lost    {steps}")
    print(f"seconds lost  {report.seconds_lost}")
    print(f"metrics       {_metrics_verdict(report.comparison)}")
    print(f"weights       {_weights_verdict(report.comparison)}")
    print(f"\n{_verdict(report)}")


def _verdict(report: Report) -> str:
    if report.survived and (report.comparison.steps_compared or report.comparison.weights_compared):
        return "The run survived."
    if report.survived:
        return "The run finished, but left nothing to show whether its result is the same."
    if report.faults:
        return f"The run did not survive unchanged. Both runs are in {report.dir}"
    return "Nothing was tested. Drill a longer run that keeps its files in $HPCSEQ_RUN_DIR."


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
