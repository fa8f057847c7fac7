"""Caches what is computed from a corpus, such as its vocabulary, for all runs under a root."""

import fcntl
import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hpcseq.errors import UsageError
from hpcseq.runs import files, names

_FORMAT = 1  # raising it invalidates every entry


@dataclass(frozen=True)
class Cache:
    """A root's cache folder. Any number of threads, ranks and runs may use it at once."""

    dir: Path

    @classmethod
    def under(cls, root: str | Path) -> "Cache":
        return cls(Path(root, names.CACHE))

    def once(self, kind: str, key: object, fill: Callable[[Path], object]) -> Path:
        """Return the folder of the entry for `key`, and create the entry first if it is missing.

        `fill` is given an empty folder to write into, which then appears atomically.
        """
        folder = self.dir / kind / hashlib.sha256(repr((_FORMAT, key)).encode()).hexdigest()[:32]
        if not files.exists(folder):
            try:
                self._make(folder, fill)
            except OSError as error:
                raise UsageError(
                    f"cannot write to the root {self.dir.parent} ({error.strerror}); "
                    "make room, or set root=DIR"
                ) from None
        return folder

    def _make(self, folder: Path, fill: Callable[[Path], object]) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked_if_possible(folder.with_suffix(".lock")), suppress(FileExistsError):
            if not files.exists(folder):
                with files.new_folder(folder) as draft:
                    fill(draft)
                    for path in draft.iterdir():
                        files.sync(path)


@contextmanager
def _locked_if_possible(path: Path) -> Iterator[None]:
    """Hold a file lock, if the file system has locks.

    The lock only avoids duplicate work: without it, the first to finish wins. The filelock package
    is no use here, since it raises or retries for ever where flock gives ENOSYS, ENOLCK or 524.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(path.open("a"))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child may share the file
        yield
