"""A run's checkpoints, as folders that appear atomically and carry their own checksums.

This module commits, verifies and prunes the folders. `hpcseq.worker.checkpoint` fills them.
"""

import errno
import itertools
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from hpcseq.runs import block_sums, files, manifest
from hpcseq.runs.manifest import BlockManifest, OnBlock, Selection, everything

OBJECTS_FILE = "objects.pt"  # the state of the model, the optimiser and the like
LOOP_FILE = "loop.pt"  # each rank's random state and place in the data, and the best score
SHARDS_DIR = "shards"  # the DTensors among the objects
RANKS_DIR = "ranks"  # the objects of the ranks whose state differs from rank 0's
_BEST = "best.txt"  # holds the step with the lowest score so far
_INHERITED = "inherited.json"  # marks a checkpoint that a fork took over from its parent
_NOT_FINITE = "not-finite.txt"  # an empty file that marks weights which are NaN or infinite
_RANK_INDEX = "index.json"
RANK_INDEX_FILE = f"{RANKS_DIR}/{_RANK_INDEX}"


class Inherited(msgspec.Struct):
    """`inherited.json`: how a fork differs from the run that saved one of its checkpoints.

    The checkpoints that the fork saves itself have none, so its changes are applied only once.
    """

    changes: dict[str, Any]  # the fork's value of each key that it changes
    # For each rank, or once for all: what that run's program had made its optimisers and
    # schedulers with. Empty if an earlier release started it.
    hyperparameters: list[dict[str, dict[str, Any]]] = []

    @staticmethod
    def read(folder: Path) -> "Inherited | None":
        """Return a checkpoint's mark, or None if the run saved that checkpoint itself."""
        path = folder / _INHERITED
        return files.read(path, Inherited) if files.exists(path) else None

    @property
    def is_reseeded(self) -> bool:
        """Whether the fork has another seed, and so must not get its parent's random state."""
        return any(key.rpartition(".")[2].endswith("seed") for key in self.changes)


class RankIndex(msgspec.Struct):
    """`ranks/index.json`: where each rank finds the objects that differ between ranks.

    The dicts are keyed by the objects' names.
    """

    size: int  # the number of ranks that saved
    # For each rank, the rank whose file holds its state. Rank 0's file is `objects.pt`.
    owners: dict[str, list[int]] = {}
    # For each device mesh, written as its ranks ("2,3"), the rank under whose number the mesh's
    # DTensors are stored in `shards/`.
    meshes: dict[str, dict[str, int]] = {}
    partitioned: list[str] = []  # objects whose weights or moments differ, not only buffers

    @staticmethod
    def read(folder: Path) -> "RankIndex | None":
        """Return a checkpoint's index, or None if all its ranks had the same state."""
        path = folder / RANKS_DIR / _RANK_INDEX
        return files.read(path, RankIndex) if files.exists(path) else None

    def write(self, folder: Path) -> None:
        """Write the index into a draft."""
        (folder / RANKS_DIR).mkdir(exist_ok=True)
        (folder / RANKS_DIR / _RANK_INDEX).write_bytes(msgspec.json.encode(self))


def rank_file(folder: Path, rank: int) -> Path:
    """Return the file of a checkpoint that holds one rank's objects."""
    return folder / RANKS_DIR / f"{rank}.pt" if rank else folder / OBJECTS_FILE


@dataclass(frozen=True)
class Checkpoints:
    """A run's `checkpoints` folder, which has a subfolder for each saved step.

    Every change is renamed through `staging`, the calling attempt's staging folder. Once that
    attempt is fenced the folder is gone, and so it can change nothing here.
    """

    dir: Path

    @property
    def several_trainings_mark(self) -> Path:
        """Exists once the program has begun a second training. No checkpoint is loaded then."""
        return self.dir / ".several-trainings"

    def path(self, step: int) -> Path:
        return self.dir / f"{step:08d}"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in order.

        A program's own `checkpoints/1000`, as Orbax writes it, is not padded and does not count.
        """
        files.refresh(self.dir)
        with suppress(FileNotFoundError):
            names = [entry.name for entry in self.dir.iterdir() if entry.name.isdecimal()]
            return sorted(int(name) for name in names if name == self.path(int(name)).name)
        return []

    def has(self, step: int) -> bool:
        return files.exists(self.path(step))

    def last_step(self) -> int:
        """Return the newest checkpoint's step, or 0 if there is none. It is not verified."""
        return max(self.steps(), default=0)

    def draft(self, step: int, staging: Path) -> Path:
        """Return the folder to create and fill before a `commit`."""
        return staging / self.path(step).name

    def commit(
        self,
        step: int,
        staging: Path,
        best: int = 0,
        replaces: bool = False,
        is_finite: bool = True,
        sums: block_sums.Sums | None = None,
    ) -> None:
        """Sync the step's draft, add its manifest, and publish it atomically.

        `best` is the step with the lowest score so far, or 0. With `replaces`, the draft takes the
        place of the checkpoint that the step already has. `is_finite` is said of its weights.

        `sums` are those of the files that their writers have hashed and synced. Such a file is not
        read again. Every other file in the draft is synced and hashed here.
        """
        draft = self.draft(step, staging)
        (draft / manifest.FORMAT_FILE).write_text(str(manifest.FORMAT))
        if best:
            (draft / _BEST).write_text(str(best))
        if not is_finite:
            (draft / _NOT_FINITE).touch()
        listed = dict(sums or {})
        for path in draft.rglob("*"):
            if (name := str(path.relative_to(draft))) not in listed and path.is_file():
                files.sync(path)
                listed[name] = block_sums.of_file(path)
        for name, each in (sums or {}).items():
            if (found := files.size(draft / name)) != each.size:  # opened, so NFS asks its server
                raise OSError(errno.EIO, f"{name} has {found} of the {each.size} bytes written")
        for folder in {(draft / name).parent for name in listed} - {draft}:
            files.sync(folder)
        content = BlockManifest(manifest.FORMAT, step, dict(sorted(listed.items())))
        files.write(draft / manifest.FILE, files.as_json(content))
        files.refresh(self.dir)
        self.dir.mkdir(exist_ok=True)
        if replaces:
            if files.exists(self._replacement(step)):  # an earlier try failed half-way
                self._finish_replacing(step, staging)
            # A rename cannot replace a folder, so the draft is first published as `STEP.new`.
            # If a kill comes after that, `prepare_resume` finishes the job.
            files.publish(draft, self._replacement(step))
            self._finish_replacing(step, staging)
        else:
            files.publish(draft, self.path(step))

    def _replacement(self, step: int) -> Path:
        return self.path(step).with_suffix(".new")

    def _finish_replacing(self, step: int, staging: Path) -> None:
        old = self._take_away(step, staging) if self.has(step) else None
        files.publish(self._replacement(step), self.path(step))
        if old:
            shutil.rmtree(old, ignore_errors=True)

    def _take_away(self, step: int, staging: Path) -> Path:
        """Move a checkpoint into staging, so that a kill cannot leave half of it in sight."""
        if target := move_added_files_out(self.path(step)):
            print(f"hpcseq: files added to {self.path(step)} are now in {target}", file=sys.stderr)
        return files.move(self.path(step), staging / f"old-{step}-{secrets.token_hex(4)}")

    def prepare_resume(
        self, staging: Path, damage: Callable[[int], str | None] | None = None
    ) -> int | None:
        """Return the step of the newest valid checkpoint, or None if there is none.

        This changes the folder. It finishes a replacement that was interrupted, and renames each
        damaged checkpoint that it skips to `STEP.damaged`. `damage` replaces the method of that
        name, where others help to verify.
        """
        files.refresh(self.dir)
        for replacement in sorted(self.dir.glob("*.new")):
            if replacement.stem.isdecimal() and is_ours(replacement):
                self._finish_replacing(int(replacement.stem), staging)
        for step in reversed(self.steps()):
            found = (damage or self.damage)(step)
            if found is None:
                return step
            aside = self.path(step).with_suffix(".damaged")
            print(f"hpcseq: warning: skipping {aside}: {found}", file=sys.stderr, flush=True)
            taken = files.move(self.path(step), staging / aside.name)
            move_added_files_out(aside)
            shutil.rmtree(aside, ignore_errors=True)
            files.move(taken, aside)
        return None

    def damaged(self) -> list[Path]:
        """Return the checkpoints that `prepare_resume` has set aside as damaged."""
        return sorted(self.dir.glob("*.damaged"))

    def best_as_of(self, step: int) -> int:
        """Return the step that had the best score when this step was saved, or 0 if none had."""
        file = self.path(step) / _BEST
        return int(file.read_text()) if file.exists() else 0

    def is_finite(self, step: int) -> bool:
        """Return False if the step has a checkpoint whose weights had turned NaN or infinite."""
        return not files.exists(self.path(step) / _NOT_FINITE)

    def last_finite_step(self) -> int:
        """Return the step of the newest checkpoint with finite weights, or 0 if there is none."""
        return next(filter(self.is_finite, reversed(self.steps())), 0)

    def prune(self, keep: int, best: int, staging: Path, keep_every: int | None = None) -> None:
        """Remove all checkpoints but the newest `keep`, the last finite one and that of `best`.

        Those whose step is a multiple of `keep_every` stay too.
        """
        kept = (best, self.last_finite_step())
        for step in self.steps()[:-keep]:
            is_kept = step in kept or (keep_every and step % keep_every == 0)
            if not is_kept and is_ours(self.path(step)):
                shutil.rmtree(self._take_away(step, staging), ignore_errors=True)

    def link_into(self, other: "Checkpoints", step: int) -> None:
        """Hard-link a checkpoint's own files into another folder, or else copy them.

        That is safe, since no file of a checkpoint is ever written again. Raises FileNotFoundError
        if the checkpoint is removed meanwhile.
        """
        for name in (manifest.FILE, *manifest.read(self.path(step)).names):
            (other.path(step) / name).parent.mkdir(parents=True, exist_ok=True)
            files.link(self.path(step) / name, other.path(step) / name)

    def for_fork(self, step: int, mark: Inherited, has_best: bool) -> Mapping[str, bytes | Path]:
        """Return the files of a fork's copy of a checkpoint, by their paths in its run's folder.

        `has_best` says that the fork also gets the checkpoint with the best score.
        """
        folder, added = self.path(step), {_INHERITED: files.as_json(mark)}
        listed = manifest.read(folder)
        kept = [
            name
            for name in listed.names
            if (has_best or name != _BEST)
            and not (mark.is_reseeded and name.startswith("rng_state"))  # Hugging Face's
        ]
        contents: dict[str, bytes | Path] = {name: folder / name for name in kept}
        contents |= {**added, manifest.FILE: files.as_json(listed.changed(kept, added))}
        return {f"{self.dir.name}/{folder.name}/{name}": contents[name] for name in contents}

    def refuse_newer(self) -> None:
        """Raise UsageError if a newer release stored a checkpoint in a format unknown here."""
        for step in self.steps():
            with suppress(OSError, msgspec.DecodeError, ValueError):
                manifest.read(self.path(step))

    def damage(
        self, step: int, select: Selection = everything, on_block: OnBlock = None
    ) -> str | None:
        """Verify a checkpoint. Returns what is wrong with it, or None if it is valid.

        `select` picks the blocks to verify, where several processes share the work.
        """
        folder = self.path(step)
        # Any other OSError may be a transient fault of the file server, and is no sign of damage.
        with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError, ValueError):
            listed = manifest.read(folder)
            if listed.step == step:
                for name, blocks in select(listed):
                    files.refresh(folder / name)
                    if not listed.matches(folder, name, blocks, on_block):
                        return f"{name} does not match its checksum"
                return None
        return "a file is missing, or its manifest is damaged"


def is_ours(folder: Path) -> bool:
    """Return whether hpcseq wrote the folder. A program may name its own checkpoints alike."""
    return (folder / manifest.FORMAT_FILE).exists() or (folder / manifest.FILE).exists()


def move_added_files_out(folder: Path) -> Path | None:
    """Move the files that others added to a checkpoint into `STEP.added` beside it.

    Call this before a checkpoint is removed. Returns that folder, or None if nothing was added.
    """
    own = {
        manifest.FILE,
        manifest.FORMAT_FILE,
        _BEST,
        OBJECTS_FILE,
        LOOP_FILE,
        SHARDS_DIR,
        RANKS_DIR,
    }
    with suppress(OSError, msgspec.DecodeError, ValueError):
        own = {manifest.FILE, *manifest.decode((folder / manifest.FILE).read_bytes()).names}
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    added = [
        path
        for path in (each.relative_to(folder) for each in found)
        if own.isdisjoint([str(path), path.parts[0]]) and not path.name.startswith(".nfs")
    ]
    if not added:
        return None
    names = (folder.with_name(f"{folder.name}.added{n or ''}") for n in itertools.count())
    target = next(name for name in names if not os.path.lexists(name))
    for path in added:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).rename(target / path)
    return target
