"""Files that appear whole in the run's folder, however many ranks publish the same name.

No rank waits for another, since any of them may be the only one to publish.
"""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcseq.runs import files, unwritable


class Publisher:
    """Where rank 0 publishes a file, its version is the one that stays."""

    def __init__(self, staging: Path, rank: int) -> None:
        self._staging, self._rank = staging, rank

    @contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """Give a path that no other rank writes to, and afterwards remove what is left there."""
        folder = self._staging / f"draft-{secrets.token_hex(6)}"
        unwritable.retry(folder.mkdir)
        try:
            yield folder / Path(name).name
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Path, target: Path) -> None:
        """Move a file or folder into place. Into a folder that is there, it moves file by file."""
        if self._rank and not os.path.lexists(draft):  # many libraries write on rank 0 alone
            return
        is_folder = draft.is_dir()
        written = [path for path in draft.rglob("*") if not path.is_dir()] if is_folder else [draft]
        targets = {path: target / path.relative_to(draft) for path in written}
        for path, place in targets.items():
            files.sync(path)
            if self._rank == 0:
                self._claim(place)
        if not (is_folder and _moved_whole(draft, target)):
            for path, place in targets.items():
                place.parent.mkdir(parents=True, exist_ok=True)
                (self._offer if self._rank else files.publish)(path, place)

    # Rank 0 leaves its mark and then removes the offers. Another rank leaves its offer and then
    # looks for the mark. So at least one of the two sees the other.

    def _claim(self, target: Path) -> None:
        offers = self._offers(target)
        (offers / "0").touch()
        files.refresh(offers / "0")
        for offer in offers.glob("[1-9]*"):
            offer.unlink(missing_ok=True)

    def _offer(self, draft: Path, target: Path) -> None:
        offers = self._offers(target)
        offer = files.move(draft, offers / str(self._rank))
        with suppress(FileNotFoundError):  # rank 0 has just removed it
            if files.exists(offers / "0"):
                offer.unlink()
            else:
                files.move(offer, target)
                files.sync(target.parent)

    def _offers(self, target: Path) -> Path:
        folder = self._staging / f"offers-{hashlib.sha256(os.fsencode(target)).hexdigest()[:16]}"
        files.refresh(folder)
        folder.mkdir(exist_ok=True)
        return folder


def _moved_whole(folder: Path, target: Path) -> bool:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        files.publish(folder, target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        files.refresh(target)
        return False
    return True
