"""Code snapshots as they are stored under `ROOT/.code`. `hpcseq.launch.snapshot` takes them.

A snapshot holds copies of a project's source files, and links to everything else in the project. A
program that writes beside `__file__` means to write into its project, but reaches the snapshot.
Such files are called *strays* here, and are moved to the project when no run needs the snapshot.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from hpcseq.errors import UsageError
from hpcseq.runs import files
from hpcseq.runs.files import sha256
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Code
from hpcseq.runs.root import RUN_IDS, Root

_MAX_NAMED = 3  # how many paths a message lists


class SnapshotManifest(msgspec.Struct):
    """The list of files that hpcseq copied into a snapshot."""

    project: str  # the folder that they were copied from
    sha256: dict[str, str]  # each file's checksum, by its path in the project

    @classmethod
    def of(cls, project: Path, sources: Mapping[Path, bytes]) -> "SnapshotManifest":
        sums = {str(path): hashlib.sha256(text).hexdigest() for path, text in sources.items()}
        return cls(str(project), sums)

    @property
    def name(self) -> str:
        """The snapshot's name. It is a hash, so the same code is stored only once."""
        contents = ascii([self.project, sorted(self.sha256.items())])
        return hashlib.sha256(contents.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class StoredSnapshot:
    """A snapshot's folder, with the manifest that tells hpcseq's files from strays."""

    dir: Path
    manifest: SnapshotManifest

    @classmethod
    def open(cls, folder: Path) -> "StoredSnapshot | None":
        """Return the snapshot in a folder, or None if it has no manifest, as in release 0.1."""
        with suppress(OSError, ValueError, msgspec.ValidationError):
            recorded = json.loads(files.read_bytes(_manifest_file(folder)))
            return cls(folder, msgspec.convert(recorded, SnapshotManifest))
        return None

    @property
    def project(self) -> Path:
        return Path(self.manifest.project)

    def save_manifest(self) -> None:
        if not files.exists(file := _manifest_file(self.dir)):
            file.parent.mkdir(exist_ok=True)
            # Unlike msgspec, json takes file names that are not UTF-8.
            files.write(file, json.dumps(msgspec.structs.asdict(self.manifest)).encode())

    def remove(self) -> None:
        files.remove_folder(self.dir)
        _manifest_file(self.dir).unlink(missing_ok=True)

    def link_uncopied(self) -> None:
        """Link everything that was not copied, so that data is still found from `__file__`."""
        for parent in self._source_folders():
            self._link_entries(parent)

    def strays(self) -> list[Path]:
        """Return the files and folders that hpcseq did not write, by their path in the project."""
        return sorted(self._strays_in(Path(), self._source_folders()))

    def move_to_project(self, stray: Path) -> bool:
        """Move a stray to where it was meant to be, and leave a link.

        Returns False if its name is taken there, or the project is on another file system.
        """
        here, there = self.dir / stray, self.project / stray
        files.refresh(there)
        if os.path.lexists(there):
            return False
        try:
            here.rename(there)
        except OSError:
            return False
        with suppress(OSError):
            here.symlink_to(there)
        return True

    def _source_folders(self) -> set[Path]:
        return {Path(), *(parent for path in self.manifest.sha256 for parent in Path(path).parents)}

    def _link_entries(self, parent: Path) -> None:
        """Bring the links in one folder of the snapshot up to date with the project."""
        for entry in list((self.dir / parent).iterdir()):
            path = parent / entry.name
            if not self._is_own_link(path):
                continue
            # A dangling link would fail a program that creates its deleted folder again.
            if not os.path.exists(entry) or self._leads_to_a_root(path):  # noqa: PTH110
                entry.unlink(missing_ok=True)
        is_root = bool(parent.parts) and _real(self.project / parent) == self._root_dir
        for entry in (self.project / parent).iterdir():
            path = parent / entry.name
            is_ours = is_root and (entry.name.startswith(".") or fnmatchcase(entry.name, RUN_IDS))
            if is_ours or entry.name in ("__pycache__", ".git"):
                continue
            if not self._leads_to_a_root(path):
                with suppress(FileExistsError):
                    (self.dir / path).symlink_to(entry)
            elif self._holds_the_root(path):
                (self.dir / path).mkdir(exist_ok=True)
                with suppress(PermissionError):  # as a site's /scratch may be
                    self._link_entries(path)

    def _leads_to_a_root(self, path: Path) -> bool:
        """Return whether the path is a root or holds this snapshot.

        A link to such a path would send `cp -rL` or `scp -r` round in circles.
        """
        target = _real(self.project / path)
        if _real(self.project).is_relative_to(target):  # a loop of the project's own
            return False
        return _real(self.dir).is_relative_to(target) or Root.is_at(target)

    def _holds_the_root(self, path: Path) -> bool:
        """Return whether the path is this snapshot's root, or a folder above it.

        The snapshot gets a real folder in its place, which is filled with links.
        """
        return self._root_dir.is_relative_to(_real(self.project / path))

    @property
    def _root_dir(self) -> Path:
        return _real(self.dir.parents[1])

    def _is_own_link(self, path: Path) -> bool:
        """Return whether the path is a link to the same path in the project."""
        try:
            return (self.dir / path).readlink() == self.project / path
        except OSError:  # it is not a link, or another submitter has just removed it
            return False

    def _strays_in(self, parent: Path, source_folders: set[Path]) -> Iterator[Path]:
        files.refresh(self.dir / parent)
        for entry in (self.dir / parent).iterdir():
            path = parent / entry.name
            # NFS renames a file to `.nfs...` when it is deleted but still open.
            if entry.name == "__pycache__" or entry.name.startswith(".nfs"):
                continue
            if entry.is_symlink():
                is_own = self._is_own_link(path)
            elif entry.is_dir():
                is_own = path in source_folders or self._holds_the_root(path)
                if is_own:
                    yield from self._strays_in(path, source_folders)
            else:
                expected = self.manifest.sha256.get(str(path))
                is_own = expected is not None and sha256(entry) == expected
            if not is_own:
                yield path


def report_strays(run: RunFolder, attempt: int) -> None:
    """At a run's end, record a warning if its snapshot has strays.

    If no other unfinished run uses the snapshot, the strays are also moved to the project.
    """
    with suppress(OSError, UsageError):
        submission = run.submission()
        if not submission or not submission.code:
            return
        code = submission.code
        snapshot = StoredSnapshot.open(Root.holding(run).snapshot_dir(code.snapshot))
        if not snapshot:
            return
        strays = snapshot.strays()
        if not strays:
            return
        if _is_used_by_another(run, code):
            text = (
                f"{listed(strays)} in {snapshot.dir}, to be moved to {snapshot.project} "
                "by the last run of this code, or by `hpcseq clean`"
            )
        else:
            text = move_strays(snapshot, strays)
        run.warnings.add(attempt, "stray_files", f"{text}; write to $HPCSEQ_RUN_DIR instead")


def move_strays(snapshot: StoredSnapshot, strays: list[Path]) -> str:
    """Move strays to the project where possible. Returns a message that says where they are."""
    left = [stray for stray in strays if not snapshot.move_to_project(stray)]
    parts = []
    if moved := sorted(set(strays) - set(left)):
        parts.append(f"moved {listed(moved)} to {snapshot.project}")
    if left:
        reason = f"{snapshot.project} has that name already, or is on another file system"
        parts.append(f"left {listed(left)} in {snapshot.dir}, since {reason}; move it yourself")
    return "; ".join(parts)


def listed(paths: list[Path]) -> str:
    """Return the first few paths for a message, with a count of the rest."""
    more = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
    return ", ".join(map(str, paths[:_MAX_NAMED])) + more


def _is_used_by_another(run: RunFolder, code: Code) -> bool:
    """Return whether another run that has not ended uses the same snapshot."""
    for other in Root.holding(run).folders():
        with suppress(OSError, UsageError):
            latest = other.submission() if other != run else None
            uses_it = latest and latest.code and latest.code.snapshot == code.snapshot
            if latest and uses_it and not other.final_state(latest.number):
                return True
    return False


def _manifest_file(snapshot_dir: Path) -> Path:
    return snapshot_dir.parent.with_name(".code-manifests") / f"{snapshot_dir.name}.json"


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises at a loop of links
