"""Heartbeat, checkpoints, resume and a clean stop for a Hugging Face `Trainer`."""

import math
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, wraps
from pathlib import Path
from typing import Any

from hpcseq.runs import files
from hpcseq.runs.checkpoints import Inherited
from hpcseq.worker import (
    context,
    evaluations,
    exactness,
    forks,
    huggingface_forks,
    loader_workers,
    loaders,
    trainings,
    warnings,
)
from hpcseq.worker.checkpoint.hashing import WrittenByLibrary
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import Best
from hpcseq.worker.step_controller import StepController, agree_on_resume_checkpoint
from hpcseq.worker.step_timer import StepTimer

try:
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; run `pip install transformers accelerate`") from None

_OWN_TRAIN = (
    "the trainer has a train() of its own, which hpcseq cannot give the run's checkpoint; pass it "
    "resume_from_checkpoint=callback.last_checkpoint()"
)
_OPTIMIZER_UNSEEN = (
    "the optimiser continues with the parent's rate and decay, whatever the fork changes, since "
    "the trainer bypasses Trainer.train() or its create_scheduler(); have it call both"
)
_NOT_DISTRIBUTED = (
    "each rank trains alone, and all write the same checkpoint files; on CPUs pass --use_cpu"
)
_NOT_SHARED = (
    "the nodes do not share output_dir, so a checkpoint will lack what the other nodes write; "
    "pass --output_dir '${hpcseq.dir}'"
)


class HpcseqCallback(TrainerCallback):
    """Saves checkpoints into the run's folder, sends heartbeats, and stops the trainer cleanly.

    Give it to the trainer. Once the run has a checkpoint, `train` resumes from that, and its own
    `resume_from_checkpoint` is ignored.
    """

    _trainer: Any = None  # unless its `train` bypasses that of `Trainer`
    _peers: Peers | None = None
    _controller: StepController | None = None  # while it trains
    _start: forks.Start | None = None
    _patience: Sequence[dict[str, Any]] = ()  # the arguments of the program's early stopping
    _evaluation: evaluations.EvaluationTimer | None = None
    _is_passive = False  # in a `train` that is one of several
    _is_finished = False  # resumed from the last checkpoint, so no step is left
    _wants_save = False
    _own_strategy: Any = None  # the program's `save_strategy`, while one save overrides it
    _is_ours_alone = False  # whether the trainer's next save is only for this callback
    _linked_step: int | None = None  # of the trainer's last checkpoint that became one of ours

    def __new__(cls, *_: Any, **__: Any) -> "HpcseqCallback":
        _wrap_train()  # not in `__init__`, which a subclass need not call
        return object.__new__(cls)

    def last_checkpoint(self) -> str | None:
        """Return the folder of the run's newest valid checkpoint, or None if it has none."""
        folder = trainings.give_checkpoint()
        return str(folder) if folder else None

    def before_train(self, trainer: Trainer) -> Path | None:
        """Return the checkpoint that `trainer` must resume from. `Trainer.train` calls this."""
        self._is_passive = trainings.is_one_of_several()
        if self._is_passive:
            self._controller = None  # an earlier `train` may have raised
            return None
        self._trainer, self._peers = trainer, Peers()
        checkpoint = agree_on_resume_checkpoint(self._peers)
        self._watch_scheduler(trainer, checkpoint, self._peers)
        huggingface_forks.leave_parents_folder(trainer.args)
        if checkpoint and Inherited.read(checkpoint):
            huggingface_forks.check_fit(trainer.model, checkpoint)
            self._patience = huggingface_forks.patience_of(trainer)
        return checkpoint

    def _watch_scheduler(self, trainer: Any, checkpoint: Path | None, peers: Peers) -> None:
        """See the optimiser and scheduler before they are loaded, which no event lets one do."""
        create = trainer.create_scheduler

        def create_scheduler(*args: Any, **options: Any) -> Any:
            del trainer.create_scheduler
            created = create(*args, **options)
            objects = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
            self._start = forks.Start(objects, checkpoint, peers)
            return created

        trainer.create_scheduler = create_scheduler

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **more: Any) -> None:
        if self._is_passive:
            return
        if args.save_only_model:
            raise ValueError(
                "a checkpoint without the optimiser cannot resume; drop save_only_model"
            )
        if self._controller and self._controller.step == state.global_step:
            return  # auto_find_batch_size is trying a smaller batch
        loader_workers.shield()
        start, self._start = self._start, None
        self._evaluation = evaluations.EvaluationTimer()
        self._controller = StepController(self._peers or Peers(), state.global_step)
        self._controller.start(state.max_steps, [more.get("model"), more.get("optimizer")])
        if not (run := context.run()):
            return
        is_resumed, is_first_rank = run.checkpoints.has(state.global_step), args.process_index == 0
        if is_first_rank and not (self._trainer or trainings.has_given_checkpoint):
            warnings.report("cannot_resume", _OWN_TRAIN)
        if args.world_size == 1 < self._controller.peers.size:
            warnings.report("cannot_resume", _NOT_DISTRIBUTED)
        elif not _is_shared(Path(args.output_dir), self._controller.peers) and is_first_rank:
            warnings.report("cannot_resume", _NOT_SHARED)
        folder = run.checkpoints.path(state.global_step)
        huggingface_forks.leave_parents_folder(args)  # a `train` of its own skips `before_train`
        if is_resumed and Inherited.read(folder):
            if start:
                start.after_load()
            elif is_first_rank:
                warnings.report("saved_settings", _OPTIMIZER_UNSEEN)
            huggingface_forks.adopt_state(args, state, folder)
            if self._trainer:
                huggingface_forks.renew_patience(self._trainer, self._patience)
            if state.global_step >= state.max_steps and is_first_rank:
                forks.report_no_step()
        if is_resumed and self._trainer and _had_stopped(state, folder):
            # The trainer asks whether to stop only after a step, so it must find no batch for one.
            self._trainer.get_batch_samples = lambda *_, **__: ([], None)
            self._is_finished = control.should_training_stop = True
            return
        if is_resumed and is_first_rank:
            _check_exactness(args, state, folder)
        if self._trainer:
            _time_fetches(self._trainer, self._controller.timer)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._controller:
            self._controller.timer.restart()

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        controller, evaluation = self._controller, self._evaluation
        if not (controller and evaluation):
            context.heartbeat().beat()
            return
        controller.begin_step(state.global_step)
        is_due = controller.end_step()
        if _evaluates_after_next_step(args, state, more.get("train_dataloader")):
            is_due |= evaluation.is_long(controller)
        self._wants_save |= is_due and context.run() is not None
        self._check_weights_if_used(control)
        evaluation.start()
        if control.should_training_stop:
            return  # `on_epoch_end` comes next, and asks for the last checkpoint
        if not self._wants_save:
            controller.continue_or_exit()
        elif controller.must_stop:
            self._skip_evaluation(args, state, control)
            self._ask_for_save(args, state, control)
        elif not _ends_epoch(state):  # a resume would skip the evaluation at the epoch's end
            self._ask_for_save(args, state, control)

    def on_epoch_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._is_passive:
            return
        if self._is_finished:
            control.should_log = control.should_evaluate = control.should_save = False
            return
        self._check_weights_if_used(control)
        if self._linked_step == state.global_step:  # but the epoch's end may add to that
            is_due = control.should_save or control.should_evaluate
        else:
            is_due = self._wants_save or (control.should_training_stop and context.run())
        if is_due:
            self._ask_for_save(args, state, control)

    def on_evaluate(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._controller and self._evaluation and not self._is_finished:
            self._evaluation.stop()
            self._controller.timer.restart()
            if control.should_training_stop and context.run():  # maybe by early stopping
                self._ask_for_save(args, state, control)
            if self._wants_save and control.should_save and args.save_strategy == "best":
                # Under that strategy the trainer now drops the save, unless this step is its best.
                self._own_strategy = args.save_strategy
                args.save_strategy = type(args.save_strategy)("steps")

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._own_strategy:
            args.save_strategy, self._own_strategy = self._own_strategy, None
        if not (controller := self._controller) or not context.run():
            return
        controller.timer.restart()
        saved, rank = _trainers_checkpoint(args, state), controller.peers.rank
        is_last = control.should_training_stop
        # With a new best, the trainer may delete the one that the run's last checkpoint names.
        is_best = controller.peers.any(Path(state.best_model_checkpoint or "") == saved)
        if not (self._wants_save or is_last or is_best):
            return
        controller.mark_changed()  # the step may have been saved before its epoch's end
        controller.save(_HuggingFaceWriter(saved, controller.peers), is_last)
        # The trainer may count on that folder as its best, or as the one that its limit spared.
        if rank == 0 and self._is_ours_alone and not (is_best or args.save_total_limit):
            shutil.rmtree(saved, ignore_errors=True)
        self._linked_step, self._wants_save, self._is_ours_alone = state.global_step, False, False
        if not is_last:
            controller.continue_or_exit()

    def on_log(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        # The summary of no steps, or of another training, must not replace that of the run's.
        if not (self._is_finished or self._is_passive):
            evaluations.log(_numbers(more["logs"]))

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        evaluations.log(_numbers(metrics))

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        context.heartbeat().beat()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_finished:
            del self._trainer.get_batch_samples
        if self._controller:
            self._controller.finish()
            trainings.record_end()
        self._controller, self._is_finished, self._is_passive = None, False, False

    def _check_weights_if_used(self, control: TrainerControl) -> None:
        """Keep diverged weights out of the trainer's own checkpoints, and out of its metrics."""
        if self._controller and (control.should_save or control.should_evaluate):
            self._controller.check_weights()

    def _ask_for_save(self, args: Any, state: TrainerState, control: TrainerControl) -> None:
        """Have the trainer save, which only it can. It does so next, after any evaluation."""
        assert self._controller
        peers, folder = self._controller.peers, _trainers_checkpoint(args, state)
        if not control.should_save:
            self._controller.check_weights()  # before the trainer writes them
            self._is_ours_alone = not folder.exists()
        self._wants_save = control.should_save = True
        if self._linked_step == state.global_step:
            # The trainer would write into the files that the run's checkpoint shares.
            if peers.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
            peers.any(False)  # a barrier
            self._linked_step = None

    def _skip_evaluation(self, args: Any, state: TrainerState, control: TrainerControl) -> None:
        """Drop this step's evaluation. It comes before the save, and a stop has no time for it."""
        is_due = control.should_evaluate or (args.eval_strategy == "epoch" and _ends_epoch(state))
        control.should_evaluate = False
        if is_due and args.process_index == 0:
            exactness.report(f"a stop left no time for the evaluation of step {state.global_step}")


@cache
def _wrap_train() -> None:
    """Make `Trainer.train` resume from the run's checkpoint, for a trainer that has the callback.

    A callback cannot do that by itself: it never sees its trainer.
    """
    train = Trainer.train

    @wraps(train)
    def resuming(self: Any, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        callbacks = self.callback_handler.callbacks
        if ours := [each for each in callbacks if isinstance(each, HpcseqCallback)]:
            # One is enough. It goes last, to see what the others ask of the trainer.
            callbacks[:] = [*(each for each in callbacks if each not in ours), ours[-1]]
            if checkpoint := ours[-1].before_train(self):
                resume_from_checkpoint = str(checkpoint)
        outer = StepController.current
        try:
            return train(self, resume_from_checkpoint, *args, **options)
        finally:  # an exception skips `on_train_end`
            if getattr(vars(self).get("create_scheduler"), "__module__", None) == __name__:
                del self.create_scheduler  # it was never called
            if StepController.current and not outer:
                StepController.current.release_weights()

    Trainer.train = resuming


def _time_fetches(trainer: Any, timer: StepTimer) -> None:
    """Time the reading of batches. The rest of `get_batch_samples` may hold a collective."""
    if "get_batch_samples" in vars(trainer):  # the program has replaced it
        return
    fetch = trainer.get_batch_samples

    def get_batch_samples(epoch_iterator: Iterator[Any], *args: Any, **options: Any) -> Any:
        return fetch(timer.reading(epoch_iterator), *args, **options)

    trainer.get_batch_samples = get_batch_samples
    timer.hooks.callback(delattr, trainer, "get_batch_samples")


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


def _trainers_checkpoint(args: Any, state: TrainerState) -> Path:
    return Path(args.output_dir or ".", f"checkpoint-{state.global_step}")


def _is_shared(folder: Path, peers: Peers) -> bool:
    """Return whether all ranks see the same folder under this name. A collective."""
    if peers.size == 1:
        return True
    probe = folder / peers.broadcast(f".hpcseq-{secrets.token_hex(4)}")
    if peers.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
    peers.any(False)  # a barrier
    is_missing = peers.any(not files.exists(probe))
    if peers.rank == 0:
        probe.unlink()
    return not is_missing


def _ends_epoch(state: TrainerState) -> bool:
    return float(state.epoch).is_integer()


def _had_stopped(state: TrainerState, checkpoint: Path) -> bool:
    """Return whether no step is left: the last is done, or the training had stopped early."""
    # The program may since have raised its number of steps, which `state` has.
    saved = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
    control = saved.stateful_callbacks.get("TrainerControl", {}).get("args", {})
    is_early = control.get("should_training_stop") and saved.global_step < saved.max_steps
    is_early = is_early and not Inherited.read(checkpoint)  # a fork is meant to continue
    return bool(is_early or state.global_step >= state.max_steps)


def _evaluates_after_next_step(args: Any, state: TrainerState, loader: object) -> bool:
    if args.eval_strategy == "no":
        return False
    if args.eval_strategy == "steps":
        every = state.eval_steps
    else:
        batches = loaders.length(loader)
        every = (
            math.ceil(batches / args.gradient_accumulation_steps) if batches else state.max_steps
        )
    step = state.global_step + 1
    return bool(step % every == 0 or step == state.max_steps)


def _check_exactness(args: Any, state: TrainerState, folder: Path) -> None:
    if (ranks := len([*folder.glob("rng_state*.pth")])) not in (0, args.world_size):
        exactness.report(exactness.other_ranks(ranks, args.world_size))
    if args.ignore_data_skip:
        exactness.report("with ignore_data_skip, the trainer reads its epoch from the start again")
    if _had_stopped(state, folder):
        exactness.report("resumed from its last step, the trainer may take one more")
    stateful = sorted(state.stateful_callbacks.keys() - {"TrainerControl"})
    if stateful and not args.restore_callback_states_from_checkpoint:
        exactness.report(
            f"{', '.join(stateful)} starts afresh; pass restore_callback_states_from_checkpoint"
        )


class _HuggingFaceWriter:
    """Has rank 0 link the files of a checkpoint that the trainer has just saved into the draft."""

    def __init__(self, saved: Path, peers: Peers) -> None:
        self._saved = saved
        self._peers = peers

    def stage(self, draft: Path, best: Best) -> WrittenByLibrary:
        if self._peers.rank == 0:
            shutil.copytree(self._saved, draft, copy_function=files.link, dirs_exist_ok=True)
        return WrittenByLibrary(draft, self._peers)
