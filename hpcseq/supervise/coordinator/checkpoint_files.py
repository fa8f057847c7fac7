"""Finding and copying the checkpoint files that a program wrote without the worker API."""

import os
import re
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hpcseq.runs import files
from hpcseq.runs.root import Root

MAX_ENTRIES = 100_000  # looked at in one search
MAX_FOLDER_ENTRIES = 10_000  # a larger folder holds data
_SUFFIXES = re.compile(
    r"\.(pt|pth|ckpt|chkpt|safetensors|bin|pkl|pickle|npz|h5|keras|msgpack|distcp|tar|nemo)(\.|$)"
)
_NAMES = re.compile(r"ckpt|chkpt|checkpoint", re.IGNORECASE)
_SOURCES = (".py", ".pyc", ".sh", ".ipynb", ".log")
_STEP_FOLDER = re.compile(r"(checkpoint|ckpt|(global_)?step|epoch|iter)[-_=]?\d+")


class CheckpointFile(NamedTuple):
    path: Path
    size: int
    mtime_ns: int

    @classmethod
    def at(cls, path: Path) -> "CheckpointFile":
        found = path.stat()
        return cls(path, found.st_size, found.st_mtime_ns)

    @property
    def is_of_one_step(self) -> bool:
        """Whether its folder is named for a step: to overwrite it, a program must get as far."""
        return any(_STEP_FOLDER.fullmatch(folder.name) for folder in self.path.parents[:2])

    def is_kept_as(self, copy: Path) -> bool:
        with suppress(OSError):
            return CheckpointFile.at(copy)[1:] == self[1:]
        return False

    def link(self, name: Path) -> None:
        """Give the file a second name, which saves it from deletion but not from overwriting."""
        name.parent.mkdir(parents=True, exist_ok=True)
        os.link(self.path, name)

    def copy(self, name: Path) -> None:
        name.parent.mkdir(parents=True, exist_ok=True)
        draft = name.with_name(f".{name.name}.draft")
        try:
            # Opened for writing too, so that another run which watches the file sees no reader.
            with self.path.open("r+b") as source, draft.open("wb") as target:
                shutil.copyfileobj(source, target)
            os.utime(draft, ns=(self.mtime_ns, self.mtime_ns))
            files.publish(draft, name)
        finally:
            draft.unlink(missing_ok=True)


def find(folders: Iterable[Path], skipped: Iterable[Path], since: float) -> list[CheckpointFile]:
    """Return what looks like a checkpoint and was written since then, the newest first."""
    found = []
    for path, is_named_so in islice(_entries(folders, set(skipped)), MAX_ENTRIES):
        if (is_named_so or _SUFFIXES.search(path.name)) and path.suffix not in _SOURCES:
            with suppress(OSError):
                files.refresh(path)  # another node may have written it
                if path.is_file() and (file := CheckpointFile.at(path)).mtime_ns >= since * 1e9:
                    found.append(file)
    return sorted(found, key=lambda file: -file.mtime_ns)


def _entries(folders: Iterable[Path], seen: set[Path]) -> Iterator[tuple[Path, bool]]:
    """Walk breadth first. Yield each path, and whether it or a folder above is named checkpoint."""
    queue = deque((folder, False) for folder in folders)
    while queue:
        folder, is_named_so = queue.popleft()
        if folder in seen or Root.is_at(folder):
            continue
        seen.add(folder)
        with suppress(OSError), os.scandir(folder) as listing:
            entries = list(islice(listing, MAX_FOLDER_ENTRIES + 1))
            names = {entry.name for entry in entries}
            if len(entries) > MAX_FOLDER_ENTRIES or names & {"pyvenv.cfg", "conda-meta"}:
                continue
            for entry in entries:
                if entry.name.startswith(".") and entry.name != ".metadata":  # which is torch's
                    continue
                path, named = Path(entry.path), is_named_so or bool(_NAMES.search(entry.name))
                with suppress(OSError):  # a link may loop, or lead where this user may not look
                    if entry.is_dir():  # links too: `out` often leads to a scratch file system
                        queue.append((path.resolve(), named))
                yield path, named
