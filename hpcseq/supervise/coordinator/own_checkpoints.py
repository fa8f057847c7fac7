"""Protects the checkpoints that a program wrote by itself from being overwritten at a restart.

Many programs always save, but resume only when given a flag. Restarted without it, they start over
and overwrite their own work. hpcseq cannot tell that beforehand, so it keeps copies until the new
attempt has read one of the newest files.
"""

import asyncio
import math
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hpcseq.runs.folder import RunFolder
from hpcseq.supervise.clock import TICK_S
from hpcseq.supervise.coordinator import checkpoint_files
from hpcseq.supervise.coordinator.checkpoint_files import CheckpointFile

if TYPE_CHECKING or sys.platform == "linux":
    from hpcseq.supervise.coordinator.file_uses import FileUses

MAX_COPIED_BYTES = 20 << 30  # for a run, over all its attempts
_CLOCK_SKEW_S = 60  # between this host and the file server
_LATE_SAVE_S = 600  # a program may save for a while after its attempt's recorded end
_RESUME_WITHIN_S = 600  # a program that has read no checkpoint by then gets a warning
_RECENT_SHARE = 0.1  # of the time from the run's start to its newest file
_LARGE_SHARE = 0.2  # of the largest recent file; weights are half the size of Adam's moments


def saved_since(
    run: RunFolder, since: float, folders: Sequence[Path] | None = None
) -> list[CheckpointFile]:
    """Return the checkpoints in the folders, by default all of the program's, newest first."""
    if folders is None:
        folders = [*own_folders(run), Path(run.identity.cwd)]
    return checkpoint_files.find(folders, [run.dir / "attempts"], since, run.id)


def earliest_save(run: RunFolder) -> float:
    """Return the earliest time that a file of this run can have."""
    return run.attempt(1).started - _CLOCK_SKEW_S


def own_folders(run: RunFolder) -> list[Path]:
    """Return the run's folder, and those that its command, variables and `restart.args` name."""
    config = run.config()
    variables = [str(value) for value in config.cluster.env.values() if "${hpcseq." in str(value)]
    # `restart.args` may name the checkpoint itself.
    parents = [word.rpartition("/")[0] for word in config.restart.args]
    words = [*run.identity.command[1:], *variables, *config.restart.args, *parents]
    return [run.dir, *folders_in(run, words)]


def folders_in(run: RunFolder, words: Sequence[str]) -> Iterator[Path]:
    """Yield the folders that the words name, as in `--out_dir out/a` or `out_dir=out/a`."""
    cwd = Path(run.identity.cwd)
    for word in words:
        with suppress(OSError, ValueError):
            folder = Path(os.path.realpath(cwd / run.filled(word).rpartition("=")[2]))
            if folder.is_dir() and not cwd.is_relative_to(folder):
                yield folder


@asynccontextmanager
async def protected(run: RunFolder, attempt: int) -> AsyncIterator[None]:
    """Keep copies of the program's checkpoints while an attempt runs.

    The copies are dropped if the program resumes. If it does not, they stay and the run gets a
    warning.
    """
    kept = await asyncio.to_thread(KeptFiles.before, run, attempt)
    uses = await asyncio.to_thread(kept.watch) if kept else None
    if not kept or not uses:
        yield
        return
    has_ended = asyncio.Event()
    with closing(uses):
        watching = asyncio.create_task(_watch_for_resume(kept, uses, has_ended))
        try:
            yield
        finally:
            has_ended.set()
            await watching


async def _watch_for_resume(kept: "KeptFiles", uses: "FileUses", has_ended: asyncio.Event) -> None:
    """Drop the copies once the program reads a recent checkpoint. Warn if it seems not to."""
    deadline = time.monotonic() + _RESUME_WITHIN_S
    recent = {file.path for file in kept.recent()}
    has_warned = is_last_look = False
    while not is_last_look:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(has_ended.wait(), TICK_S)
        is_last_look = has_ended.is_set()
        uses.update()
        if uses.read & recent:
            await asyncio.to_thread(kept.drop)
            return
        # An attempt that has saved nothing may have died before it got to reading.
        if not has_warned and (
            uses.changed
            or time.monotonic() > deadline
            or (is_last_look and await asyncio.to_thread(kept.is_outdated))
        ):
            has_warned = True
            await asyncio.to_thread(kept.warn)


class KeptFiles:
    """The program's checkpoint files at the start of an attempt, and their copies."""

    def __init__(self, run: RunFolder, attempt: int) -> None:
        self._run, self._attempt, self._began = run, attempt, run.attempt(1).started
        self._cwd = Path(run.identity.cwd)
        self._own_folders = own_folders(run)
        found, until_ns = self._find(), self._could_write_until() * 1e9
        self._newest = found[:1]
        self._files = [file for file in found if self._is_own(file) or file.mtime_ns <= until_ns]
        self._copies: dict[Path, Path] = {}

    @classmethod
    def before(cls, run: RunFolder, attempt: int) -> "KeptFiles | None":
        """Copy the checkpoints that earlier attempts wrote.

        Returns None if there are none, or if the run resumes from hpcseq's own checkpoints.
        """
        if attempt == 1 or not run.identity.command or run.has_checkpoint(attempt):
            return None
        kept = cls(run, attempt)
        kept._keep()
        return kept if kept._files else None

    def watch(self) -> "FileUses | None":
        """Start to watch the files. Returns None if that is impossible; the copies then stay."""
        with suppress(OSError):
            if sys.platform == "linux":
                return FileUses(file.path for file in self._files)
        return None

    def recent(self) -> list[CheckpointFile]:
        """Return the files that a program would resume from: the large ones among the newest.

        An older file may be a cache of its data, and a much smaller one a record of its losses.
        """
        newest_ns = self._files[0].mtime_ns
        margin_ns = _RECENT_SHARE * max(0, newest_ns - self._began * 1e9)
        recent = [file for file in self._files if newest_ns - file.mtime_ns <= margin_ns]
        largest = max(file.size for file in recent)
        return [file for file in recent if file.size >= _LARGE_SHARE * largest]

    def is_outdated(self) -> bool:
        """Return whether the newest checkpoint has changed since the attempt began."""
        return self._find()[:1] != self._newest

    def drop(self) -> None:
        """Delete the copies and withdraw the warning, since the program has resumed."""
        self._run.warnings.remove(self._attempt, "starts_over")
        for copy in self._copies.values():
            with suppress(OSError):
                copy.unlink()
                os.removedirs(copy.parent)  # as far as they are empty

    def warn(self) -> None:
        """Record the warning that the program seems to start over, with where its old work is."""
        newest = self.recent()[0]
        text = f"it has not read {newest.path}"
        copy = self._copies.get(newest.path)
        if copy and newest.is_kept_as(copy):
            text += f", which is kept as {copy}"
        elif copy and newest.is_in_step_folder and copy.exists():  # overwritten through the link
            text += ", and has saved that step anew"
        else:
            text += ", with no room to copy it"
        restart = self._run.config().restart
        text += "; check restart.args" if restart.args else "; give its resume flag in restart.args"
        if restart.enabled:
            text += ", or set restart=never"
        self._run.warnings.add(self._attempt, "starts_over", text)

    def _find(self) -> list[CheckpointFile]:
        found = saved_since(self._run, earliest_save(self._run))
        # The runs of a sweep share their starting folder, and give their files the same names.
        own_names = {file.path.name for file in found if self._is_own(file)}
        return [file for file in found if self._is_own(file) or file.path.name not in own_names]

    def _could_write_until(self) -> float:
        """Return the latest time at which the previous attempt may have written a file.

        A later file in the starting folder is another program's, written while this run waited.
        """
        last = self._run.attempt(self._attempt - 1)
        is_end_known = last.failure and last.failure.cause != "node_lost"
        return last.ended + _LATE_SAVE_S if last.ended and is_end_known else math.inf

    def _is_own(self, file: CheckpointFile) -> bool:
        """Return whether the file is in the run's folder, or in one that its command names."""
        return any(map(file.path.is_relative_to, self._own_folders))

    def _keep(self) -> None:
        """Store each file that no earlier attempt has stored, the run's own files first."""
        free = shutil.disk_usage(self._run.dir).free
        room = min(MAX_COPIED_BYTES - self._bytes_kept(), free // 2)
        for file in sorted(self._files, key=lambda file: not self._is_own(file)):
            names = [self._name(file, number) for number in range(1, self._attempt)]
            name = next(filter(file.is_kept_as, names), names[-1])
            if not name.exists():
                room -= self._store(file, name, room)
            self._copies[file.path] = name

    def _bytes_kept(self) -> int:
        """Return the space that earlier copies take. Hard links take none."""
        folders = map(self._run.kept_dir, range(1, self._attempt))
        found = [path.stat() for folder in folders for path in folder.rglob("*") if path.is_file()]
        return sum(each.st_size for each in found if each.st_nlink == 1)

    def _store(self, file: CheckpointFile, name: Path, room: int) -> int:
        """Copy the file, or link it where that suffices or room is short. Return the bytes used."""
        if file.is_in_step_folder:
            with suppress(OSError):  # the root may be on another file system
                file.link(name)
                return 0
        if file.size <= room:
            with suppress(OSError):
                file.copy(name)
                return file.size
        with suppress(OSError):
            file.link(name)
        return 0

    def _name(self, file: CheckpointFile, attempt: int) -> Path:
        """Return the path for a copy of the file as this attempt left it."""
        for label, folder in (("run", self._run.dir), ("cwd", self._cwd)):
            if file.path.is_relative_to(folder):
                return self._run.kept_dir(attempt) / label / file.path.relative_to(folder)
        return self._run.kept_dir(attempt) / "other" / file.path.relative_to("/")
