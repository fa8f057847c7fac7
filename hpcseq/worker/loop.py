"""A training loop that goes on from wherever its run stands."""

import atexit
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

from hpcseq.ipc.heartbeat import Phase
from hpcseq.runs import files, unwritable
from hpcseq.runs.checkpoints import LOOP_FILE
from hpcseq.runs.folder import OWN_NAMES
from hpcseq.worker import context, exactness, loader_workers, loaders
from hpcseq.worker import randomness as generators
from hpcseq.worker.checkpoint import loading, state
from hpcseq.worker.checkpoint.just_in_time import JustInTimeCheckpoint, optimizers
from hpcseq.worker.checkpoint.saver import Remainder
from hpcseq.worker.checkpoint.writer import Writer
from hpcseq.worker.digest import digest
from hpcseq.worker.peers import Peers
from hpcseq.worker.position import Item, Position
from hpcseq.worker.publishing import Publisher
from hpcseq.worker.step_controller import StepController, newest_checkpoint
from hpcseq.worker.warnings import warn


class _RepeatedTop(NamedTuple):
    """What to return to once the code at the top of a resumed epoch has run a second time."""

    random: generators.State
    objects_digest: int


class Loop:
    """Keeps the given objects in checkpoints, and restores them from the newest sound one.

    Every rank takes the same steps; `score`, `save` and `publish` may be called on rank 0 alone.
    With `replicated`, a survivor of a crash saves the last finished step. Without `randomness`,
    the random generators are left alone, for a program that seeds them at every step.
    """

    def __init__(
        self, *, replicated: bool = False, randomness: bool = True, **objects: state.Stateful
    ) -> None:
        if odd := [name for name, item in objects.items() if not hasattr(item, "state_dict")]:
            raise TypeError(f"{odd[0]} is no option of Loop, and has no state_dict; give it one")
        if replicated and not optimizers(objects):
            raise ValueError(
                "replicated=True must see the updates; give the Loop the optimiser too"
            )
        self._objects, self._peers, self._keeps_randomness = objects, Peers(), randomness
        self._writer = Writer(objects, self._peers)
        self._position, self._epochs = Position(), 0
        self._loader: Any = None  # of this epoch
        self._random_state: dict[str, Any] | None = None
        self._is_running = self._is_resumed = False
        self._repeated_top: _RepeatedTop | None = None
        self._accumulation = exactness.Accumulation(objects.values())
        self._next_batch = exactness.NextBatch(None if self._peers.rank else context.run())
        self._is_just_saved = False
        self._persistent = loaders.PersistentWorkers()
        self._started_before: list[str] = []  # of those, at the checkpoint
        loader_workers.shield()
        folder = self._peers.broadcast(None if self._peers.rank else newest_checkpoint())
        self._checkpoint: Path | None = folder
        self._controller = StepController(
            self._peers, int(folder.name) if folder else 0, takes_requests=True
        )
        self._first_step = self.step + 1
        if folder:
            self._restore(folder)
        self._rescue: JustInTimeCheckpoint | None = None
        if (
            replicated
            and self._peers.size > 1
            and (run := context.run())
            and (shared := context.shared_memory_folder())
        ):
            self._rescue = JustInTimeCheckpoint(
                run, shared, objects, self._controller, self._own_state
            )
            self._controller.alarm.duties.insert(0, self._rescue.save)

    @property
    def step(self) -> int:
        """The current step, or outside the loop the last one done. It counts from 1."""
        return self._controller.step

    def steps(self, total: int) -> Iterator[int]:
        """Count from where the run stands up to `total`. Asked to stop, save and exit."""
        with self._running(total):
            checks_loaders = self._is_resumed and self._keeps_randomness
            read_before = loaders.batches_read() if checks_loaders else []
            while self.step < total:
                self._controller.begin_step(self.step + 1)
                yield self.step
                if checks_loaders and self.step == self._first_step:
                    exactness.check_own_iterators(read_before)
                self._end_step()
                self._controller.go_on()

    def epochs(self, total: int) -> Iterator[int]:
        """Like `range(total)`, from the epoch in which the run stands."""
        self._epochs = total
        with self._running(None):
            while self._position.epoch < total:
                self._begin_epoch()
                yield self._position.epoch
                self._end_epoch()

    def batches(self, loader: Iterable[Item]) -> Iterator[Item]:
        """What is left of this epoch's batches. Each is a step."""
        if not self._is_running or self._loader is not None:
            raise RuntimeError("call loop.batches() once in each turn of `loop.epochs(n)`")
        if self._repeated_top:
            self._undo_top(self._repeated_top)
        elif self._controller.end_between_steps():
            self._save()
        self._loader, is_resumed, self._is_resumed = loader, self._is_resumed, False
        if self._rescue and loaders.is_stateful(loader):
            warn("a survivor cannot save the other ranks' stateful loaders; replicated=True is off")
            self._controller.alarm.duties.remove(self._rescue.save)
            self._rescue = None
        batches = self._position.batches(loader, self.beat, is_resumed, self._peers.size)
        if is_resumed:
            self._persistent.start(self._started_before)
        with closing(batches):
            for batch in batches:
                self._inspect(batch)
                if length := self._position.length:
                    left = (self._epochs - self._position.epoch) * length - self._position.taken
                    self._controller.expect(self.step + 1 + left)
                self._controller.begin_step(self.step + 1)
                yield batch
                self._end_step()
                if self._controller.must_stop and loaders.has_stateful_workers(loader):
                    for unused in islice(batches, 1):  # it is ready, and the resume's only check
                        self._next_batch.record(self.step, unused)
                self._controller.go_on()
        self._controller.heartbeat.enter(Phase.FIRST_STEP)  # whatever ends an epoch may take long

    def log(self, **metrics: SupportsFloat) -> None:
        """Record rank 0's values under the current step."""
        if not self._repeated_top:
            self._controller.log(metrics)

    def score(self, value: SupportsFloat) -> None:
        """Rate the current step. The checkpoint with rank 0's lowest score is kept."""
        if (score := float(value)) < self._controller.best[0] and not self._repeated_top:
            self._controller.best = (score, self.step)
            if self._peers.rank == 0:
                self._controller.request_save()

    def save(self) -> None:
        """Ask for a checkpoint at the end of the current step, or else before the next."""
        if not self._repeated_top:
            self._controller.request_save()

    def beat(self) -> None:
        """Give a sign of life during long work, such as validation."""
        self._controller.heartbeat.beats += 1

    def note(self, text: str) -> None:
        """Say what this rank is working on, for `hpcseq why` to show if it dies."""
        self._controller.heartbeat.set_note(text)

    @contextmanager
    def publish(self, name: str) -> Iterator[Path]:
        """A path to write to, which then appears whole in the run's folder under `name`.

        If several ranks publish the same name, rank 0's file is the one that stays.
        """
        if name in OWN_NAMES:
            raise ValueError(f"{name} is one of the run's own files; publish under another name")
        if run := context.run():
            publisher = Publisher(context.staging_dir(run), self._peers.rank)
            with publisher.draft(name) as draft:
                yield draft
                if not (self._repeated_top and files.exists(run.dir / name)):
                    unwritable.retry(lambda: publisher.publish(draft, run.dir / name))
        else:
            yield Path(name)

    @contextmanager
    def _running(self, total: int | None) -> Iterator[None]:
        if self._keeps_randomness and context.run():
            self._persistent.find()
        if self._is_resumed and self._peers.rank == 0 and self._peers.size > 2:
            exactness.check_ddp()
        position = self._position
        self._persistent.start(
            position.started_at_top if position.is_within_epoch else self._started_before
        )
        if self._random_state:
            generators.restore(self._random_state)
            self._random_state = None
        self._controller.start(total)
        self._is_running = True
        try:
            with self._accumulation.watch():
                yield
            self._controller.save(self._write, is_last=True)
        finally:
            self._is_running = False
            self._controller.finish()

    def _begin_epoch(self) -> None:
        position = self._position
        if self._is_resumed and position.is_within_epoch:
            self._repeated_top = _RepeatedTop(generators.capture(), self._digest_objects())
            generators.restore(position.random_at_top)
            atexit.register(self._report_left_top)
        else:
            position.random_at_top = generators.capture()
            position.started_at_top = self._persistent.started()

    def _undo_top(self, top: _RepeatedTop) -> None:
        """The checkpoint holds what the top of this epoch did, so it must not count twice."""
        assert self._checkpoint
        self._repeated_top = None
        atexit.unregister(self._report_left_top)
        if not self._position.random_at_top and generators.capture() != top.random:
            exactness.report(exactness.TOP_NOT_SAVED)
        if self._peers.any(self._digest_objects() != top.objects_digest):
            loading.load(self._objects, self._checkpoint, self._peers)
        generators.restore(top.random)

    def _report_left_top(self) -> None:
        """At exit, since a generator cannot tell a `break` from an exception."""
        if not hasattr(sys, "last_value"):
            exactness.report(exactness.TOP_LEFT_EARLY)

    def _digest_objects(self) -> int:
        return digest(list(map(state.of, self._objects.values())))

    def _end_epoch(self) -> None:
        if self._repeated_top:
            exactness.report(exactness.TOP_LEFT_EARLY)
            self._undo_top(self._repeated_top)
        self._accumulation.end_epoch()
        self._position.next_epoch(self._loader)
        self._loader = None
        if self._controller.end_between_steps():
            self._save()

    def _inspect(self, batch: object) -> None:
        """Before a batch's step, do what this and later resumes need."""
        if self._checkpoint and self.step + 1 == self._first_step:
            self._next_batch.check(self.step, batch)
        elif self._is_just_saved:
            self._next_batch.record(self.step, batch)
        self._is_just_saved = False
        if (position := self._position).taken == 1:
            self._next_batch.check_first(self.step, position.epoch, batch, position.first_batches)
        duties = self._controller.alarm.duties
        if (
            self._rescue
            and self._rescue.save in duties
            and self._position.needs_draws(self._loader)
        ):
            warn("the loader shares a random generator with the steps; replicated=True is off")
            duties.remove(self._rescue.save)

    def _save(self) -> None:
        self._controller.save(self._write)
        self._is_just_saved = True

    def _end_step(self) -> None:
        self._accumulation.end_step()
        if self._rescue:
            self._rescue.mark()
        if self.step == self._first_step and context.run():
            self._writer.prepare()
        if self._controller.end_step():
            self._save()

    def _own_state(self) -> dict[str, Any]:
        random = generators.capture() if self._keeps_randomness else None
        position = self._position.without_draws(self._loader)
        return {"random": random, "position": position, "started": self._persistent.started()}

    def _write(self, folder: Path) -> Remainder:
        position = deepcopy(vars(self._position))
        if loaders.is_stateful(self._loader):
            position["loader_state"] = deepcopy(self._loader.state_dict())
        mine = self._own_state() | {"position": position}
        mine["is_accumulating"] = self._accumulation.is_under_way
        own = {"ranks": self._peers.gather(mine), "best": self._controller.best, "metrics": {}}
        return self._writer.begin(folder, own)

    def _restore(self, folder: Path) -> None:
        files.refresh(folder)  # rank 0 chose it, maybe on another host
        loading.load(self._objects, folder, self._peers)
        own = state.read(folder / LOOP_FILE)
        self._controller.best = own["best"]
        self._controller.mend_metrics(own["metrics"])
        ranks, rank, size = own["ranks"], self._peers.rank, self._peers.size
        if rank < len(ranks):
            self._random_state = ranks[rank]["random"]
        self._position = position = Position(**ranks[rank % len(ranks)]["position"])
        self._started_before = ranks[rank % len(ranks)].get("started", [])
        self._is_resumed = True
        if len(ranks) != size:
            position.loader_state, position.digests, position.draws = None, {}, {}
            self._next_batch = exactness.NextBatch(None)
        if rank == 0:
            exactness.check_checkpoint(ranks, size)
