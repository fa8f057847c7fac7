"""What ended runs no longer need. Nothing that hpcseq did not write is ever removed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpcseq.console import notice
from hpcseq.errors import UsageError
from hpcseq.launch import chains, snapshot
from hpcseq.monitor.status import Observer
from hpcseq.runs import files
from hpcseq.runs.checkpoints import is_ours, move_added_files_out
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root
from hpcseq.runs.snapshots import StoredSnapshot, move_strays


class Removable(NamedTuple):
    owner: str
    path: Path
    snapshot: StoredSnapshot | None = None

    def size_bytes(self) -> int:
        strays = self.snapshot.strays() if self.snapshot else []
        return size_bytes(self.path) - sum(size_bytes(self.path / stray) for stray in strays)


class Plan(NamedTuple):
    removable: list[Removable]
    remarks: list[str]  # on what stays though no run needs it


def find(root: Root, named: Sequence[RunFolder] | None, everything: bool) -> Plan:
    """Of the named runs, or else of the whole root. What a resume would need is never removable."""
    runs = root.runs()
    roots = {root, *(Root.holding(run) for run in named or ())}
    children = {run: ids for each in roots for run, ids in chains.children(each).items()}
    watched = dict.fromkeys([*runs, *(named or ()), *children])
    statuses = Observer(skips_damaged=True).look(list(watched))
    unfinished = [status for status in statuses if status.state != "completed"]
    completed = {status.run for status in statuses if status.state == "completed"}
    still_read = {run.sibling(id) for run in children.keys() - completed for id in children[run]}
    chosen = set(runs if named is None else named)
    ended = [status for status in statuses if status.run in chosen and not status.is_live]
    found = [
        Removable(status.run.id, path)
        for status in ended
        if status.run not in still_read
        for path in _checkpoints(status.run, everything and status.state == "completed")
    ]
    for run in root.runs_set_aside() if named is None else ():
        found += [
            Removable(f"{run.id} (set aside)", path) for path in _checkpoints(run, everything)
        ]
    remarks = [remark for status in ended for remark in _on_kept_files(status.run)]
    if {status.run for status in statuses} >= set(runs):  # a damaged run might need any snapshot
        projects = _snapshots(root, [status.run for status in ended])
        unneeded = set(root.snapshot_dirs() if named is None else projects)
        unneeded -= _snapshots(root, [status.run for status in unfinished]).keys()
        with suppress(UsageError):
            projects |= _snapshots(root, root.runs_set_aside())
        for path in filter(Path.exists, sorted(unneeded)):
            if stored := _open_snapshot(path, projects.get(path)):
                found.append(Removable("code snapshots", path, stored))
            else:
                remarks.append(f"{path} stays: a program may have written some of its files")
    return Plan(found, remarks)


def remove(removable: Removable) -> bool:
    """Return whether it is gone. A snapshot stays if its strays cannot be moved out."""
    try:
        if not (stored := removable.snapshot):
            if target := move_added_files_out(removable.path):
                notice(f"the files that were added to {removable.path} are now in {target}")
            files.remove_folder(removable.path)
            return True
        if strays := stored.strays():
            notice(f"a program wrote into its code snapshot: {move_strays(stored, strays)}")
            if stored.strays():
                return False
        stored.remove()
    except FileNotFoundError:
        return False
    except OSError as error:
        reason = f"cannot remove {removable.path} ({error.strerror})"
        raise UsageError(f"{reason}; check its owner") from None
    return True


def size_bytes(path: Path) -> int:
    # os.walk follows no link out of a snapshot.
    inside = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    total = 0
    for file in [path] if path.is_symlink() or path.is_file() else inside:
        with suppress(OSError):
            total += file.lstat().st_size
    return total


def _open_snapshot(folder: Path, project: str | None) -> StoredSnapshot | None:
    if stored := StoredSnapshot.open(folder):
        return stored
    return snapshot.without_manifest(folder, project) if project else None


def _on_kept_files(run: RunFolder) -> Iterator[str]:
    """A restart may have overwritten the originals, so only their owner can judge these."""
    for folder in map(run.kept_dir, run.attempt_numbers()):
        if size_bytes(folder):
            yield f"{folder} stays: it holds the program's own checkpoints from before a restart"


def _checkpoints(run: RunFolder, everything: bool) -> Iterator[Path]:
    """The last checkpoint may be a program's only result, and a stopped run resumes from it."""
    checkpoints = run.checkpoints
    checkpoints.refuse_newer()
    steps, kept = [step for step in checkpoints.steps() if is_ours(checkpoints.path(step))], set()
    if steps and not everything:
        sound = (
            step for step in reversed(steps) if len(steps) == 1 or not checkpoints.damage(step)
        )
        if (last := next(sound, None)) is None or len(steps) == 1:
            kept = set(steps)
        else:
            kept = {last, checkpoints.best_as_of(last)}
    yield from (checkpoints.path(step) for step in steps if step not in kept)
    yield from filter(is_ours, checkpoints.damaged())


def _snapshots(root: Root, runs: Sequence[RunFolder]) -> dict[Path, str]:
    """Return the runs' snapshots, each with its project."""
    # Every submission's: `resume` goes back to the one before if Slurm refuses it.
    codes = (each.code for run in runs for each in run.submissions())
    return {root.snapshot_dir(code.snapshot): code.project for code in codes if code}
