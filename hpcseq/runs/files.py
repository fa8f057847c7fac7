"""Atomic writes, and reads that see what another host wrote, on shared file systems too.

An NFS client caches for up to a minute which file a name leads to, or that it leads to none. So
read through this module any name that another host may have created, replaced or removed.
"""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from hpcseq.errors import UsageError

Record = TypeVar("Record")
_READ_TRIES = _REMOVAL_TRIES = 5


def as_json(record: object) -> bytes:
    """Return a record as indented JSON."""
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def refresh(path: Path) -> None:
    """Make this host drop what it has cached about the path, and ask the file server again."""
    if not _refresh_name(path) and path != path.parent:  # its folder may be remembered as absent
        refresh(path.parent)
        _refresh_name(path)


def _refresh_name(path: Path) -> bool:
    """Refresh only the last part of the path. Returns whether its folder was found."""
    try:
        os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))  # NFS revalidates at an open
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ESTALE)
    # FUSE revalidates a name that is about to be created. A hard link to a folder always fails,
    # so this creates nothing.
    with suppress(OSError):
        os.link(path.parent, path)
    return True


def exists(path: Path) -> bool:
    """Return whether the file server has the path now. False also if this user may not look."""
    refresh(path)
    return os.path.exists(path)  # noqa: PTH110 - pathlib raises if it may not look


def open_to_read(path: Path) -> BinaryIO:
    """Open the file that the file server has under this name now."""
    refresh(path)
    return path.open("rb")


def read_bytes(path: Path, tries: int = _READ_TRIES) -> bytes:
    """Read a whole file, and try again if NFS reports a stale handle."""
    try:
        with open_to_read(path) as file:
            return file.read()
    except OSError as error:
        if error.errno == errno.ESTALE and tries > 1:  # replaced between the open and the read
            return read_bytes(path, tries - 1)
        raise


def size(path: Path) -> int:
    """Return the file's size in bytes, or 0 if it is missing. `stat` would give a cached size."""
    with suppress(FileNotFoundError), open_to_read(path) as file:
        return file.seek(0, os.SEEK_END)
    return 0


def sha256(path: Path, on_block: Callable[[], None] | None = None) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            if on_block:
                on_block()
    return digest.hexdigest()


def device(path: Path) -> int:
    """Return the id of the file system that holds the path, or its nearest existing folder."""
    try:
        return path.stat().st_dev
    except FileNotFoundError:
        return device(path.parent)


def move(source: Path, target: Path) -> Path:
    """Rename, and fail if another host has moved a folder of either path away.

    An NFS client holds a folder by its handle, and would follow it to its new name.
    """
    for folder in sorted({*source.parents, *target.parents}):
        _refresh_name(folder)
    return source.replace(target)


def sync(path: Path) -> None:
    """Flush a file or folder to disk. On NFS a full disk may show only here."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise


def publish(draft: Path, path: Path) -> None:
    """Move a finished file or folder into place, durably."""
    sync(draft)
    move(draft, path)
    sync(path.parent)


def write(path: Path, content: bytes, mode: int = 0o666, via: Path | None = None) -> None:
    """Write or replace a file atomically and durably.

    The content first goes to a draft beside the file, or in the folder `via`. In the latter case
    the write fails once that folder is revoked.
    """
    draft = _temporary_name(via / path.name if via else path)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_best_effort(path: Path, content: bytes) -> None:
    """Replace a file atomically, without a sync, and ignore any error."""
    draft = _temporary_name(path)
    with suppress(OSError):
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder to fill, which appears atomically at `path` when the block ends.

    If several processes try at once, all but the first get FileExistsError.
    """
    draft = _temporary_name(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        publish(draft, path)  # a rename never replaces a folder that holds something
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            refresh(path)  # the caller will read the winner's folder next
            raise FileExistsError(errno.EEXIST, error.strerror, path) from None
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def create_folder(path: Path, files: Mapping[str, bytes | Path]) -> bool:
    """Create a folder atomically with these files. Of all who try at once, just one gets True.

    A file's content is given as bytes, or as the path of a file to hard-link.
    """
    with suppress(FileExistsError):
        with new_folder(path) as draft:
            for name, content in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):
                    link(content, draft / name)
                else:
                    (draft / name).write_bytes(content)
                    sync(draft / name)
        return True
    return False


def link(file: Path | str, name: Path | str) -> None:
    """Hard-link a file under a new name, or copy it where that is impossible."""
    try:
        os.link(file, name)
    except OSError:  # another file system, or one without hard links
        shutil.copy(file, name)


def remove_folder(path: Path) -> None:
    """Remove a folder. It is renamed first, so that nobody sees half of it."""
    shutil.rmtree(path.rename(_temporary_name(path)), ignore_errors=True)


def revoke_folder(path: Path) -> None:
    """Remove a folder so that no process, on any host, can rename files through it any more.

    Moving it stops every later `move`. Only its removal stops one that is already on its way to the
    file server. A host that still writes there can make a removal fail, so it is tried again.
    """
    refresh(path)
    if path.is_dir():
        with suppress(FileNotFoundError):
            path.rename(_temporary_name(path))
    for revoked in path.parent.glob(f".{path.name}.*"):  # also one whose remover died
        for _ in range(_REMOVAL_TRIES):
            if exists(revoked):
                shutil.rmtree(revoked, ignore_errors=True)


def read(path: Path, kind: type[Record]) -> Record:
    """Read a JSON record. Raises UsageError if the file is missing or damaged."""
    try:
        return load(path, kind)
    except OSError as error:
        raise _unreadable(path, error) from None


def load(path: Path, kind: type[Record], tries: int = _READ_TRIES) -> Record:
    """Read a JSON record. Raises UsageError if it is damaged, but leaves an OSError as it is."""
    content = read_bytes(path)
    try:
        return msgspec.json.decode(content, type=kind)
    except (ValueError, msgspec.DecodeError) as error:
        if tries > 1:  # FUSE cuts a file that is replaced as it is opened to its earlier size
            return load(path, kind, tries - 1)
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> UsageError:
    return UsageError(f"cannot read {path} ({error}); restore it or move the run away")


def numbered(folder: Path) -> list[int]:
    """Return the numbers that name the entries of a folder, in order."""
    refresh(folder)
    try:
        return sorted(int(entry.name) for entry in folder.iterdir() if entry.name.isdecimal())
    except FileNotFoundError:
        return []


def _temporary_name(path: Path) -> Path:
    """Return a hidden, unique name beside the path."""
    return path.with_name(f".{path.name}.{secrets.token_hex(6)}")
