"""Takes the code snapshot at submission, so that later edits do not reach a queued run.

`hpcseq.runs.snapshots` describes how a snapshot is stored.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hpcseq.config.request import Request
from hpcseq.console import notice
from hpcseq.errors import UsageError
from hpcseq.launch.sources import is_source, read_sources
from hpcseq.runs import files
from hpcseq.runs.files import sha256
from hpcseq.runs.records import Code
from hpcseq.runs.root import Root
from hpcseq.runs.snapshots import SnapshotManifest, StoredSnapshot

_MAX_DIFF_BYTES = 1 << 20
_MAX_ADDED_SOURCES = 1000  # how many source files a program may have added to a snapshot


@dataclass(frozen=True)
class Snapshot:
    """A project's source files as they are now, read into memory."""

    project: Path  # the git work tree, or else the starting folder
    sources: dict[Path, bytes]  # each file's content, by its path in the project
    commit: str | None  # git's HEAD, if the project has one
    diff: bytes  # the uncommitted changes, cut off if very long

    @classmethod
    def of(cls, cwd: Path) -> "Snapshot":
        """Read the git work tree that holds `cwd`, or else that folder."""
        top = _git(cwd, "rev-parse", "--show-toplevel").removesuffix(b"\n")
        if not top or _git(cwd, "check-ignore", str(cwd)):
            return cls(cwd, read_sources(cwd, set()), None, b"")
        project = Path(os.fsdecode(top))
        listing = _git(project, "ls-files", "-z", "-oi", "--exclude-standard", "--directory")
        ignored = {project / os.fsdecode(name) for name in listing.split(b"\0") if name}
        commit = _git(project, "rev-parse", "HEAD").decode().strip() or None
        diff = _git(project, "diff", "--no-ext-diff", "--no-color", "HEAD")[:_MAX_DIFF_BYTES]
        return cls(project, read_sources(project, ignored), commit, diff)

    @cached_property
    def manifest(self) -> SnapshotManifest:
        return SnapshotManifest.of(self.project, self.sources)

    @cached_property
    def code(self) -> Code:
        return Code(str(self.project), self.manifest.name, self.commit)

    def store(self, root: Root) -> None:
        """Write the snapshot into a root, unless it is there already, and refresh its links.

        Several threads or processes may store the same snapshot at once.
        """
        folder = root.snapshot_dir(self.code.snapshot)
        if not files.exists(folder):
            with suppress(FileExistsError), files.new_folder(folder) as draft:
                for path, text in self.sources.items():
                    (draft / path).parent.mkdir(parents=True, exist_ok=True)
                    (draft / path).write_bytes(text)
                    with suppress(FileNotFoundError):
                        shutil.copymode(self.project / path, draft / path)
        stored = StoredSnapshot(folder, self.manifest)
        stored.save_manifest()
        stored.link_uncopied()


def without_manifest(folder: Path, project: str) -> StoredSnapshot | None:
    """Open a snapshot of release 0.1, which stored no manifest, by reconstructing one.

    The snapshot's name is a hash of the files that hpcseq copied, and those are the oldest source
    files in it. So this drops the newest files until the hash matches. Returns None if it never
    does.
    """
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    sources = [file for file in found if not file.is_symlink() and is_source(file)]
    sources.sort(key=lambda file: file.stat().st_mtime_ns)
    sums = {str(file.relative_to(folder)): sha256(file) for file in sources}
    for _ in range(min(len(sums), _MAX_ADDED_SOURCES) + 1):
        if (manifest := SnapshotManifest(project, sums)).name == folder.name:
            return StoredSnapshot(folder, manifest)
        sums = dict(list(sums.items())[:-1])
    return None


class Snapshots:
    """The snapshots of one submission. Each project is read once, and stored once in each root.

    An instance belongs to one thread.
    """

    def __init__(self) -> None:
        self._by_cwd: dict[str, Snapshot] = {}
        self._stored: set[tuple[Code, Root]] = set()
        self._packages = _installed_packages()

    def code_of(self, request: Request) -> Code | None:
        """Return the current code of a request's project, or None if it needs no snapshot."""
        if not (request.has_own_code and request.config.snapshot):
            return None
        if request.cwd not in self._by_cwd:
            self._by_cwd[request.cwd] = Snapshot.of(Path(request.cwd))
            _warn_if_script_is_outside(request, self._by_cwd[request.cwd].project)
        return self._by_cwd[request.cwd].code

    def read_all(self, requests: Sequence[Request]) -> None:
        """Read every request's project now, so that one that is too large is refused early."""
        for request in requests:
            self.code_of(request)

    def has_changed(self, request: Request, old: Code) -> bool:
        """Return whether a request's project differs from an earlier snapshot of it."""
        try:
            new = self.code_of(request)
        except UsageError:  # it has outgrown the limits
            return True
        return new is not None and new.snapshot != old.snapshot

    def store(self, code: Code | None, root: Root) -> None:
        """Store code that `code_of` returned. An earlier submission's code is stored already."""
        if code and (code, root) not in self._stored and (snapshot := self._current(code)):
            snapshot.store(root)
            self._stored.add((code, root))

    def provenance(self, code: Code | None) -> dict[str, bytes]:
        """Return the files to keep with a submission: the installed packages, and git's diff."""
        snapshot = self._current(code)
        diff = {"git.diff": snapshot.diff} if snapshot and snapshot.commit else {}
        return {"packages.txt": self._packages, **diff}

    def _current(self, code: Code | None) -> Snapshot | None:
        return next((each for each in self._by_cwd.values() if each.code == code), None)


class InheritedSnapshot(Snapshots):
    """Gives forks the stored code of their parent, and not the project as it is now."""

    def __init__(self, code: Code, diff: bytes | None) -> None:
        super().__init__()
        self._code, self._diff = code, diff

    def code_of(self, request: Request) -> Code | None:
        return self._code if request.config.snapshot else None

    def provenance(self, code: Code | None) -> dict[str, bytes]:
        has_diff = code == self._code and self._diff is not None
        return super().provenance(code) | ({"git.diff": self._diff or b""} if has_diff else {})


def _warn_if_script_is_outside(request: Request, project: Path) -> None:
    script = next((word for word in request.command if word.endswith((".py", ".sh"))), None)
    path = Path(request.cwd, script or "")
    if script and os.path.isfile(path) and not path.resolve().is_relative_to(project):  # noqa: PTH113
        notice(f"{script} is outside {project}, and so outside the code snapshot")


def _installed_packages() -> bytes:
    """List the installed packages by name and version only, since a URL may hold a password."""
    # From the folders' names, since reading every package's metadata takes a second.
    found = {
        path.stem.replace("-", "==", 1)
        for entry in sys.path
        for path in Path(entry).glob("*.dist-info")
    }
    return "".join(f"{line}\n" for line in sorted(found, key=str.lower)).encode()


def _git(folder: Path, *words: str) -> bytes:
    """Run git and return its output, or nothing if it fails or is not installed."""
    try:
        return subprocess.run(["git", *words], cwd=folder, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return b""
