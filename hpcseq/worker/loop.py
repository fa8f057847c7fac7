"""A training loop that goes on from wherever its run stands."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, SupportsFloat

from hpcseq.runs import files
from hpcseq.runs.checkpoints import LOOP_FILE
from hpcseq.runs.pulse import Phase
from hpcseq.runs.run import OWN_NAMES
from hpcseq.worker import context, loader_workers, state
from hpcseq.worker import randomness as generators
from hpcseq.worker.group import Peers
from hpcseq.worker.pacer import Pacer, newest_checkpoint
from hpcseq.worker.position import Item, Position
from hpcseq.worker.rescue import Rescue, optimizers
from hpcseq.worker.saver import Remainder
from hpcseq.worker.warnings import warn
from hpcseq.worker.writer import Writer


class Loop:
    """Keeps the given objects in checkpoints, and restores them from the newest sound one.

    Every rank makes the same calls. The objects must be alike on all ranks, or hold DTensors.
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
        loader_workers.shield()
        folder = self._peers.from_first(None if self._peers.rank else newest_checkpoint())
        self._pacer = Pacer(self._peers, int(folder.name) if folder else 0)
        self._first_step = self.step + 1
        if folder:
            self._restore(folder)
        self._rescue: Rescue | None = None
        if (
            replicated
            and self._peers.size > 1
            and (run := context.run())
            and (scratch := context.scratch())
        ):
            self._rescue = Rescue(run, scratch, objects, self._pacer, self._own_state)
            self._pacer.alarm.duties.insert(0, self._rescue.save)

    @property
    def step(self) -> int:
        """The current step, or outside the loop the last one done. It counts from 1."""
        return self._pacer.step

    def steps(self, total: int) -> Iterator[int]:
        """Count from where the run stands up to `total`. Asked to stop, save and exit."""
        with self._running(total):
            while self.step < total:
                self._pacer.begin_step(self.step + 1)
                yield self.step
                self._end_step()

    def epochs(self, total: int) -> Iterator[int]:
        """Like `range(total)`, from the epoch in which the run stands."""
        self._epochs = total
        with self._running(None):
            while self._position.epoch < total:
                yield self._position.epoch
                self._position.next_epoch(self._loader)
                self._loader = None
                if self._pacer.end_epoch():
                    self._pacer.save(self._write)

    def batches(self, loader: Iterable[Item]) -> Iterator[Item]:
        """What is left of this epoch's batches. Each is a step."""
        if not self._is_running or self._loader is not None:
            raise RuntimeError("call loop.batches() once in each turn of `loop.epochs(n)`")
        self._loader, is_resumed, self._is_resumed = loader, self._is_resumed, False
        if self._rescue and hasattr(loader, "load_state_dict"):
            warn("a survivor cannot save the other ranks' stateful loaders; replicated=True is off")
            self._pacer.alarm.duties.remove(self._rescue.save)
            self._rescue = None
        with closing(self._position.batches(loader, self.beat, is_resumed)) as batches:
            for batch in batches:
                if length := self._position.length:
                    left = (self._epochs - self._position.epoch) * length - self._position.taken
                    self._pacer.expect(self.step + 1 + left)
                self._pacer.begin_step(self.step + 1)
                yield batch
                self._end_step()
        self._pacer.pulse.enter(Phase.FIRST_STEP)  # whatever ends an epoch may take long

    def log(self, **metrics: SupportsFloat) -> None:
        """Record rank 0's values under the current step."""
        self._pacer.log(metrics)

    def score(self, value: SupportsFloat) -> None:
        """Rate the current step. The checkpoint with rank 0's lowest score is kept."""
        if is_best := (score := float(value)) < self._pacer.best[0]:
            self._pacer.best = (score, self.step)
        self._pacer.consider_saving(is_best and self._peers.rank == 0)

    def save(self) -> None:
        """Ask for a checkpoint at the end of the current step, or between epochs of the epoch."""
        self._pacer.consider_saving(True)

    def beat(self) -> None:
        """Give a sign of life during long work, such as validation."""
        self._pacer.pulse.beats += 1

    def note(self, text: str) -> None:
        """Say what this rank is working on, for `hpcseq why` to show if it dies."""
        self._pacer.pulse.set_note(text)

    @contextmanager
    def publish(self, name: str) -> Iterator[Path]:
        """A path to write to, which then appears whole in the run's folder under `name`."""
        if name in OWN_NAMES:
            raise ValueError(f"{name} is one of the run's own files; publish under another name")
        if run := context.run():
            draft = context.staging_dir(run) / name
            yield draft
            files.publish(draft, run.dir / name)
        else:
            yield Path(name)

    @contextmanager
    def _running(self, total: int | None) -> Iterator[None]:
        if self._random_state:
            generators.restore(self._random_state)
            self._random_state = None
        self._pacer.start(total)
        self._is_running = True
        try:
            yield
            self._pacer.save(self._write, is_last=True)
        finally:
            self._is_running = False
            self._pacer.finish()

    def _end_step(self) -> None:
        if self._rescue:
            self._rescue.mark()
        if self.step == self._first_step and context.run():
            self._writer.prepare()
        if self._pacer.end_step():
            self._pacer.save(self._write)
        self._pacer.go_on()

    def _own_state(self) -> dict[str, Any]:
        random = generators.capture() if self._keeps_randomness else None
        return {"random": random, "position": vars(self._position) | {"loader_state": None}}

    def _write(self, folder: Path) -> Remainder:
        mine = self._own_state()
        if hasattr(self._loader, "load_state_dict"):
            mine["position"]["loader_state"] = deepcopy(self._loader.state_dict())
        own = {"ranks": self._peers.to_first(mine), "best": self._pacer.best, "metrics": {}}
        return self._writer.begin(folder, own)

    def _restore(self, folder: Path) -> None:
        files.refresh(folder)  # rank 0 chose it, maybe on another host
        state.load(self._objects, folder, self._peers)
        own = state.read(folder / LOOP_FILE)
        self._pacer.best = own["best"]
        self._pacer.mend_metrics(own["metrics"])
        ranks, rank, size = own["ranks"], self._peers.rank, self._peers.size
        if rank < len(ranks):
            self._random_state = ranks[rank]["random"]
        self._position = Position(**ranks[rank % len(ranks)]["position"])
        self._is_resumed = True
        if len(ranks) != size:
            self._position.loader_state = None
