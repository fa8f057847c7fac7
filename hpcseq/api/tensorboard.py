"""Exporting runs' metrics as TensorBoard's event files, with every point."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from hpcseq.errors import UsageError
from hpcseq.monitor import curves
from hpcseq.runs import files, metrics
from hpcseq.runs.folder import RunFolder

_SUFFIX = ".hpcseq"  # tells our files from any that the user's program wrote


def check_installed() -> None:
    if not find_spec("tensorboardX"):
        raise UsageError("--tensorboard needs tensorboardX; run `pip install tensorboardX`")


def export(runs: Sequence[RunFolder], folder: Path) -> int:
    """Write a folder for each run that has metrics, and return how many there are."""
    runs = [run for run in runs if files.exists(run.metrics_file)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for run in runs:
            _replace_events(run, folder / run.id)
    except OSError as error:
        fix = "give --tensorboard another folder"
        raise UsageError(f"cannot write to {folder} ({error.strerror}); {fix}") from None
    return len(runs)


def _replace_events(run: RunFolder, folder: Path) -> None:
    """Write the run's event file atomically, and remove those of earlier exports."""
    folder.mkdir(exist_ok=True)
    earlier = set(folder.glob(f"events.out.tfevents.*{_SUFFIX}"))
    with TemporaryDirectory(prefix=".", dir=folder) as drafts:
        _write_events(run, Path(drafts))
        [draft] = Path(drafts).iterdir()
        written = draft.replace(folder / draft.name)
    for path in earlier - {written}:
        path.unlink()


def _write_events(run: RunFolder, folder: Path) -> None:
    # SummaryWriter would start a thread and a queue for each run, and hide a full disk there.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event

    writer = EventsWriter(str(folder / "events"), _SUFFIX)
    try:
        for row in metrics.stream(run.metrics_file):
            logged = row.get("time")
            event = Event(step=row["step"])
            event.wall_time = logged if isinstance(logged, int | float) else 0
            for name, value in curves.numbers(row):
                event.summary.value.add(tag=name, simple_value=value)
            writer.write_event(event)
    finally:
        writer.close()
