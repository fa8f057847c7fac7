"""The files that a fork takes over from its parent: a checkpoint, the best one, and the curve.

They are first hard-linked into a folder of this command's, since a live parent may prune them while
a sweep is being submitted. A fork's folder appears atomically, with links of its own.
"""

import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from hpcseq.console import notice
from hpcseq.errors import UsageError
from hpcseq.runs import files, metrics, names, unwritable
from hpcseq.runs.checkpoints import Checkpoints, Inherited, is_ours
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root

_TRIES = 5  # to link the newest checkpoint before a live parent prunes it
_ABANDONED_AFTER_S = 24 * 3600  # the links of a command that was killed
_MAX_NAMED_STEPS = 10
_VALIDATION_KEYS = ("data.", "train.label_smoothing")  # with others, scores cannot be compared


class Inheritance:
    """What the forks of one command start from."""

    def __init__(self, parent: RunFolder, links: Checkpoints) -> None:
        self._parent, self._links = parent, links
        self.step = self._best = 0

    def choose(self, step: int | None, best: bool) -> None:
        """Hold the checkpoint that was asked for, or else the newest valid one."""
        parent = self._parent
        if step is not None and best:
            raise UsageError("a fork starts from one checkpoint; give either a step or best")
        if step is not None and step not in _steps(parent) and _has_fork_at(parent, step):
            self.step = step  # the same command again needs no files
            return
        if files.exists(parent.checkpoints.several_trainings_mark):
            raise UsageError(
                f"{parent.id} trains more than once, so none of its checkpoints can be continued; "
                "make each fold or stage a run of its own"
            )
        for _ in range(_TRIES):
            with suppress(FileNotFoundError):
                self.step = self._hold_chosen(step, best)
                self._best = _best_as_of(self._links, self.step)
                break
        else:
            raise UsageError(f"{parent.id} prunes its checkpoints too fast; raise checkpoint.keep")
        try:
            if self._best not in (0, self.step) and self._hold(self._best):
                self._best = 0
        except FileNotFoundError:  # a later step has scored better
            self._best = 0

    def _hold_chosen(self, step: int | None, best: bool) -> int:
        parent, steps = self._parent, _steps(self._parent)
        if not steps:
            raise UsageError(
                f"{parent.id} has no checkpoint of hpcseq's in its folder; wait for its first, or "
                "fork a run that has saved one through hpcseq.Loop, a callback or the built-in "
                "trainer, and that clean has not emptied"
            )
        if best and not (step := _best_as_of(parent.checkpoints, steps[-1])):
            raise UsageError(
                f"{parent.id} never called loop.score(), so it has no best; choose with --step"
            )
        if step is not None and step not in steps:
            raise _missing(parent, step)
        fault = None
        for each in reversed(steps) if step is None else [step]:
            if fault:
                notice(f"skipping {fault}")
            if not (problem := self._hold(each)):
                return each
            fault = f"the checkpoint of step {each}: {problem}"
        raise UsageError(f"cannot fork {parent.id} from {fault}; choose another with --step")

    def _hold(self, step: int) -> str | None:
        """Link and verify a checkpoint. Returns what is wrong with it, if anything."""
        checkpoints = self._parent.checkpoints
        if not checkpoints.is_finite(step):
            return "its weights are NaN or infinite"
        shutil.rmtree(self._links.path(step), ignore_errors=True)
        try:
            checkpoints.link_into(self._links, step)
        except (FileNotFoundError, msgspec.DecodeError, ValueError):
            if checkpoints.has(step) and (damage := checkpoints.damage(step)):
                return damage
            raise FileNotFoundError from None  # it was pruned or replaced meanwhile
        return self._links.damage(step)

    def files(self, changes: Mapping[str, Any]) -> dict[str, bytes | Path]:
        """Return the files for a new fork's folder, given the keys that it changes."""
        if not self._links.has(self.step):
            raise _missing(self._parent, self.step)
        has_best = bool(self._best) and not any(k.startswith(_VALIDATION_KEYS) for k in changes)
        contents: dict[str, bytes | Path] = dict(self._other_files)
        for step in {self.step, self._best if has_best else self.step}:
            # The parent may have inherited it too, and saved nothing since.
            mark = Inherited.read(self._links.path(step)) or Inherited({}, self._hyperparameters)
            mark.changes |= changes
            is_best_there = has_best and _best_as_of(self._links, step) == self._best
            contents |= self._links.for_fork(step, mark, is_best_there)
        return contents

    @cached_property
    def _hyperparameters(self) -> list[dict[str, dict[str, Any]]]:
        with suppress(FileNotFoundError, ValueError):
            return list(json.loads(files.read_bytes(self._parent.hyperparameters_file)))
        return []

    @cached_property
    def _other_files(self) -> dict[str, bytes]:
        parent = self._parent
        found = {
            path.name: files.read_bytes(path)
            for path in (parent.dir / names.VOCABULARY, parent.foreign_metrics_mark)
            if files.exists(path)
        }
        with suppress(FileNotFoundError):
            rows = (row for row in metrics.stream(parent.metrics_file) if row["step"] <= self.step)
            if not parent.identity.command:  # the test score is that of the parent's last weights
                rows = ({k: v for k, v in row.items() if not k.startswith("bleu")} for row in rows)
            found[parent.metrics_file.name] = b"".join(map(metrics.encode, rows))
        return found


@contextmanager
def held(parent: RunFolder, step: int | None, best: bool) -> Iterator[Inheritance]:
    """Hold a checkpoint of the parent until the block ends. Raises UsageError if there is none."""
    root = Root.holding(parent)
    root.check_writable()
    folder = root.cache_dir / "forks"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        links = TemporaryDirectory(dir=folder, ignore_cleanup_errors=True)
    except OSError as error:
        raise root.unwritable(unwritable.reason(error, root.dir)) from None
    with links:
        inheritance = Inheritance(
            parent, Checkpoints(Path(links.name, parent.checkpoints.dir.name))
        )
        try:
            inheritance.choose(step, best)
        except OSError as error:
            reason = unwritable.reason(error, root.dir)
            raise UsageError(f"cannot copy a checkpoint of {parent.id} ({reason})") from None
        yield inheritance


def _remove_abandoned(folder: Path) -> None:
    for links in folder.iterdir():
        with suppress(OSError):
            if time.time() - links.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(links)


def _steps(run: RunFolder) -> list[int]:
    return [step for step in run.checkpoints.steps() if is_ours(run.checkpoints.path(step))]


def _best_as_of(checkpoints: Checkpoints, step: int) -> int:
    """Return the step with the best score up to a checkpoint, or 0. Hugging Face names its own."""
    with suppress(OSError, ValueError):
        state = json.loads((checkpoints.path(step) / "trainer_state.json").read_bytes())
        return int(state.get("best_global_step") or 0)
    return checkpoints.best_as_of(step)


def _has_fork_at(parent: RunFolder, step: int) -> bool:
    for run in Root.holding(parent).runs():
        with suppress(UsageError):
            if (found := run.identity.parent) and (found.id, found.step) == (parent.id, step):
                return True
    return False


def _missing(parent: RunFolder, step: int) -> UsageError:
    steps = [str(each) for each in _steps(parent)]
    if len(steps) > _MAX_NAMED_STEPS:
        steps[1 : 2 - _MAX_NAMED_STEPS] = ["..."]
    fix = f"choose from {', '.join(steps)}" if steps else "checkpoint.keep_every keeps more"
    return UsageError(f"{parent.id} has no checkpoint of step {step}; {fix}")
