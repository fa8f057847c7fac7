"""Collects the checksums that the ranks have made of a checkpoint which is being saved."""

import errno
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from hpcseq.ipc.heartbeat import Phase
from hpcseq.runs import block_sums, files, shares
from hpcseq.runs.block_sums import FileSums, Sums
from hpcseq.runs.manifest import Piece
from hpcseq.worker import context
from hpcseq.worker.peers import Peers


def beat_if_saving() -> None:
    """Send a heartbeat if training waits for the save. At other times it would hide a hang."""
    if (heartbeat := context.heartbeat()).phase == Phase.SAVING:
        heartbeat.beat()


def attempt(work: Callable[[], Sums]) -> Sums | OSError:
    """Return the sums or the error of this rank's work, for `collect`."""
    try:
        return work()
    except OSError as error:
        return error


def collect(outcome: Sums | OSError, peers: Peers) -> dict[str, FileSums]:
    """Return the sums of all ranks, or raise the OSError of one on all. A collective.

    The parts of a shared file must be in the order of their ranks.
    """
    sums: dict[str, FileSums] = {}
    for each in peers.all_gather(outcome):
        if isinstance(each, OSError):
            raise each
        for name, part in each.items():
            sums[name] = sums[name] + part if name in sums else part
    return sums


@dataclass
class WrittenByLibrary:
    """The `Staged` of a draft that a library has filled. The ranks share the hashing of its files.

    Where it can be told, a file is read on the host that wrote it, and so from the page cache.
    """

    draft: Path
    peers: Peers
    known: dict[str, FileSums] = field(default_factory=dict)  # hashed by this rank as it wrote
    is_large: bool = False  # the library has made training wait already

    def write(self) -> Sums:
        peers, host = self.peers, socket.gethostname()
        ranks = peers.all_gather((host, list(self.known)))
        known = {name for _, names in ranks for name in names}
        near = [rank for rank, (other, _) in enumerate(ranks) if other == ranks[0][0]]
        listed = peers.broadcast(self._list(known) if peers.rank == 0 else {})
        if isinstance(listed, OSError):
            raise listed
        mine = shares.of_rank(listed, peers.rank, peers.size, helpers=near)
        return collect(attempt(lambda: self.known | self._hash(mine, listed)), peers)

    def is_stranded(self) -> bool:
        return False

    def _list(self, known: set[str]) -> dict[str, range] | OSError:
        """Return the blocks of each file that has no sums yet."""
        try:
            found = {}
            for path in sorted(self.draft.rglob("*")):
                if (name := str(path.relative_to(self.draft))) not in known and path.is_file():
                    found[name] = range(max(1, block_sums.count_blocks(files.size(path))))
        except OSError as error:
            return error
        return found

    def _hash(self, mine: list[Piece], listed: dict[str, range]) -> dict[str, FileSums]:
        sums = {}
        for name, blocks in mine:
            files.refresh(path := self.draft / name)
            files.sync(path)
            sums[name] = block_sums.of_file(path, blocks, beat_if_saving)
            is_whole = sums[name].size == len(blocks) * block_sums.BLOCK_BYTES
            if not is_whole and blocks.stop < listed[name].stop:
                raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
        return sums
