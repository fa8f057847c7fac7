"""Reading the curves, the log and the explanation of the selected run."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from hpcseq.display import explain, output
from hpcseq.monitor import curves
from hpcseq.monitor.status import Status
from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder

_TAIL_BYTES, _TAIL_LINES, _LINE_LENGTH = 1 << 16, 200, 1000


@dataclass(frozen=True)
class Details:
    run: RunFolder | None = None
    by_metric: dict[str, curves.Curve] = field(default_factory=dict)
    is_behind: bool = False  # there may be more of its metrics to read
    title: str = ""
    text: str = ""
    is_explanation: bool = False


class Reader:
    """Reads one run's details again and again, taking in only the metrics that are new."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._curves = curves.Curves(run.metrics_file)
        self._explained: Status | None = None
        self._explanation = ""

    def read(self, status: Status, rank: int, explains: bool) -> Details:
        is_behind = self._curves.read_chunk()
        found = self._curves.by_name
        # Copies, since the screen draws them while this thread reads more.
        copies = {n: replace(found[n], points=found[n].points[:]) for n in curves.loss_first(found)}
        title, text = ("why", self._explain(status)) if explains else _log(status, rank)
        return Details(self.run, copies, is_behind, title, text, explains)

    def _explain(self, status: Status) -> str:
        if status != self._explained:
            self._explanation, self._explained = explain.explanation(status), status
        return self._explanation


def _log(status: Status, rank: int) -> tuple[str, str]:
    if not (attempt := status.attempt):
        return "log", "no rank has started"
    title = f"log of rank {rank} of {max(len(attempt.ranks), 1)}, attempt {attempt.number}"
    return title, _tail(status.run.log_file(attempt.number, rank)) or "no output"


def _tail(path: Path) -> str:
    try:
        with files.open_to_read(path) as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = log.read(_TAIL_BYTES).decode(errors="replace")
    except FileNotFoundError:
        return ""
    # A progress bar redraws its line after each carriage return.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")]
    return output.printable("\n".join(line[:_LINE_LENGTH] for line in lines[-_TAIL_LINES:]))
