"""A stored code snapshot, and the stray files that programs wrote into it.

A program that writes beside `__file__` means its project's folder, but reaches the snapshot.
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
from hpcseq.runs.checkpoints import sha256
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Code
from hpcseq.runs.root import RUN_IDS, Root

_MAX_NAMED = 3


class SnapshotManifest(msgspec.Struct):
    """What hpcseq copied into a snapshot."""

    project: str
    sha256: dict[str, str]  # by path in the project

    @classmethod
    def of(cls, project: Path, sources: Mapping[Path, bytes]) -> "SnapshotManifest":
        sums = {str(path): hashlib.sha256(text).hexdigest() for path, text in sources.items()}
        return cls(str(project), sums)

    @property
    def name(self) -> str:
        contents = ascii([self.project, sorted(self.sha256.items())])
        return hashlib.sha256(contents.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class StoredSnapshot:
    dir: Path
    manifest: SnapshotManifest

    @classmethod
    def open(cls, folder: Path) -> "StoredSnapshot | None":
        """Return None if it has no manifest, as those of version 0.1 do not."""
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
        """Link all that was not copied, so that data beside the code is found from `__file__`."""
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
        for entry in list((self.dir / parent).iterdir()):
            # A dangling link would fail a program that makes its deleted folder again.
            if self._is_own_link(path := parent / entry.name) and (
                not os.path.exists(entry) or self._leads_to_a_root(path)  # noqa: PTH110
            ):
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
        """Whether a link to it would send `cp -rL` or `scp -r` round in circles."""
        target = _real(self.project / path)
        if _real(self.project).is_relative_to(target):  # a loop of the project's own
            return False
        return _real(self.dir).is_relative_to(target) or Root.is_at(target)

    def _holds_the_root(self, path: Path) -> bool:
        """Whether it is the root or above it. Such a folder is made anew, and filled with links."""
        return self._root_dir.is_relative_to(_real(self.project / path))

    @property
    def _root_dir(self) -> Path:
        return _real(self.dir.parents[1])

    def _is_own_link(self, path: Path) -> bool:
        try:
            return (self.dir / path).readlink() == self.project / path
        except OSError:  # it is not a link, or another submitter has just removed it
            return False

    def _strays_in(self, parent: Path, source_folders: set[Path]) -> Iterator[Path]:
        files.refresh(self.dir / parent)
        for entry in (self.dir / parent).iterdir():
            path = parent / entry.name
            # NFS gives the second kind of name to a file that is deleted but still open.
            if entry.name == "__pycache__" or entry.name.startswith(".nfs"):
                continue
            if entry.is_symlink():
                is_own = self._is_own_link(path)
            elif entry.is_dir():
                if is_own := path in source_folders or self._holds_the_root(path):
                    yield from self._strays_in(path, source_folders)
            else:
                expected = self.manifest.sha256.get(str(path))
                is_own = expected is not None and sha256(entry) == expected
            if not is_own:
                yield path


def report_strays(run: RunFolder, attempt: int) -> None:
    """At a run's end, warn of strays in its snapshot. The last run to use it moves them out."""
    with suppress(OSError, UsageError):
        if not ((submission := run.submission()) and (code := submission.code)):
            return
        snapshot = StoredSnapshot.open(Root.holding(run).snapshot_dir(code.snapshot))
        if not (snapshot and (strays := snapshot.strays())):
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
    """Move them to the project where that is possible, and say where they all are."""
    left = [stray for stray in strays if not snapshot.move_to_project(stray)]
    parts = []
    if moved := sorted(set(strays) - set(left)):
        parts.append(f"moved {listed(moved)} to {snapshot.project}")
    if left:
        reason = f"{snapshot.project} has that name already, or is on another file system"
        parts.append(f"left {listed(left)} in {snapshot.dir}, since {reason}; move it yourself")
    return "; ".join(parts)


def listed(paths: list[Path]) -> str:
    more = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
    return ", ".join(map(str, paths[:_MAX_NAMED])) + more


def _is_used_by_another(run: RunFolder, code: Code) -> bool:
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
