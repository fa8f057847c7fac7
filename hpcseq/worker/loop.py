"""`hpcseq.Loop`: a training loop that continues from its run's newest checkpoint.

`Loop` is what the program sees. It leaves the work to:

- `StepController`, for the heartbeat, the metrics, and the ranks' agreement to save or stop;
- `LoopWriter`, for what goes into a checkpoint;
- `ExactResume`, for getting back to a checkpoint;
- `JustInTimeCheckpoint`, with `replicated=True`, for a survivor's save after a crash.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import SupportsFloat

from hpcseq.ipc.heartbeat import Phase
from hpcseq.runs import files, unwritable
from hpcseq.runs.checkpoints import Checkpoints
from hpcseq.runs.folder import OWN_NAMES
from hpcseq.worker import context, exactness, forks, loader_workers, loaders
from hpcseq.worker.checkpoint import from_memory
from hpcseq.worker.checkpoint.just_in_time import JustInTimeCheckpoint, optimizers
from hpcseq.worker.checkpoint.loop_state import LoopState
from hpcseq.worker.checkpoint.state import Objects, Stateful
from hpcseq.worker.checkpoint.writer import LoopWriter
from hpcseq.worker.peers import Peers
from hpcseq.worker.position import Item
from hpcseq.worker.progress import Best
from hpcseq.worker.publishing import Publisher
from hpcseq.worker.resume import ExactResume
from hpcseq.worker.step_controller import StepController, agree_on_resume_checkpoint


class Loop:
    """A training loop that saves checkpoints, and resumes from the newest valid one.

    Make one on every rank, after `hpcseq.join()`. Making it loads the checkpoint, if there is one,
    into the objects. Then loop with `steps`, or with `epochs` and `batches`:

        loop = hpcseq.Loop(model=model, optimizer=optimizer)
        for epoch in loop.epochs(10):
            for batch in loop.batches(loader):
                ...
                loop.log(loss=loss)

    A run has one `Loop`, and every rank must take the same number of steps. When the run is asked
    to stop, as at a preemption, the loop saves and raises `SystemExit`, so the code after it runs
    only when training is complete. Under plain `python` or torchrun nothing is saved, unless
    `HPCSEQ_RUN_DIR` names a folder. When a parameter turns NaN or infinite, the loop raises a
    `FloatingPointError` on every rank and saves no more, unless `restart.on_nan` is `ignore`.

    Args:
        replicated: Set it if all ranks hold the same weights and optimiser state, as under
            `DistributedDataParallel`. When a rank dies, a survivor then saves the last finished
            step. It costs a checksum of that state in each step, and on a GPU two waits for the
            device. The optimiser must be among the objects.
        randomness: Whether to save and restore the random generators of Python, NumPy, torch and
            CUDA. WARNING: `randomness=False` loses exact resume, and nothing reports that, unless
            the program itself seeds every generator at every step. `replicated` does not need it.
        **objects: What to keep in checkpoints: anything with `state_dict` and `load_state_dict`,
            under a name that stays the same for the whole run. A state may hold only tensors and
            plain values. The program's other variables start afresh at a resume.

    Raises:
        TypeError: An object has no `state_dict`.
        ValueError: `replicated` is set with no optimiser, or with sharded parameters.
        RuntimeError: The process has made a `Loop` for this run already.
    """

    def __init__(
        self, *, replicated: bool = False, randomness: bool = True, **objects: Stateful
    ) -> None:
        _check_arguments(objects, replicated)
        self._peers = peers = Peers()
        self._objects = objects
        self._state = LoopState(objects, randomness)
        self._writer = LoopWriter(objects, self._state, peers)
        self._resume = ExactResume(objects, self._state, peers)
        self._total_epochs = 0
        self._is_running = False
        self._called_in: dict[str, int] = {}  # the latest step, by the method's name
        loader_workers.shield()

        self._in_memory = from_memory.find(peers)
        checkpoint = self._in_memory.dir if self._in_memory else agree_on_resume_checkpoint(peers)
        step = int(checkpoint.name) if checkpoint else 0
        self._controller = StepController(
            peers, step, takes_requests=True, is_in_memory=self._in_memory is not None
        )
        self._first_step = step + 1  # of this attempt
        self._start = forks.Start(objects, checkpoint, peers)
        if checkpoint:
            self._restore(checkpoint)

        self._just_in_time: JustInTimeCheckpoint | None = None
        run, shared = context.run(), context.shared_memory_folder()
        if replicated and peers.size > 1 and run and shared:
            self._just_in_time = JustInTimeCheckpoint(
                run, shared, objects, self._state, self._controller
            )

    @property
    def step(self) -> int:
        """The current step, counted from 1. Outside a step it is the last one done, or 0."""
        return self._controller.step

    def steps(self, total: int) -> Iterator[int]:
        """Yield the numbers of the steps that are left, and save a last checkpoint after them.

        Leaving by `break` saves no last checkpoint. WARNING: a plain `DataLoader` that the steps
        read starts over at a resume. Use `epochs` and `batches` for one.

        Args:
            total: The number of steps in the whole run, including those of earlier attempts.
        """
        with self._running(total):
            batches_read = self._resume.count_batches_read()
            while self.step < total:
                self._controller.begin_step(self.step + 1)
                yield self.step
                if batches_read is not None and self.step == self._first_step:
                    exactness.check_own_iterators(batches_read)
                self._end_step()
                self._controller.continue_or_exit()

    def epochs(self, total: int) -> Iterator[int]:
        """Yield the epochs that are left, counted from 0, and save a last checkpoint after them.

        Call `batches` once in each epoch. Leaving by `break` saves no last checkpoint.

        At a resume within an epoch, the code before `batches` runs again. What it does to the
        objects is then undone, and its calls of `log`, `score` and `save` are ignored.

        Args:
            total: The number of epochs in the whole run, including those of earlier attempts.
        """
        self._total_epochs = total
        with self._running(None):
            while self._state.position.epoch < total:
                self._resume.begin_epoch()
                yield self._state.position.epoch
                self._end_epoch()

    def batches(self, loader: Iterable[Item]) -> Iterator[Item]:
        """Yield the batches that are left of this epoch. Each batch is one step.

        Args:
            loader: Any iterable, with the same number of batches on every rank. `set_epoch` is
                called on it, its dataset and its samplers, where they have it. At a resume the
                epoch's earlier batches are read again and dropped, unless the loader has
                `state_dict` and `load_state_dict`.

        Raises:
            RuntimeError: It is called outside `epochs`, or twice in one epoch.
        """
        self._begin_batches(loader)
        timer = self._controller.timer
        timer.restart()
        with timer.data:  # a DataLoader starts its workers here
            batches = self._resume.open_loader(loader)
        with closing(batches):
            for batch in timer.reading(batches):
                self._begin_batch(batch)
                yield batch
                self._end_step()
                if self._controller.must_stop:
                    self._resume.before_stop(self.step, batches)
                self._controller.continue_or_exit()
        # An epoch's end may take long, so it gets the first step's longer hang limit.
        self._controller.heartbeat.enter(Phase.FIRST_STEP)

    def log(self, **metrics: SupportsFloat) -> None:
        """Record metrics under the current step, for `hpcseq status` and `metrics.jsonl`.

        Args:
            **metrics: Numbers, or tensors of one element. Only rank 0's are recorded, and they are
                not averaged over the ranks. The names `step` and `time` are taken, and ignored.
        """
        if not self._resume.is_repeating_top:
            self._controller.log(metrics)

    def score(self, value: SupportsFloat) -> None:
        """Rate the current step. A step with a new best score is saved, and kept until the next.

        Args:
            value: The score. LOWER is better, so negate an accuracy. Only rank 0's counts, and the
                other ranks need not call this.
        """
        score = float(value)
        self._leave_step_untimed("score")
        if score < self._controller.best.score and not self._resume.is_repeating_top:
            self._controller.best = Best(score, self.step)
            if self._peers.rank == 0:
                self._controller.request_save()

    def save(self) -> None:
        """Ask for a checkpoint at the end of this step, or between steps before the next one.

        It returns at once, and one rank's call is enough. If that is not rank 0, the checkpoint may
        come up to 16 steps later.
        """
        if not self._resume.is_repeating_top:
            self._controller.request_save()

    def beat(self) -> None:
        """Send a heartbeat, so that long work such as validation is not taken for a hang."""
        self._controller.heartbeat.beat()
        self._leave_step_untimed("beat")

    def note(self, text: str) -> None:
        """Say what this rank is working on, for `hpcseq why` to show if the rank dies.

        Args:
            text: It replaces the previous note, and is cut to 1,000 bytes.
        """
        self._controller.heartbeat.set_note(text)

    @contextmanager
    def publish(self, name: str) -> Iterator[Path]:
        """Give a path to write a file or folder to, and then move it into the run's folder.

            with loop.publish("model.pt") as path:
                torch.save(model.state_dict(), path)

        The move is atomic, so a crash leaves no half-written file. Any ranks may call this. If
        several publish one name, rank 0's file stays, and a folder gets the files of all.

        Args:
            name: The path inside the run's folder. With no run, it is written to directly.

        Raises:
            ValueError: The name is that of one of hpcseq's own files.
        """
        if name in OWN_NAMES:
            raise ValueError(f"{name} is one of the run's own files; publish under another name")
        self._leave_step_untimed("publish")
        run = context.run()
        if not run:
            yield Path(name)
            return
        publisher = Publisher(context.staging_dir(run), self._peers.rank)
        with publisher.draft(name) as draft:
            yield draft
            if not (self._resume.is_repeating_top and files.exists(run.dir / name)):
                unwritable.retry(lambda: publisher.publish(draft, run.dir / name))

    def _leave_step_untimed(self, method: str) -> None:
        """Take a call for the sign of an evaluation or a save, unless every step makes it."""
        if self._is_running and self.step > self._called_in.get(method, -1) + 1:
            self._controller.timer.skip_step()
        self._called_in[method] = self.step

    def _restore(self, checkpoint: Path) -> None:
        saved = self._resume.restore(checkpoint, self.step, self._start)
        # A fork keeps its parent's best score only if it got that checkpoint too.
        if not self._start.inherited or Checkpoints(checkpoint.parent).best_as_of(self.step):
            self._controller.best = saved.best
        if self._controller.progress.ends_before(self.step):  # rank 0 died before it wrote them
            self._controller.log(saved.metrics)

    @contextmanager
    def _running(self, total_steps: int | None) -> Iterator[None]:
        """Surround the whole loop, and save the last checkpoint if it runs to its end."""
        self._resume.begin_loop()
        self._controller.start(total_steps, self._objects.values())
        self._is_running = True
        try:
            with self._state.accumulation.watch():
                yield
            if self._start.inherited and self.step < self._first_step and self._peers.rank == 0:
                forks.report_no_step()
            self._controller.save(self._writer, is_last=True)
        except GeneratorExit:  # as at a `break`
            self._controller.divergence.leave_early(self.step)
            raise
        finally:
            self._is_running = False
            self._let_go_of_memory()
            self._controller.finish()

    def _let_go_of_memory(self) -> None:
        if self._in_memory:
            self._in_memory.close()

    def _begin_batches(self, loader: object) -> None:
        if not self._is_running or self._state.loader is not None:
            raise RuntimeError("call loop.batches() once in each turn of `loop.epochs(n)`")
        if self._resume.is_repeating_top:
            self._resume.undo_top()
        elif self._controller.end_between_steps():
            self._save()
        self._state.loader = loader
        if self._just_in_time and loaders.is_stateful(loader):
            self._just_in_time.disarm("a survivor cannot save the other ranks' stateful loaders")
            self._just_in_time = None

    def _begin_batch(self, batch: object) -> None:
        position, just_in_time = self._state.position, self._just_in_time
        self._resume.check_batch(self.step, batch)
        if just_in_time and just_in_time.is_armed and position.needs_draws(self._state.loader):
            # Other ranks may not see this, so this one must keep making `end_step`'s collectives.
            just_in_time.disarm("the loader shares a random generator with the steps")
        if position.length:
            later_steps = (self._total_epochs - position.epoch) * position.length - position.taken
            self._controller.progress.set_total(self.step + 1 + later_steps)
        self._controller.begin_step(self.step + 1)

    def _end_step(self) -> None:
        self._state.accumulation.end_step()
        if self._just_in_time:
            self._just_in_time.end_step()
        if self.step == self._first_step and context.run():
            self._let_go_of_memory()  # not sooner: the top of an epoch may have it loaded again
            self._writer.reserve_memory()
        if self._controller.end_step():
            self._save()

    def _end_epoch(self) -> None:
        self._resume.end_epoch()
        self._state.accumulation.end_epoch()
        self._state.position.next_epoch(self._state.loader)
        self._state.loader = None
        if self._controller.end_between_steps():
            self._save()

    def _save(self) -> None:
        self._controller.save(self._writer)
        self._resume.mark_saved()


def _check_arguments(objects: Objects, replicated: bool) -> None:
    for name, item in objects.items():
        if not hasattr(item, "state_dict"):
            raise TypeError(f"{name} is no option of Loop, and has no state_dict; give it one")
    if replicated and not optimizers(objects):
        raise ValueError("replicated=True must see the updates; give the Loop the optimiser too")
