"""Finding where two runs that should be identical first differ, in metrics and in weights."""

import os
from collections.abc import Container, Iterator
from functools import cache
from pathlib import Path

from msgspec import Struct

from hpcseq.drill import tensor_files
from hpcseq.drill.tensor_files import SHARDS_INDEX, leaves
from hpcseq.runs import files, metrics
from hpcseq.runs.checkpoints import LOOP_FILE, OBJECTS_FILE, SHARDS_DIR, RankIndex, rank_file
from hpcseq.runs.folder import RunFolder

_TIMINGS = ("_runtime", "_per_second", "_preparation_time")  # as Hugging Face names them
# Lightning keeps its progress and its files' paths there, which differ after a restart.
_LIGHTNING_BOOKKEEPING = ("loops", "callbacks")
# Hugging Face's settings and generators, and Lightning's folder for each attempt.
_NOT_WEIGHTS = ("training_args.bin", "rng_state*.pth", "version_[0-9]*")


class Comparison(Struct):
    steps_compared: int
    metrics_diverge_at: int | None
    differing_metrics: list[str]  # at that step
    weights_compared: int  # checkpoints of the same step, and files of weights in the run's folder
    weights_diverge_at: int | None
    differing_files: list[str]

    @property
    def diverges(self) -> bool:
        steps = (self.metrics_diverge_at, self.weights_diverge_at)
        return steps != (None, None) or bool(self.differing_files)


def compare(first: RunFolder, second: RunFolder) -> Comparison:
    """Compare an undisturbed run with one that was restarted."""
    curves = [
        {row["step"]: row for row in metrics.read(run.metrics_file)} for run in (first, second)
    ]
    _drop_averages_over_restarts(second, curves)
    steps = sorted(curves[0].keys() | curves[1].keys())
    differences = ((step, _differing(*(curve.get(step, {}) for curve in curves))) for step in steps)
    metrics_step, names = next(((step, keys) for step, keys in differences if keys), (None, []))

    checkpoints, named = _compare_checkpoints(first, second), _compare_files(first, second)
    weights_step = next((step for step, is_same in checkpoints.items() if not is_same), None)
    differing = [name for name, is_same in named.items() if not is_same]
    count = len(checkpoints) + len(named)
    return Comparison(len(steps), metrics_step, names, count, weights_step, differing)


def _differing(first: metrics.Row, second: metrics.Row) -> list[str]:
    names = (name for name in {*first, *second} - {"time"} if not name.endswith(_TIMINGS))
    return sorted(name for name in names if first.get(name) != second.get(name))


def _drop_averages_over_restarts(run: RunFolder, curves: list[dict[int, metrics.Row]]) -> None:
    """Drop the losses that a restart changes without harm.

    Hugging Face logs means over several steps, and starts their sums anew at a resume.
    """
    if not files.exists(run.checkpoints.path(run.checkpoints.last_step()) / "trainer_state.json"):
        return
    logged = sorted(step for step, row in curves[0].items() if "loss" in row)
    resumes = {attempt.from_step for attempt in run.attempts()} - {0, *logged}
    cut_short = {next((step for step in logged if step > resume), None) for resume in resumes}
    for curve in curves:
        for step, row in curve.items():
            row.pop("train_loss", None)
            if step in cut_short:
                row.pop("loss", None)


def _compare_checkpoints(first: RunFolder, second: RunFolder) -> dict[int, bool]:
    """Return, for each step at which both runs saved weights, whether those are the same."""
    found = {}
    for step in sorted(set(first.checkpoints.steps()) & set(second.checkpoints.steps())):
        one, other = first.checkpoints.path(step), second.checkpoints.path(step)
        if _data_position(one) == _data_position(other):
            ours, theirs = _checkpoint(one), _checkpoint(other)
            if ours or theirs:
                found[step] = ours == theirs
    return found


def _data_position(folder: Path) -> object:
    """Return where in its data the loop was when it saved this checkpoint.

    Checkpoints of one step may rightly differ: one may be from before the code between two epochs,
    and the other from after it.
    """
    if not files.exists(folder / LOOP_FILE):
        return None
    if not isinstance(own := tensor_files.load(folder / LOOP_FILE), dict):
        return None
    position = own["ranks"][0]["position"]
    return position["epoch"], position["taken"], bool(position.get("random_at_top"))


def _checkpoint(folder: Path) -> dict[str, object]:
    """Return the digests of all that a checkpoint holds."""
    if not files.exists(folder / OBJECTS_FILE):  # a library's or the program's own files
        found = {name: _weights(folder / name) for name in _weight_files(folder)}
        return {name: weights for name, weights in found.items() if weights}
    states: dict[str, object] = dict(_rank_states(folder))
    if (shards := folder / SHARDS_DIR / SHARDS_INDEX).exists():
        states[SHARDS_DIR] = _weights(shards)
    return states


def _rank_states(folder: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield rank 0's objects, and other ranks' that differ, however the files divide them."""
    load = cache(lambda rank: tensor_files.load(rank_file(folder, rank)))
    yield OBJECTS_FILE, leaves(load(0), with_numbers=True)
    index = RankIndex.read(folder)
    if not index:
        return
    for name, owners in index.owners.items():
        first = leaves(load(0).get(name), with_numbers=True)
        states = {0: first}
        for owner in set(owners) - {0}:
            entry = load(owner)[name]
            shared = {path: first.get(path, "") for path in entry["shared"]}
            states[owner] = leaves(entry["state"], with_numbers=True) | shared
        for rank, owner in enumerate(owners):
            if states[owner] != first:
                yield f"{name} of rank {rank}", states[owner]


def _compare_files(first: RunFolder, second: RunFolder) -> dict[str, bool]:
    """Return, for each file of weights that the program wrote, whether both runs' are the same."""
    found = {}
    own = [first.checkpoints.path(step) for step in first.checkpoints.steps()]
    own += [first.kept_dir(attempt.number) for attempt in first.attempts()]
    for name in _weight_files(first.dir, set(own)):
        is_in_both = files.exists(second.dir / name)
        # Below the top, a program's rotation may have left checkpoints of other steps.
        if (is_in_both or os.sep not in name) and (weights := _weights(first.dir / name)):
            found[name] = is_in_both and weights == _weights(second.dir / name)
    return found


def _weight_files(top: Path, skipped: Container[Path] = ()) -> list[str]:
    found = []
    for path in top.rglob("*"):
        if path.suffix in tensor_files.SUFFIXES or path.name == SHARDS_INDEX:
            name = path.relative_to(top)
            parts = [top / part for part in (name, *name.parents[:-1])]
            if path.is_file() and not any(
                part in skipped or any(map(part.match, _NOT_WEIGHTS)) for part in parts
            ):
                found.append(str(name))
    return sorted(found)


def _weights(path: Path) -> dict[str, str]:
    content = tensor_files.load(path)
    if isinstance(content, dict) and "pytorch-lightning_version" in content:
        content = {key: content[key] for key in content if key not in _LIGHTNING_BOOKKEEPING}
    return leaves(content)
