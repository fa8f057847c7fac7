"""Gets every rank the checkpoint that keepers hold in memory, as a folder to load.

A node keeps one copy, which all its ranks map. If it has none, its first rank receives one from a
peer, and gives it to its own keeper. If any rank fails at that, all resume from the disk.
"""

import mmap
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from hpcseq.ipc import memory_checkpoint
from hpcseq.ipc.heartbeat import SharedMemoryFolder
from hpcseq.ipc.memory_checkpoint import AskForRoom, Fetch, Hold, Label, MemoryCheckpoint
from hpcseq.runs import files
from hpcseq.runs.checkpoints import OBJECTS_FILE, Checkpoints
from hpcseq.runs.folder import RunFolder
from hpcseq.worker import context, warnings
from hpcseq.worker.checkpoint.memory_file import MemoryFile
from hpcseq.worker.peers import Peers

_CHUNK_BYTES = 4 << 20
_POLL_S = 0.1


class Offer(NamedTuple):
    """Where a rank is, and what its keeper holds."""

    node: str
    keeper: Path | None  # its socket
    label: Label | None = None
    sizes: Sequence[int] = ()
    peak_mb: int = 0


class CheckpointFolder:
    """A folder on the node that shows this process a checkpoint in memory."""

    def __init__(self, checkpoint: MemoryCheckpoint, shared: SharedMemoryFolder) -> None:
        self._checkpoint = checkpoint
        self.dir = Checkpoints(shared.dir).path(checkpoint.label.step)
        self.dir.mkdir()
        (self.dir / OBJECTS_FILE).symlink_to(checkpoint.objects_file)
        for name, content in checkpoint.other_files().items():
            (self.dir / name).parent.mkdir(exist_ok=True)
            (self.dir / name).write_bytes(content)
        # A loader's workers would keep the memory for as long as they live.
        os.register_at_fork(after_in_child=checkpoint.close)

    def close(self) -> None:
        """Let go of the memory, once nothing will be loaded any more."""
        shutil.rmtree(self.dir, ignore_errors=True)
        self._checkpoint.close()


def find(peers: Peers) -> CheckpointFolder | None:
    """Return the checkpoint to resume from, or None on every rank to use the disk. A collective."""
    run, shared = context.run(), context.shared_memory_folder()
    if not run or context.attempt() < 2 or peers.size == 1:
        return None
    own, offer = _fetch(shared.memory_socket if shared else None)
    if own and own.label.step != run.attempt(context.attempt()).from_step:  # the disk's is newer
        own.close()
        own, offer = None, Offer(offer.node, offer.keeper)
    folder = None
    if peers.any(own is not None):
        offers = peers.broadcast(peers.gather(offer))
        own = _spread(own, offers, peers)
        with suppress(OSError):
            folder = CheckpointFolder(own, shared) if own and shared else None
        if not peers.any(folder is None):
            return folder
    if held := folder or own:
        held.close()
    if peers.rank == 0:
        _await_write_behind(run)
    return None


def transfers(has: Sequence[int], lacks: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield who sends to whom, in order. A rank passes on what it has, so the senders double."""
    senders, waiting = list(has), list(lacks)
    while waiting:
        yield from zip(senders, waiting, strict=False)
        senders, waiting = senders + waiting[: len(senders)], waiting[len(senders) :]


def _fetch(keeper: Path | None) -> tuple[MemoryCheckpoint | None, Offer]:
    offer = Offer(os.environ.get("GROUP_RANK", ""), keeper)
    if keeper:
        answer, descriptors = memory_checkpoint.ask(keeper, Fetch())
        if answer.label:
            own = MemoryCheckpoint(answer.label, descriptors)
            return own, offer._replace(label=own.label, sizes=own.sizes, peak_mb=answer.peak_mb)
    return None, offer


def _spread(
    own: MemoryCheckpoint | None, offers: list[Offer], peers: Peers
) -> MemoryCheckpoint | None:
    """Return the newest checkpoint among the offers, if this rank can get it. A collective."""
    source = max(offers, key=lambda offer: offer.label.attempt if offer.label else 0)
    assert source.label
    own = _if_labelled(own, source.label)
    holders: dict[str, int] = {}  # by node
    for rank, offer in enumerate(offers):
        if offer.label == source.label:
            holders.setdefault(offer.node, rank)
    has = list(holders.values())
    for rank, offer in enumerate(offers):
        holders.setdefault(offer.node, rank)
    lacks = list(holders.values())[len(has) :]

    keeper = offers[holders[offers[peers.rank].node]].keeper
    if lacks:
        is_receiver = peers.rank in lacks
        with ExitStack() as stack:
            targets = _reserve(keeper, source, stack) if is_receiver else []
            if peers.any(is_receiver and not targets):
                return own
            for sender, receiver in transfers(has, lacks):
                if peers.rank == receiver:
                    own = _receive(targets, source, sender, peers)
                elif peers.rank == sender:
                    assert own
                    _send(own, receiver, peers)
        if is_receiver and own and keeper:
            memory_checkpoint.ask(keeper, Hold(own.label), own.descriptors)
        peers.any(False)  # a barrier: every node's keeper has it now
    return own or _if_labelled(_fetch(keeper)[0], source.label)


def _if_labelled(checkpoint: MemoryCheckpoint | None, label: Label) -> MemoryCheckpoint | None:
    if checkpoint and checkpoint.label != label:
        checkpoint.close()
        return None
    return checkpoint


def _reserve(keeper: Path | None, source: Offer, stack: ExitStack) -> list[MemoryFile]:
    """Return empty files for a copy of the source's checkpoint, or none if there is no room."""
    request = AskForRoom(sum(source.sizes), source.peak_mb)
    with suppress(OSError):
        if keeper and memory_checkpoint.ask(keeper, request)[0].is_granted:
            return [stack.enter_context(MemoryFile(size)) for size in source.sizes]
    return []


def _send(checkpoint: MemoryCheckpoint, receiver: int, peers: Peers) -> None:
    for descriptor in checkpoint.descriptors:
        # A private mapping, since torch wants a buffer that can be written.
        mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
        for chunk in torch.frombuffer(mapping, dtype=torch.uint8).split(_CHUNK_BYTES):
            dist.send(chunk, receiver, peers.group)
            context.heartbeat().beat()


def _receive(
    targets: list[MemoryFile], source: Offer, sender: int, peers: Peers
) -> MemoryCheckpoint:
    assert source.label
    buffer = bytearray(_CHUNK_BYTES)
    for target, size in zip(targets, source.sizes, strict=True):
        for start in range(0, size, _CHUNK_BYTES):
            chunk = memoryview(buffer)[: size - start]
            dist.recv(torch.frombuffer(chunk, dtype=torch.uint8), sender, peers.group)
            target.write(chunk)
            context.heartbeat().beat()
    return MemoryCheckpoint(source.label, [target.seal() for target in targets])


def _await_write_behind(run: RunFolder) -> None:
    """Wait for the attempt's first step to reach the disk, if it is only in a keeper's memory.

    If it does not, fence that write. The ranks go back to an older step, and cut the metrics there.
    """
    attempt, step = context.attempt(), context.step_from_memory()
    if not step or run.checkpoints.has(step):
        return
    warnings.warn(f"not every rank can get step {step} from memory, so they wait for the disk")
    deadline = time.monotonic() + context.config().checkpoint.deadline_s
    while time.monotonic() < deadline and not run.warnings.has(attempt, "not_durable"):
        if run.checkpoints.has(step):
            return
        context.heartbeat().beat()
        time.sleep(_POLL_S)
    files.revoke_folder(run.write_behind_dir(attempt, step))
    if not run.checkpoints.has(step):
        detail = f"step {step} is lost: neither the disk nor every rank could get it from memory"
        warnings.report("step_lost", detail)
