"""The just-in-time checkpoint: when a rank dies, one survivor saves the last finished step."""

import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from hpcseq.runs import keepsakes
from hpcseq.runs.checkpoints import LOOP_FILE, OBJECTS_FILE
from hpcseq.runs.keepsakes import Keepsakes
from hpcseq.runs.pulse import Scratch
from hpcseq.runs.run import Run
from hpcseq.worker import context, state
from hpcseq.worker.boundary import Boundary, Changed
from hpcseq.worker.pacer import NO_BEST, Pacer
from hpcseq.worker.warnings import warn

_UPDATE_S = 2  # for an update that is under way to reach the end of its step
_KEEPSAKES_S, _HEAD_START_S, _POLL_S = 5, 0.1, 0.002


class Moment(NamedTuple):
    """A rank's own state, just before a step's update or at its end."""

    step: int
    is_end: bool
    own: dict[str, Any]
    best: tuple[float, int]


class Rescue:
    def __init__(
        self,
        run: Run,
        scratch: Scratch,
        objects: Mapping[str, state.Stateful],
        pacer: Pacer,
        own_state: Callable[[], dict[str, Any]],
    ) -> None:
        self._run, self._scratch, self._pacer, self._own_state = run, scratch, pacer, own_state
        self._boundary, self._keepsakes = Boundary(objects), Keepsakes(scratch.keepsakes)
        # Held while the boundary moves or is being saved, so that no update begins meanwhile.
        self._gate = threading.Condition()
        self._marked: Moment | None = None
        self._is_updating = False
        for item in optimizers(objects):
            item.register_step_pre_hook(self._before_update)

    def mark(self) -> None:
        """A step has ended."""
        with self._gate:
            self._boundary.mark()
            self._marked, self._is_updating = self._keep(is_end=True), False
            self._row, self._pace = self._pacer.unwritten_metrics(), self._pacer.pace_so_far()
            self._gate.notify()

    def _before_update(self, *_: object) -> None:
        if self._is_updating:
            return
        self._keep(is_end=False)
        if torch.cuda.is_initialized():  # under NCCL, this is where a survivor must get stuck
            torch.cuda.current_stream().synchronize()
        with self._gate:
            self._marked, self._is_updating = None, True

    def _keep(self, is_end: bool) -> Moment:
        moment = Moment(self._pacer.step, is_end, self._own_state(), self._pacer.best)
        self._keepsakes.add(msgspec.msgpack.encode(moment))
        return moment

    def save(self) -> None:
        """Needs neither the main thread nor a collective. The first rank to be able does it."""
        staging, rank = context.staging_dir(self._run), self._pacer.peers.rank
        with self._gate:
            self._gate.wait_for(lambda: not self._is_updating, _UPDATE_S)
            keepsakes.hand_in(self._scratch.keepsakes, staging, rank)
            if (marked := self._marked) and marked.step > self._run.checkpoints.last_step():
                try:
                    self._save(marked, staging)
                except Changed:
                    warn(f"step {marked.step} is not saved: the weights have changed since its end")
                except OSError as error:
                    warn(f"could not save step {marked.step}: {error}")

    def _save(self, marked: Moment, staging: Path) -> None:
        if self._pacer.peers.rank and self._boundary.has_buffers:
            time.sleep(_HEAD_START_S)  # under DDP, rank 0's buffers are the ones that count
        claim, checkpoints = staging / "rescue", self._run.checkpoints
        try:
            claim.mkdir()
        except FileExistsError:
            return
        try:
            if not (moments := self._all_ranks_at(marked, staging)):
                warn(f"step {marked.step} is not saved: some rank's own state there is unknown")
                return
            (draft := checkpoints.draft(marked.step, claim)).mkdir()
            with self._boundary.states() as states:
                state.write(states, draft / OBJECTS_FILE)
            best, ranks = self._best(moments[0].best, marked.step), [each.own for each in moments]
            state.write({"ranks": ranks, "best": best, "metrics": self._row}, draft / LOOP_FILE)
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

    def _all_ranks_at(self, marked: Moment, staging: Path) -> list[Moment] | None:
        """A rank may have died short of the step's end. An earlier moment of its does as well, if
        this rank drew no random number from then on. Not for rank 0, which often does more."""
        peers, deadline = self._pacer.peers, time.monotonic() + _KEEPSAKES_S
        if not (marked.own["random"] or marked.own["position"]["taken"]):
            return [marked] * peers.size
        while not (handed_in := keepsakes.handed_in(staging, peers.size)):
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_S)
        ranks = [[msgspec.msgpack.decode(each, type=Moment) for each in own] for own in handed_in]
        [end] = (each for each in ranks[peers.rank] if each[:2] == marked[:2])
        alike = {each[:2] for each in ranks[peers.rank] if _differs_only_in_batches(each, end)}
        found = []
        for rank, moments in enumerate(ranks):
            usable = [moment for moment in moments if moment[:2] in (alike if rank else [end[:2]])]
            if not usable:
                return None
            found.append(max(usable, key=lambda moment: moment[:2]))
            found[-1].own["position"]["taken"] = end.own["position"]["taken"]
        return found


def optimizers(objects: Mapping[str, Any]) -> list[Any]:
    return [item for item in objects.values() if hasattr(item, "register_step_pre_hook")]


def _differs_only_in_batches(moment: Moment, end: Moment) -> bool:
    same_epoch = moment.own["position"]["epoch"] == end.own["position"]["epoch"]
    return moment[:2] <= end[:2] and same_epoch and moment.own["random"] == end.own["random"]
