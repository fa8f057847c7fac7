"""The just-in-time checkpoint: when a rank dies, one survivor saves the last finished step."""

import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from hpcseq.ipc import rank_state
from hpcseq.ipc.heartbeat import SharedMemoryFolder
from hpcseq.ipc.rank_state import RankState
from hpcseq.runs.checkpoints import LOOP_FILE, RankIndex
from hpcseq.runs.folder import RunFolder
from hpcseq.worker import context
from hpcseq.worker.checkpoint import state
from hpcseq.worker.checkpoint.step_snapshot import SnapshotData, SnapshotOutdated, StepSnapshot
from hpcseq.worker.step_controller import NO_BEST, StepController
from hpcseq.worker.warnings import warn

_UPDATE_S = 2  # for an update that is under way to reach the end of its step
_KEEPSAKES_S, _POLL_S = 5, 0.002
_OPTIONAL_KEEPSAKES_S = 0.5  # if the ranks seem alike, a lost node is not worth a long wait
_COMPARE_EVERY = 100  # steps
_MAX_COPY_BYTES = rank_state.MAX_BYTES * 3 // 4


class Moment(NamedTuple):
    """A rank's own state, just before a step's update or at its end."""

    step: int
    is_end: bool
    own: dict[str, Any]
    best: tuple[float, int]
    snapshot: SnapshotData | None = None  # at an end; without its copy if that is too large
    metrics: dict[str, float] | None = None  # at an end, those that are not written yet


class Unknown(Exception):
    """Some rank's state at the step cannot be had. The message says why."""


class JustInTimeCheckpoint:
    def __init__(
        self,
        run: RunFolder,
        shared: SharedMemoryFolder,
        objects: Mapping[str, state.Stateful],
        controller: StepController,
        own_state: Callable[[], dict[str, Any]],
    ) -> None:
        self._run, self._shared, self._controller, self._own_state = (
            run,
            shared,
            controller,
            own_state,
        )
        if any(map(state.is_sharded, state.parameters_of(objects))):
            raise ValueError("sharded parameters are not replicated; drop replicated=True")
        self._objects, self._rank_state = objects, RankState(shared.rank_state)
        # Held while the boundary moves or is being saved, so that no update begins meanwhile.
        self._gate = threading.Condition()
        self._boundary: StepSnapshot | None = None
        self._marked: Moment | None = None
        self._is_updating = False
        self._updated_in: dict[int, int] = {}  # the step of each optimiser's last update
        self._steps, self._has_differed, self._has_warned = 0, False, False
        for item in optimizers(objects):
            item.register_step_pre_hook(partial(self._before_update, id(item)))

    def mark(self) -> None:
        """A step has ended. Every rank calls it."""
        # Checkpoints hold no gradients, so a step that leaves some to the next is not whole.
        is_whole = not any(
            self._updated_in.get(id(item)) != self._controller.step and _has_gradients(item)
            for item in optimizers(self._objects)
        )
        boundary = self._boundary
        if is_whole or not boundary:
            boundary = StepSnapshot(self._objects, boundary)
        with self._gate:
            self._boundary, self._is_updating = boundary, False
            if is_whole:
                self._marked, self._pace = (
                    self._keep(boundary.data),
                    self._controller.pace_so_far(),
                )
            self._gate.notify()
        if self._steps % _COMPARE_EVERY == 0:
            self._compare(boundary.data)
        self._steps += 1

    def _compare(self, snapshot: SnapshotData) -> None:
        """Learn whether the ranks are alike, for the day that one is lost with its keepsakes."""
        peers, (watched, copied, _) = self._controller.peers, snapshot
        highest = peers.all_reduce_max(watched, -watched, copied, -copied)
        differ_in_watched, differ_in_copied = sum(highest[:2]) != 0, sum(highest[2:]) != 0
        self._has_differed |= differ_in_watched or differ_in_copied
        if differ_in_watched and peers.rank == 0 and not self._has_warned:
            self._has_warned = True
            warn(
                "the ranks differ in their weights or other large state, so no survivor can save "
                "for the others; drop replicated=True"
            )

    def _before_update(self, optimizer_id: int, *_: object) -> None:
        self._updated_in[optimizer_id] = self._controller.step
        if self._is_updating:
            return
        self._keep(None)
        if torch.cuda.is_initialized():  # under NCCL, this is where a survivor must get stuck
            torch.cuda.current_stream().synchronize()
        with self._gate:
            self._marked, self._is_updating = None, True

    def _keep(self, snapshot: SnapshotData | None) -> Moment:
        controller = self._controller
        moment = Moment(controller.step, snapshot is not None, self._own_state(), controller.best)
        if snapshot:
            if len(snapshot.copy) > _MAX_COPY_BYTES:
                snapshot = snapshot._replace(copy=b"")
            moment = moment._replace(snapshot=snapshot, metrics=controller.unwritten_metrics())
        self._rank_state.add(msgspec.msgpack.encode(moment))
        return moment

    def save(self) -> None:
        """Needs neither the main thread nor a collective. The first rank to be able does it."""
        staging, rank = context.staging_dir(self._run), self._controller.peers.rank
        with self._gate:
            self._gate.wait_for(lambda: not self._is_updating, _UPDATE_S)
            rank_state.publish(self._shared.rank_state, staging, rank)
            if (marked := self._marked) and marked.step > self._run.checkpoints.last_step():
                try:
                    self._save(marked, staging)
                except SnapshotOutdated:
                    warn(f"step {marked.step} is not saved: the weights have changed since its end")
                except Unknown as reason:
                    warn(f"step {marked.step} is not saved: {reason}")
                except OSError as error:
                    warn(f"could not save step {marked.step}: {error}")

    def _save(self, marked: Moment, staging: Path) -> None:
        claim, checkpoints = staging / "rescue", self._run.checkpoints
        try:
            claim.mkdir()
        except FileExistsError:
            return
        try:
            ranks = self._await_keepsakes(marked, staging)
            moments, snapshots = self._moments(marked, ranks), self._snapshots(marked, ranks)
            (draft := checkpoints.draft(marked.step, claim)).mkdir()
            self._write_objects(snapshots, draft)
            best, owns = self._best(moments[0].best, marked.step), [each.own for each in moments]
            metrics = moments[0].metrics or {}
            state.write({"ranks": owns, "best": best, "metrics": metrics}, draft / LOOP_FILE)
            checkpoints.commit(marked.step, claim, best[1])
        finally:
            if not checkpoints.has(marked.step):  # leave it to another
                shutil.rmtree(claim, ignore_errors=True)
        self._run.save_pace(context.attempt(), self._pace)
        with suppress(OSError):  # rank 0 may be pruning too
            checkpoints.prune(context.config().checkpoint.keep, best[1], claim)
        print(f"hpcseq: saved step {marked.step} before stopping", flush=True)

    def _best(self, known: tuple[float, int], step: int) -> tuple[float, int]:
        """Of the checkpoints that exist. Rank 0 may have died before it had written a better."""
        checkpoints = self._run.checkpoints
        steps = checkpoints.steps()
        if known[1] in (*steps, step):
            return known
        return state.read(checkpoints.path(steps[-1]) / LOOP_FILE)["best"] if steps else NO_BEST

    def _await_keepsakes(self, marked: Moment, staging: Path) -> list[list[Moment]]:
        """Each rank's last moments. One that was lost with its keeper has none."""
        size, are_needed = (
            self._controller.peers.size,
            _is_individual(marked) or not self._seem_alike,
        )
        deadline = time.monotonic() + (_KEEPSAKES_S if are_needed else _OPTIONAL_KEEPSAKES_S)
        while len(there := rank_state.published_ranks(staging)) < size:
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_S)
        records = (rank_state.read(staging, rank) if rank in there else [] for rank in range(size))
        return [[msgspec.msgpack.decode(each, type=Moment) for each in own] for own in records]

    @property
    def _seem_alike(self) -> bool:
        return self._steps > 0 and not self._has_differed

    def _moments(self, marked: Moment, ranks: list[list[Moment]]) -> list[Moment]:
        """Each rank's random state and place in the data at the step's end.

        A rank may have died short of that. An earlier moment of its does as well, if this rank drew
        no random number from then on. Not for rank 0, which often does more.
        """
        if not _is_individual(marked):
            return [_at(marked, moments) or marked for moments in ranks]
        mine, unknown = ranks[self._controller.peers.rank], "some rank's own state there is unknown"
        if not (end := _at(marked, mine)):
            raise Unknown(unknown)
        alike = {each[:2] for each in mine if _differs_only_in_batches(each, end)}
        found = []
        for rank, moments in enumerate(ranks):
            usable = [moment for moment in moments if moment[:2] in (alike if rank else [end[:2]])]
            if not usable:
                raise Unknown(unknown)
            found.append(max(usable, key=lambda moment: moment[:2]))
            found[-1].own["position"]["taken"] = end.own["position"]["taken"]
        return found

    def _snapshots(self, marked: Moment, ranks: list[list[Moment]]) -> list[SnapshotData]:
        """Each rank's objects at the step's end.

        A rank that did not get there is given this one's, if no two ranks have been seen to differ.
        """
        assert self._boundary
        mine = self._boundary.data
        ends = {(each.step, each.snapshot[:2]) for own in ranks for each in own if each.snapshot}
        seem_alike = self._seem_alike and len(ends) == len({step for step, _ in ends})
        found = []
        for rank, moments in enumerate(ranks):
            theirs = end.snapshot if (end := _at(marked, moments)) else None
            if (theirs[:2] == mine[:2]) if theirs else seem_alike:
                found.append(mine)
            elif theirs and theirs.in_place_checksum == mine.in_place_checksum and theirs.copy:
                found.append(theirs)
            else:
                raise Unknown(f"the ranks' objects differ, and those of rank {rank} are lost")
        return found

    def _write_objects(self, snapshots: list[SnapshotData], draft: Path) -> None:
        assert self._boundary
        first_with: dict[int, int] = {}
        owners = [
            first_with.setdefault(each.copy_checksum, rank) for rank, each in enumerate(snapshots)
        ]
        index = RankIndex(len(snapshots))
        with self._boundary.unchanged():
            first = self._boundary.states(snapshots[0])
            state.write_rank(first, draft, 0)
            for owner in set(owners) - {0}:
                own = self._boundary.differences(self._boundary.states(snapshots[owner]), first)
                state.write_rank(own, draft, owner)
                for name in own:
                    known = index.owners.setdefault(name, [0] * len(owners))
                    known[:] = [a if a == owner else b for a, b in zip(owners, known, strict=True)]
        if index.owners:
            index.write(draft)


def optimizers(objects: Mapping[str, Any]) -> list[Any]:
    return [item for item in objects.values() if hasattr(item, "register_step_pre_hook")]


def _has_gradients(optimizer: Any) -> bool:
    groups = getattr(optimizer, "param_groups", [])
    return any(each.grad is not None for group in groups for each in group["params"])


def _is_individual(moment: Moment) -> bool:
    """Whether the loop itself has state that each rank must give for itself."""
    return bool(moment.own["random"] or moment.own["position"]["taken"])


def _at(marked: Moment, moments: list[Moment]) -> Moment | None:
    return next((each for each in moments if each[:2] == marked[:2]), None)


def _differs_only_in_batches(moment: Moment, end: Moment) -> bool:
    same_epoch = moment.own["position"]["epoch"] == end.own["position"]["epoch"]
    return moment[:2] <= end[:2] and same_epoch and moment.own["random"] == end.own["random"]
