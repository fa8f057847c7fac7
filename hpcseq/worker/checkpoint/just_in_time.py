"""The just-in-time checkpoint: when a rank dies, one survivor saves the last finished step.

While training, each rank takes a `StepSnapshot` at the end of every step. It also keeps a
`StepRecord` of what it alone has in shared memory, where that outlives it (`ipc/rank_state.py`).

In an emergency save, each rank publishes its records, or its keeper does if it is dead. The first
survivor whose snapshot is still valid combines its own weights with those records. It gives
a large checkpoint to its keeper in memory (`to_memory`), and writes any other to the disk.
"""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from hpcseq.ipc import rank_state
from hpcseq.ipc.heartbeat import SharedMemoryFolder
from hpcseq.ipc.memory_checkpoint import Label
from hpcseq.ipc.rank_state import RankState
from hpcseq.runs.block_sums import FileSums
from hpcseq.runs.checkpoints import RankIndex
from hpcseq.runs.folder import RunFolder
from hpcseq.worker import context
from hpcseq.worker.checkpoint import state, to_memory
from hpcseq.worker.checkpoint.loop_state import LoopFile, LoopState
from hpcseq.worker.checkpoint.step_snapshot import SnapshotData, SnapshotOutdated, StepSnapshot
from hpcseq.worker.progress import NO_BEST, Best
from hpcseq.worker.step_controller import StepController
from hpcseq.worker.warnings import warn

_UPDATE_WAIT_S = 2  # for an update that is under way to reach the end of its step
_RECORDS_WAIT_S = 5  # for the other ranks' records
_OPTIONAL_RECORDS_WAIT_S = 0.5  # if the ranks seem alike, a lost node is not worth a long wait
_POLL_S = 0.002
_COMPARE_EVERY_STEPS = 100
_SLOW_SNAPSHOT_S = 0.01  # beside which a second record of the step's end costs nothing
_MAX_COPY_BYTES = rank_state.MAX_BYTES * 3 // 4


class StepRecord(NamedTuple):
    """A rank's own state, either just before a step's update or at the step's end."""

    step: int
    is_end: bool
    loop_state: dict[str, Any]  # see `LoopState.for_every_step`
    best: Best
    snapshot: SnapshotData | None = None  # at an end, once taken; without too large a copy
    metrics: dict[str, float] | None = None  # at an end, those that are not written yet

    @property
    def when(self) -> tuple[int, bool]:
        """A key that orders records in time, and is equal for the same point on two ranks."""
        return self.step, self.is_end

    @property
    def position(self) -> Any:
        return self.loop_state["position"]


class RankStateLost(Exception):
    """Some rank's state at the step cannot be recovered. The message says why."""


class JustInTimeCheckpoint:
    """Keeps a rank ready to save its last finished step. It adds itself to the emergency save."""

    def __init__(
        self,
        run: RunFolder,
        shared: SharedMemoryFolder,
        objects: state.Objects,
        loop_state: LoopState,
        controller: StepController,
    ) -> None:
        if any(map(state.is_sharded, state.parameters_of(objects))):
            raise ValueError("sharded parameters are not replicated; drop replicated=True")
        self._run = run
        self._shared = shared
        self._objects = objects
        self._loop_state = loop_state
        self._controller = controller
        self._peers = controller.peers
        self._records = RankState(shared.rank_state)
        # Held while the snapshot is replaced or saved, so that no update begins meanwhile.
        self._lock = threading.Condition()
        self._snapshot: StepSnapshot | None = None
        self._end: StepRecord | None = None  # of the step that can be saved now, if any
        self._is_finite = True  # whether the weights were at that step's end
        self._is_updating = False
        self._updated_in: dict[int, int] = {}  # the step of each optimiser's last update, by `id`
        self._steps = 0  # of this attempt
        self._snapshot_s = 0.0  # how long the last one took
        self._have_ranks_differed = False
        self._has_warned = False
        for optimizer in optimizers(objects):
            optimizer.register_step_pre_hook(partial(self._before_update, id(optimizer)))
        controller.emergency_save.tasks.insert(0, self.save)

    @property
    def is_armed(self) -> bool:
        """Whether an emergency save would call `save`."""
        return self.save in self._controller.emergency_save.tasks

    def disarm(self, reason: str) -> None:
        """Warn, and make no just-in-time checkpoint on this rank."""
        warn(f"{reason}; replicated=True is off")
        with suppress(ValueError):  # it is disarmed already, or saving
            self._controller.emergency_save.tasks.remove(self.save)

    # While training, on the main thread

    def end_step(self) -> None:
        """Take the step's snapshot. Every rank must call it, since some calls are collectives."""
        step = self._controller.step
        # Checkpoints hold no gradients, so a step that leaves some to the next cannot be saved.
        can_be_saved = not any(
            self._updated_in.get(id(optimizer)) != step and state.has_gradients(optimizer)
            for optimizer in optimizers(self._objects)
        )
        snapshot = self._snapshot
        # Reading a large state takes a good share of the step, in which this rank may die too.
        is_recorded = can_be_saved and self._snapshot_s > _SLOW_SNAPSHOT_S
        if is_recorded:
            self._record(is_end=True)
        if can_be_saved or not snapshot:
            began = time.perf_counter()
            snapshot = StepSnapshot(self._objects, snapshot)
            self._snapshot_s = time.perf_counter() - began
        is_finite = can_be_saved and self._controller.divergence.are_own_weights_finite(step)
        with self._lock:
            self._snapshot, self._is_updating = snapshot, False
            if can_be_saved:
                self._is_finite = is_finite
                self._end = self._record(is_end=True, snapshot=snapshot.data, replaces=is_recorded)
                self._pace = self._controller.progress.pace_at(step)
            self._lock.notify()
        if self._steps % _COMPARE_EVERY_STEPS == 0:
            self._compare_ranks(snapshot.data)
        self._steps += 1

    def _before_update(self, optimizer_id: int, *_: object) -> None:
        self._updated_in[optimizer_id] = self._controller.step
        if self._is_updating:
            return
        self._record(is_end=False)
        if torch.cuda.is_initialized():  # under NCCL, this is where a survivor must get stuck
            torch.cuda.current_stream().synchronize()
        with self._lock:
            self._end, self._is_updating = None, True

    def _record(
        self, is_end: bool, snapshot: SnapshotData | None = None, replaces: bool = False
    ) -> StepRecord:
        """Put a record into shared memory. With `replaces`, it takes the place of the last one."""
        controller = self._controller
        loop_state = self._loop_state.for_every_step()
        record = StepRecord(controller.step, is_end, loop_state, controller.best)
        if is_end:
            if snapshot and len(snapshot.copy) > _MAX_COPY_BYTES:
                snapshot = snapshot._replace(copy=b"")
            metrics = controller.progress.unwritten_metrics()
            record = record._replace(snapshot=snapshot, metrics=metrics)
        self._records.add(msgspec.msgpack.encode(record), replaces)
        return record

    def _compare_ranks(self, snapshot: SnapshotData) -> None:
        """Learn whether the ranks are alike, in case one is later lost along with its records."""
        in_place, copy = snapshot.checksums
        # With the negated values, one all-reduce gives both the highest and the lowest.
        highest = self._peers.all_reduce_max(in_place, -in_place, copy, -copy)
        differ_in_place, differ_in_copy = highest[0] != -highest[1], highest[2] != -highest[3]
        self._have_ranks_differed |= differ_in_place or differ_in_copy
        if differ_in_place and self._peers.rank == 0 and not self._has_warned:
            self._has_warned = True
            warn(
                "the ranks differ in their weights or other large state, so no survivor can save "
                "for the others; drop replicated=True"
            )

    @property
    def _ranks_seem_alike(self) -> bool:
        return self._steps > 0 and not self._have_ranks_differed

    # In the emergency save

    def save(self) -> None:
        """Save the last finished step, if this rank is the first that can, or warn why it cannot.

        It needs neither the main thread nor a collective.
        """
        staging = context.staging_dir(self._run)
        with self._lock:
            self._lock.wait_for(lambda: not self._is_updating, _UPDATE_WAIT_S)
            rank_state.publish(self._shared.rank_state, staging, self._peers.rank)
            end = self._end
            if not end or end.step <= self._run.checkpoints.last_step():
                return
            if not self._is_finite and self._controller.divergence.stops:
                return
            try:
                self._claim_and_save(end, staging)
            except SnapshotOutdated:
                warn(f"step {end.step} is not saved: the weights have changed since its end")
            except RankStateLost as reason:
                warn(f"step {end.step} is not saved: {reason}")
            except OSError as error:
                warn(f"could not save step {end.step}: {error}")

    def _claim_and_save(self, end: StepRecord, staging: Path) -> None:
        assert self._snapshot
        claim = staging / "rescue"
        try:
            claim.mkdir()  # atomic, so only one survivor gets it
        except FileExistsError:
            return
        is_in_memory = False
        try:
            records = self._wait_for_records(end, staging)
            ends = _ends_of_all_ranks(end, records, self._peers.rank)
            snapshots = _snapshots_of_all_ranks(
                end, records, self._snapshot.data, self._ranks_seem_alike
            )
            best = self._best_that_exists(ends[0].best, end.step)
            loop_file = LoopFile([each.loop_state for each in ends], best, ends[0].metrics or {})
            is_in_memory = self._save_to_memory(end.step, snapshots, loop_file)
            if not is_in_memory:
                self._save_to_disk(end.step, snapshots, loop_file, claim)
        finally:
            if not (is_in_memory or self._run.checkpoints.has(end.step)):
                shutil.rmtree(claim, ignore_errors=True)  # leave it to another survivor
        self._run.save_pace(context.attempt(), self._pace)
        where = " to memory" if is_in_memory else ""
        print(f"hpcseq: saved step {end.step}{where} before stopping", flush=True)

    def _save_to_memory(self, step: int, snapshots: list[SnapshotData], loop: LoopFile) -> bool:
        """Give the checkpoint to the keeper, and return whether it holds it."""
        assert self._snapshot
        # A later step may take the place of one in memory, so one that must be kept goes to disk.
        keep_every = context.config().checkpoint.keep_every
        if loop.best.step == step or (keep_every and step % keep_every == 0) or not self._is_finite:
            return False
        size = to_memory.size_of(self._snapshot.states(snapshots[0]))
        if not to_memory.is_wanted(self._shared, size):
            return False
        try:
            with closing(to_memory.Draft(size)) as draft:
                index = _write_objects(self._snapshot, snapshots, draft.write_rank)
                label = Label(step, context.attempt(), loop.best.step)
                draft.hand_over(index, loop, label, self._shared)
        except OSError as error:
            warn(f"could not save step {step} to memory, so it goes to the disk: {error}")
            return False
        return True

    def _save_to_disk(
        self, step: int, snapshots: list[SnapshotData], loop: LoopFile, staging: Path
    ) -> None:
        assert self._snapshot
        checkpoints = self._run.checkpoints
        draft = checkpoints.draft(step, staging)
        draft.mkdir()
        sums: dict[str, FileSums] = {}

        def write_rank(states: dict[str, Any], rank: int) -> None:
            sums.update(state.write_rank(states, draft, rank))

        index = _write_objects(self._snapshot, snapshots, write_rank)
        if index.owners:
            index.write(draft)
        loop.write(draft)
        checkpoints.commit(step, staging, loop.best.step, is_finite=self._is_finite, sums=sums)
        with suppress(OSError):  # rank 0 may be pruning too
            policy = context.config().checkpoint
            checkpoints.prune(policy.keep, loop.best.step, staging, policy.keep_every)

    def _wait_for_records(self, end: StepRecord, staging: Path) -> list[list[StepRecord]]:
        """Return each rank's last records. A rank that was lost with its keeper has none."""
        are_needed = _has_state_of_its_own(end) or not self._ranks_seem_alike
        deadline = time.monotonic() + (_RECORDS_WAIT_S if are_needed else _OPTIONAL_RECORDS_WAIT_S)
        published = rank_state.published_ranks(staging)
        while len(published) < self._peers.size and time.monotonic() <= deadline:
            time.sleep(_POLL_S)
            published = rank_state.published_ranks(staging)
        records = []
        for rank in range(self._peers.size):
            encoded = rank_state.read(staging, rank) if rank in published else []
            records.append([msgspec.msgpack.decode(each, type=StepRecord) for each in encoded])
        return records

    def _best_that_exists(self, best: Best, step: int) -> Best:
        """Return `best`, or the one before it if rank 0 died before it had saved that step."""
        checkpoints = self._run.checkpoints
        steps = checkpoints.steps()
        if best.step in (*steps, step):
            return best
        return LoopFile.read(checkpoints.path(steps[-1])).best if steps else NO_BEST


def optimizers(objects: state.Objects) -> list[Any]:
    """Return the objects whose updates can be hooked."""
    found: list[Any] = [
        each for each in objects.values() if hasattr(each, "register_step_pre_hook")
    ]
    # accelerate's wrapper has the method, but only the optimiser inside it takes hooks.
    return [each.optimizer if hasattr(each, "accelerator_state") else each for each in found]


def _ends_of_all_ranks(
    end: StepRecord, records: list[list[StepRecord]], own_rank: int
) -> list[StepRecord]:
    """Return a record for each rank, with its random state and its position at the step's end.

    A rank may have died short of that end. An earlier record of its then does as well, if this rank
    drew no random number from that point on. That does not go for rank 0, which often does more.
    """
    if not _has_state_of_its_own(end):
        return [_matching(end, theirs) or end for theirs in records]
    lost = "some rank's own state there is unknown"
    own_end = _matching(end, records[own_rank])
    if not own_end:
        raise RankStateLost(lost)
    equivalent = {each.when for each in records[own_rank] if _lags_only_in_batches(each, own_end)}
    found = []
    for rank, theirs in enumerate(records):
        accepted = {end.when} if rank == 0 else equivalent
        usable = [each for each in theirs if each.when in accepted]
        if not usable:
            raise RankStateLost(lost)
        latest = max(usable, key=lambda each: each.when)
        latest.position["taken"] = own_end.position["taken"]
        found.append(latest)
    return found


def _snapshots_of_all_ranks(
    end: StepRecord, records: list[list[StepRecord]], own: SnapshotData, seem_alike: bool
) -> list[SnapshotData]:
    """Return each rank's snapshot at the step's end.

    A rank that did not get there is given this one's, if no two ranks have been seen to differ.
    """
    seen = {(r.step, r.snapshot.checksums) for theirs in records for r in theirs if r.snapshot}
    agree_in_every_step = len(seen) == len({step for step, _ in seen})
    found = []
    for rank, their_records in enumerate(records):
        their_end = _matching(end, their_records)
        theirs = their_end.snapshot if their_end else None
        is_alike = (
            theirs.checksums == own.checksums if theirs else seem_alike and agree_in_every_step
        )
        if is_alike:
            found.append(own)
        elif theirs and theirs.in_place_checksum == own.in_place_checksum and theirs.copy:
            found.append(theirs)
        else:
            raise RankStateLost(f"the ranks' objects differ, and those of rank {rank} are lost")
    return found


def _write_objects(
    own: StepSnapshot,
    snapshots: list[SnapshotData],
    write_rank: Callable[[dict[str, Any], int], None],
) -> RankIndex:
    """Write rank 0's file, and one for the first of each set of ranks that differ from it."""
    first_with: dict[int, int] = {}
    owners = [first_with.setdefault(s.copy_checksum, rank) for rank, s in enumerate(snapshots)]
    index = RankIndex(len(snapshots))
    with own.unchanged():
        of_rank_0 = own.states(snapshots[0])
        write_rank(of_rank_0, 0)
        for owner in set(owners) - {0}:
            differences = own.differences(own.states(snapshots[owner]), of_rank_0)
            write_rank(differences, owner)
            sharing = [rank for rank, each in enumerate(owners) if each == owner]
            for name in differences:
                owners_of_object = index.owners.setdefault(name, [0] * len(owners))
                for rank in sharing:
                    owners_of_object[rank] = owner
    return index


def _has_state_of_its_own(record: StepRecord) -> bool:
    """Return whether the loop keeps state that each rank must give for itself."""
    return bool(record.loop_state["random"] or record.position["taken"])


def _matching(wanted: StepRecord, records: list[StepRecord]) -> StepRecord | None:
    """Return the record of the same point in time."""
    return next((each for each in records if each.when == wanted.when), None)


def _lags_only_in_batches(record: StepRecord, end: StepRecord) -> bool:
    return (
        record.when <= end.when
        and record.position["epoch"] == end.position["epoch"]
        and record.loop_state["random"] == end.loop_state["random"]
    )
