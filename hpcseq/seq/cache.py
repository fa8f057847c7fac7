"""What is worked out from a corpus once, for every rank and run under a root."""

import fcntl
import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hpcseq.errors import UsageError
from hpcseq.runs import files, names

_FORMAT = 1  # a new one leaves the old entries unused


@dataclass(frozen=True)
class Cache:
    dir: Path

    @classmethod
    def under(cls, root: str | Path) -> "Cache":
        return cls(Path(root, names.CACHE))

    def once(self, kind: str, key: object, fill: Callable[[Path], object]) -> Path:
        """The folder that `fill` makes. It appears whole, and its name stands for `key`."""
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
    """Hold a lock that only saves work: without it, the first to finish wins.

    Not filelock, which raises or retries for ever where flock gives ENOSYS, ENOLCK or 524.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(path.open("a"))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child may share the file
        yield
