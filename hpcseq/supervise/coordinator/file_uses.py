"""Detects, through Linux's inotify, whether files are read or changed on this host.

That works for a program in any language or container, but does not see other hosts.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from inotify_simple import INotify, flags

_CHANGES = flags.MODIFY | flags.MOVE_SELF | flags.DELETE_SELF


class FileUses:
    """Watches some files, and collects those that were `read` and those that were `changed`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.read: set[Path] = set()  # only reads before the file's first change count
        self.changed: set[Path] = set()
        self._inotify = INotify()
        self._paths: dict[int, Path] = {}
        for path in paths:
            with suppress(OSError):  # gone already
                self._paths[self._inotify.add_watch(path, flags.CLOSE_NOWRITE | _CHANGES)] = path

    def update(self) -> None:
        """Add the events since the last call to `read` and `changed`. It never blocks."""
        for event in self._inotify.read(timeout=0):
            if not (path := self._paths.get(event.wd)):
                continue
            if event.mask & _CHANGES:
                self.changed.add(path)
            elif event.mask & flags.CLOSE_NOWRITE and path not in self.changed:
                self.read.add(path)

    def close(self) -> None:
        self._inotify.close()
