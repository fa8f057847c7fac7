"""Finds the checkpoint to resume from. The ranks share its verification, and read it once.

What a rank has verified is then in its host's page cache, from which the checkpoint is loaded.
"""

import os
import random
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import xxhash

from hpcseq.runs import files, shares
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.manifest import Manifest, Piece
from hpcseq.worker import context
from hpcseq.worker.peers import Peers

_BLOCKS_PER_MARK = 16
_NO_MORE = -1  # in the place of a step that rank 0 asks the others to verify


def newest_valid(run: RunFolder, peers: Peers) -> int | None:
    """Return the newest valid checkpoint's step, and set aside damaged ones. A collective."""
    if peers.rank > 0:
        while (asked := peers.broadcast(_NO_MORE)) != _NO_MORE:
            peers.gather(_damage_in_share(run, asked, peers.rank, peers.size))
        return peers.broadcast(None)

    def damage(step: int) -> str | None:
        peers.broadcast(step)
        found: list[str | None] = peers.gather(_damage_in_share(run, step, 0, peers.size))
        rank = next((rank for rank, each in enumerate(found) if each), 0)
        # One node that cannot read the run's folder must not have every checkpoint set aside.
        if rank and not _damage_in_share(run, step, rank, peers.size):
            raise OSError(
                f"rank {rank} reads {run.checkpoints.path(step)} as damaged ({found[rank]}), and "
                "rank 0 does not; check that node's access to the file system"
            )
        return found[rank]

    step = run.checkpoints.prepare_resume(context.staging_dir(run), damage)
    peers.broadcast(_NO_MORE)
    return peers.broadcast(step)


def newest_valid_alone(run: RunFolder) -> int | None:
    """Return the step of the newest valid checkpoint. Rank 0 also sets aside damaged ones.

    It waits for no other rank. But it skips what another has verified, so those that call it at the
    same time share the work.
    """
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    unverified = partial(_unverified, run, rank, size)
    damage = partial(run.checkpoints.damage, select=unverified, on_block=context.heartbeat().beat)
    if rank == 0:
        return run.checkpoints.prepare_resume(context.staging_dir(run), damage)
    return next((step for step in reversed(run.checkpoints.steps()) if not damage(step)), None)


def _damage_in_share(run: RunFolder, step: int, rank: int, size: int) -> str | None:
    def select(listed: Manifest) -> list[Piece]:
        done = _Marks(run, listed).verified_blocks()
        blocks = ((name, block) for name, some in _share(listed, rank, size) for block in some)
        return shares.as_pieces(block for block in blocks if block not in done)

    return run.checkpoints.damage(step, select, context.heartbeat().beat)


def _unverified(run: RunFolder, rank: int, size: int, listed: Manifest) -> Iterator[Piece]:
    """Yield the pieces that have no mark, this rank's first. Asking for the next marks the last."""
    marks = _Marks(run, listed)
    mine = {(name, block) for name, some in _share(listed, rank, size) for block in some}
    own: list[int] = []
    others: list[int] = []
    for number, (name, blocks) in enumerate(marks.pieces):
        (own if (name, blocks.start) in mine else others).append(number)
    random.Random().shuffle(others)  # or all would take up the same piece of an absent rank's
    marked = marks.read()
    for number in own + others:
        if others and number == others[0]:
            marked = marks.read()
        if number not in marked and not marks.has(number):
            yield marks.pieces[number]
            marks.add(number)


def _share(listed: Manifest, rank: int, size: int) -> list[Piece]:
    return shares.of_rank({name: listed.blocks(name) for name in listed.names}, rank, size)


class _Marks:
    """An empty file for each piece of a checkpoint that some rank of this attempt found valid.

    With no keeper there are none, since that staging folder outlives the program.
    """

    def __init__(self, run: RunFolder, listed: Manifest) -> None:
        self.pieces: list[Piece] = [
            (name, listed.blocks(name)[start : start + _BLOCKS_PER_MARK])
            for name in listed.names
            for start in listed.blocks(name)[::_BLOCKS_PER_MARK]
        ]
        self._dir: Path | None = None
        if context.attempt():
            identity = xxhash.xxh3_64_hexdigest(msgspec.json.encode(listed))
            self._dir = context.staging_dir(run) / f"verified-{identity}"

    def read(self) -> set[int]:
        return set(files.numbered(self._dir)) if self._dir else set()

    def verified_blocks(self) -> set[tuple[str, int]]:
        marked = (self.pieces[number] for number in self.read())
        return {(name, block) for name, blocks in marked for block in blocks}

    def has(self, number: int) -> bool:
        return self._dir is not None and files.exists(self._dir / str(number))

    def add(self, number: int) -> None:
        if self._dir:
            with suppress(OSError):  # a full disk only costs time
                self._dir.mkdir(exist_ok=True)
                (self._dir / str(number)).touch()
