"""How a `Loop`'s state gets into a checkpoint: staged on the main thread, and then written.

`objects.pt` holds rank 0's objects. If they are large, the ranks share the writing of what they
have in common (see `torch_file`). Another rank's own file holds only what differs from rank 0's
(see `per_rank`). DTensors go through `torch.distributed.checkpoint`, each shard from its own rank.
Every rank hashes the bytes that it writes, and rank 0 collects the sums.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpcseq.runs.block_sums import BLOCK_BYTES, FileSums, HashingFile, Sums
from hpcseq.runs.checkpoints import RankIndex, rank_file
from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import checksums, hashing, per_rank, shards, state, torch_file
from hpcseq.worker.checkpoint.host_memory import HostMemory
from hpcseq.worker.checkpoint.loop_state import LoopFile, LoopState
from hpcseq.worker.checkpoint.torch_file import FilePart, Pickled
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import Best

_LARGE_BYTES = 8 << 20  # a smaller state is written at once, with no copy
_MIN_PATIENCE_S = 2  # with the other ranks, in an emergency


class LoopWriter:
    """The `Writer` of a `Loop`. See `saver` for when it is called."""

    def __init__(self, objects: state.Objects, loop_state: LoopState, peers: Peers) -> None:
        self._objects = objects
        self._loop_state = loop_state
        self._peers = peers
        self._memory = HostMemory()
        self._is_load_checked = False

    def reserve_memory(self) -> None:
        """Allocate the host memory for this rank's part, ahead of the first save.

        Call it once the state has its full size, which an optimiser's has only after a step. It
        assumes that the ranks are alike. If they are not, the first save allocates more.
        """
        states = state.of_all(self._objects)
        if _is_large(states):
            local = [each.to_local() for each in state.shards_of(states).values()]
            plain = {
                each.data_ptr(): each for each in _tensors_in(states) if checksums.is_plain(each)
            }
            share = _size(list(plain.values())) // self._peers.size
            self._memory.reserve(_size(local) + share + BLOCK_BYTES, [*local, *plain.values()])

    def stage(self, draft: Path, best: Best) -> "StagedState":
        """Work out this rank's part, and copy it to host memory if it is written later."""
        peers, digests = self._peers, per_rank.Digests()
        loop_file = LoopFile(peers.gather(self._loop_state.for_checkpoint()), best, metrics={})
        states = state.of_all(self._objects)
        index, differences = per_rank.compare(self._objects, states, peers, digests)
        own = _with_stubs(states if peers.rank == 0 else differences)
        has_file = peers.rank == 0 or bool(own)
        if has_file:
            self._check_loadable([own, loop_file.ranks])

        dtensors = state.shards_of(states)
        # One large rank sends all to the background.
        is_large, has_shards = map(bool, peers.all_reduce_max(_is_large(states), bool(dtensors)))
        writers = peers.in_background if is_large or has_shards else peers
        staged = StagedState(draft, writers, loop_file, index, is_large)
        if has_shards:
            staged.shards = {
                per_rank.shard_key(at, each, index): each for at, each in dtensors.items()
            }
        if not is_large:
            staged.small_state = own if has_file else None
            return staged

        pickled = Pickled.of(own) if has_file else None
        if peers.size > 1:
            first = pickled if peers.rank == 0 else None
            staged.parts[0] = torch_file.share(first, states, digests, peers)
        if pickled and peers.rank not in staged.parts:
            staged.parts[peers.rank] = torch_file.whole(pickled)
        self._copy_to_host(staged)
        return staged

    def _copy_to_host(self, staged: "StagedState") -> None:
        dtensors = staged.shards or {}
        local = {key: each.to_local() for key, each in dtensors.items()}
        plain = [each for each in local.values() if checksums.is_plain(each)]
        spans = [each for part in staged.parts.values() for each in part.data]
        copies = iter(self._memory.copy([*spans, *plain]))
        for part in staged.parts.values():
            part.data = [next(copies) for _ in part.data]
        for key, each in local.items():
            copy = next(copies) if checksums.is_plain(each) else each.to("cpu", copy=True)
            dtensors[key] = torch_internals.with_local_tensor(dtensors[key], copy)

    def _check_loadable(self, content: object) -> None:
        """Check that the first file which this rank writes in an attempt could be loaded again.

        torch saves anything, and refuses only at the resume, when hours of work may depend on it.
        """
        if not self._is_load_checked and (refused := Pickled.of(content).unsafe_globals()):
            raise TypeError(
                f"a state_dict holds {', '.join(sorted(refused))}, which could not be loaded "
                "again; keep to tensors and plain values, or use "
                "torch.serialization.add_safe_globals"
            )
        self._is_load_checked = True


@dataclass
class StagedState:
    """One rank's part of a checkpoint, between `LoopWriter.stage` and the disk."""

    draft: Path
    peers: Peers
    loop_file: LoopFile
    index: RankIndex | None  # None if no rank differs from rank 0
    is_large: bool
    small_state: dict[str, Any] | None = None  # for this rank's file, and not a copy
    parts: dict[int, FilePart] = field(default_factory=dict)  # by the rank whose file it is
    shards: dict[str, Any] | None = None  # None if no rank has DTensors
    _began_at: float = field(default_factory=time.monotonic)
    _idle_since: float | None = None  # while it may be waiting for other ranks

    def write(self) -> Sums:
        """Write this rank's part, and return the sums of all. Raises OSError if any rank fails."""
        is_shared = 0 in self.parts and self.parts[0].is_shared
        is_alone = not (is_shared or self.index or self.shards is not None)  # as rank 0 then is
        sums = self._write_own_files({}) if is_alone else self._write_together(is_shared)
        if self.peers.rank == 0:
            self._write_files_of_rank_0()
        return sums

    def is_stranded(self) -> bool:
        """Return whether the other ranks have kept this one waiting for longer than it worked."""
        since = self._idle_since
        if since is None:
            return False
        return time.monotonic() - since > max(_MIN_PATIENCE_S, since - self._began_at)

    def _write_together(self, is_shared: bool) -> Sums:
        crcs, sums = {}, {}
        if is_shared:
            own_crcs = self.parts[0].crcs()
            with self._waiting():
                crcs[0] = self.peers.all_gather(own_crcs)
        if self.shards is not None:
            with self._waiting():
                sums = shards.write(self.shards, self.draft, self.peers.group, self._open_shard)
        outcome = hashing.attempt(lambda: sums | self._write_own_files(crcs))
        with self._waiting():
            return hashing.collect(outcome, self.peers)

    def _write_own_files(self, crcs: dict[int, list[torch_file.Crcs]]) -> dict[str, FileSums]:
        if self.small_state is not None:
            return state.write_rank(self.small_state, self.draft, self.peers.rank)
        sums = {}
        for rank, part in self.parts.items():
            path = rank_file(self.draft, rank)
            written = part.write(path, crcs.get(rank) or [part.crcs()], hashing.beat_if_saving)
            sums[str(path.relative_to(self.draft))] = written
        return sums

    def _write_files_of_rank_0(self) -> None:
        self.loop_file.write(self.draft)
        if self.index:
            self.index.write(self.draft)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._idle_since = time.monotonic()
        try:
            yield
        finally:
            self._idle_since = None

    @contextmanager
    def _open_shard(self, path: Path) -> Iterator[HashingFile]:
        """Open a file for torch, which writes between two of its own collectives."""
        self._idle_since = None
        try:
            with HashingFile(path, on_block=hashing.beat_if_saving) as file:
                yield file
        finally:
            self._idle_since = time.monotonic()


def _with_stubs(states: Any) -> Any:
    """Return the states, with a meta tensor of its shape and type in the place of each DTensor."""
    stubs = {
        path: torch.empty(each.shape, dtype=each.dtype, device="meta")
        for path, each in state.shards_of(states).items()
    }
    return torch_internals.replace_leaves(states, stubs) if stubs else states


def _tensors_in(states: object) -> list[Tensor]:
    return [leaf for leaf in torch_internals.leaves(states) if isinstance(leaf, Tensor)]


def _size(tensors: list[Tensor]) -> int:
    return sum(each.numel() * each.itemsize for each in tensors)


def _is_large(states: dict[str, Any]) -> bool:
    return _size(_tensors_in(states)) > _LARGE_BYTES
