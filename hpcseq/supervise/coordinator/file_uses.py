"""Whether files are read or changed on this host, by a program in any language or container."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from inotify_simple import INotify, flags

_CHANGES = flags.MODIFY | flags.MOVE_SELF | flags.DELETE_SELF


class FileUses:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.read: set[Path] = set()  # before any change
        self.changed: set[Path] = set()
        self._inotify = INotify()
        self._paths: dict[int, Path] = {}
        for path in paths:
            with suppress(OSError):  # gone already
                self._paths[self._inotify.add_watch(path, flags.CLOSE_NOWRITE | _CHANGES)] = path

    def update(self) -> None:
        """Take in what has happened since the last call. It never blocks."""
        for event in self._inotify.read(timeout=0):
            if not (path := self._paths.get(event.wd)):
                continue
            if event.mask & _CHANGES:
                self.changed.add(path)
            elif event.mask & flags.CLOSE_NOWRITE and path not in self.changed:
                self.read.add(path)

    def close(self) -> None:
        self._inotify.close()
