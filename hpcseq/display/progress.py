"""What a waiting command shows: bars on a terminal, plain lines elsewhere."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

from hpcseq.display import output
from hpcseq.display.events import EventFeed
from hpcseq.monitor.status import Status
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.metrics import MetricsReader

if TYPE_CHECKING:
    import rich.progress


class Progress:
    """Tells of attempts as they start and end, and of rank 0's output or else its steps."""

    def __init__(self, runs: Sequence[RunFolder], stream: TextIO, with_output: bool) -> None:
        self._stream = stream
        self._stories = {run: EventFeed(run, with_output) for run in runs}
        self._bars: rich.progress.Progress | None = None
        self._tasks: dict[RunFolder, rich.progress.TaskID] = {}

    def __enter__(self) -> None:
        if self._stream.isatty():
            self._bars, self._tasks = _bars(self._stream), {}
            self._bars.start()

    def __exit__(self, *_: object) -> None:
        if self._bars:
            self._bars.stop()

    def show(self, statuses: Sequence[Status]) -> None:
        for status in statuses:
            story = self._stories[status.run]
            text = "".join(story.news(status, with_steps=self._bars is None))
            if self._bars is None:
                print(text, end="", file=self._stream, flush=True)
            else:
                self._draw(self._bars, status, story.metrics, text)

    def _draw(
        self, bars: "rich.progress.Progress", status: Status, metrics: MetricsReader, text: str
    ) -> None:
        from rich.text import Text

        run = status.run
        if text:
            bars.console.print(Text.from_ansi(text.removesuffix("\n")), soft_wrap=True)
        if status.state == "running":
            if run not in self._tasks:
                total = None if run.identity.command else run.config().train.steps
                self._tasks[run] = bars.add_task(run.id, total=total, metrics="")
            headline = {key: value for key, value in metrics.latest.values.items() if key == "loss"}
            bars.update(
                self._tasks[run],
                completed=metrics.latest.step,
                metrics=output.metrics_text(headline),
            )
        elif run in self._tasks:
            bars.remove_task(self._tasks.pop(run))


def _bars(stream: TextIO) -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[metrics]}"),
        console=Console(file=stream),
        transient=True,
    )
