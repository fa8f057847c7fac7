"""Heartbeat, checkpoints, resume and a clean stop for a Lightning `Trainer`."""

import json
import math
import signal
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from hpcseq.ipc.heartbeat import Phase
from hpcseq.runs.checkpoints import Inherited
from hpcseq.worker import (
    context,
    evaluations,
    exactness,
    forks,
    lightning_adapter,
    loader_workers,
    trainings,
)
from hpcseq.worker.checkpoint.hashing import WrittenByLibrary
from hpcseq.worker.checkpoint.state import write as write_state
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import Best
from hpcseq.worker.step_controller import StepController, agree_on_resume_checkpoint

_FILE = "lightning.ckpt"
_TRAINER_FILE = "trainer.json"  # what Lightning's own checkpoint leaves out
_NOT_EXACT = (
    "Lightning restores neither the random generators nor a plain DataLoader's place in its "
    "epoch; a program that depends on either resumes exactly only with hpcseq.Loop"
)


def _callback_classes() -> list[Any]:
    """Return the `Callback` of each of Lightning's two packages that can be imported.

    A trainer takes only that of its own package, which the program may not have imported yet.
    """
    classes, errors = [], []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            classes.append(import_module(package).Callback)
        except Exception as error:  # an old release of the one that is unused may raise anything
            errors.append(error)
    if not classes:
        raise ModuleNotFoundError(f"{errors[0]}; run `pip install lightning`") from errors[0]
    return classes


class HpcseqCallback(*_callback_classes()):  # type: ignore[misc]
    """Saves checkpoints into the run's folder, sends heartbeats, and stops the trainer cleanly.

    Give it to the trainer. Once the run has a checkpoint, `fit` resumes from that, and its own
    `ckpt_path` is ignored.
    """

    def __init__(self) -> None:
        self._peers: Peers | None = None
        self._controller: StepController | None = None
        self._resumed_from: Path | None = None
        self._is_inherited = False  # whether that checkpoint is a parent's
        self._start: forks.Start | None = None
        self._keep_every: int | None = None
        self._kept_step: int | None = None  # of `keep_every`, whose save waits for its validation
        self._validation = evaluations.EvaluationTimer()
        self._is_save_put_off = False
        self._is_passive = False  # in a `fit` that is one of several
        loader_workers.shield()

    def last_checkpoint(self) -> str | None:
        """Return the file of the run's newest valid checkpoint, or None if it has none."""
        folder = trainings.give_checkpoint()
        return str(folder / _FILE) if folder else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if context.attempt() > 1:
            for saver in _callbacks(trainer, "SaveConfigCallback"):
                saver.overwrite = True  # LightningCLI refuses to, and an earlier attempt wrote it
        if stage != "fit" or lightning_adapter.is_tuning(trainer):
            return
        self._is_passive = trainings.is_one_of_several()
        if self._is_passive:
            self._peers = self._controller = self._resumed_from = None  # if a `fit` has raised
            return
        # Go last, so that a checkpoint holds what the other callbacks do at the end of a step.
        trainer.callbacks = [*(each for each in trainer.callbacks if each is not self), self]
        self._peers = Peers()
        self._keep_every = context.config().checkpoint.keep_every
        self._resumed_from = agree_on_resume_checkpoint(self._peers)
        self._is_inherited = bool(self._resumed_from and Inherited.read(self._resumed_from))
        if self._resumed_from:
            lightning_adapter.load_instead(trainer, str(self._resumed_from / _FILE))

    def on_fit_start(self, trainer: Any, *_: Any) -> None:
        if self._peers and not self._is_passive:  # the optimisers are made, and not yet loaded
            objects = {f"optimizer{n}": each for n, each in enumerate(trainer.optimizers)}
            for n, config in enumerate(trainer.lr_scheduler_configs):
                objects[f"scheduler{n}"] = config.scheduler
            self._start = forks.Start(objects, self._resumed_from, self._peers)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._resumed_from:
            lightning_adapter.begin_next_epoch(checkpoint)
        if self._resumed_from and self._is_inherited:
            _leave_parents_callbacks(trainer, checkpoint["callbacks"], self._resumed_from)
        elif self._resumed_from and self._peers:
            trainer.should_stop = _read_trainer_file(self._resumed_from).get("should_stop", False)
            for callback in _callbacks(trainer, "ModelCheckpoint"):
                if state := checkpoint["callbacks"].get(callback.state_key):
                    _keep_best_models(callback, state, self._peers)

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        if self._is_passive:
            return
        if self._start:
            self._start.after_load()
        self._controller = StepController(self._peers or Peers(), trainer.global_step)
        if self._resumed_from and trainer.is_global_zero:
            exactness.report(_NOT_EXACT)
        # This replaces Lightning's own SIGTERM handler, which starts a collective of its own.
        total = trainer.estimated_stepping_batches
        objects = [trainer.lightning_module, *trainer.optimizers]
        self._controller.start(int(total) if 0 < total < math.inf else None, objects)
        timer = self._controller.timer
        timer.hooks.callback(lightning_adapter.time_fetches(trainer, timer.data))

    def on_train_epoch_start(self, *_: Any) -> None:
        if self._controller:
            self._controller.timer.restart()

    def on_save_checkpoint(self, *_: Any) -> None:
        if self._controller:
            self._controller.timer.skip_step()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        controller = self._controller
        if not controller or trainer.global_step == controller.step:  # passive, or accumulating
            context.heartbeat().beat()
            return
        controller.begin_step(trainer.global_step)
        if trainer.log_every_n_steps and controller.step % trainer.log_every_n_steps == 0:
            controller.log(trainer.callback_metrics)
        is_due = controller.end_step()
        batches_left = _batches_before_validation(trainer)
        if 0 < batches_left <= trainer.accumulate_grad_batches:
            is_due |= self._validation.is_long(controller)
        # A resume skips the validation and the epoch's end that follow its step, and with them
        # ModelCheckpoint and EarlyStopping. So such a step leaves its save to the next one.
        is_unfinished = batches_left == 0 or trainer.is_last_batch or trainer.should_stop
        if _is_last_step(trainer) or (is_due and is_unfinished and not self._is_save_put_off):
            self._is_save_put_off = True
            is_kept = self._keep_every and controller.step % self._keep_every == 0
            if is_kept and not _is_last_step(trainer):
                self._kept_step = controller.step
                if trainer.is_last_batch:
                    lightning_adapter.after_this_epoch(trainer, partial(self._save_kept, trainer))
            controller.heartbeat.beat()
            return
        if is_due or self._is_save_put_off:
            self._is_save_put_off = False
            controller.save(_LightningWriter(trainer, controller.peers))
        controller.continue_or_exit()

    def _save_kept(self, trainer: Any) -> None:
        """Save a step that `keep_every` names, now that what follows it is done."""
        # After early stopping, `on_train_end` saves it, and records that no step is left.
        if self._controller and self._kept_step == trainer.global_step and not trainer.should_stop:
            self._kept_step = None
            self._controller.save(_LightningWriter(trainer, self._controller.peers))
            self._controller.heartbeat.enter(Phase.STEPPING)

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        if self._controller and trainer.state.fn == "fit":
            self._controller.check_weights()  # a validation may fail on NaN, and so hide the cause
        self._validation.start()

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        if trainer.sanity_checking or self._is_passive:
            return
        self._validation.stop()
        if self._controller:
            self._controller.timer.restart()
        evaluations.log(trainer.callback_metrics)
        if trainer.state.fn == "fit" and not trainer.is_last_batch:
            self._save_kept(trainer)

    def on_test_end(self, trainer: Any, *_: Any) -> None:
        evaluations.log(trainer.callback_metrics)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        context.heartbeat().beat()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        if controller := self._controller:
            controller.log(trainer.callback_metrics)
            controller.mark_changed()  # the last epoch's end came after the last step
            controller.save(_LightningWriter(trainer, controller.peers, is_last=True), is_last=True)
            controller.continue_or_exit()
            controller.finish()

    def on_fit_end(self, trainer: Any, *_: Any) -> None:
        if self._resumed_from and self._peers and not self._controller:  # no step was left
            if self._is_inherited and trainer.is_global_zero:
                forks.report_no_step()
            controller = StepController(self._peers, trainer.global_step)
            controller.start(trainer.global_step)
            controller.finish()
            # Programs read their result from here.
            saved = _read_trainer_file(self._resumed_from).get("metrics", {})
            trainer.callback_metrics.update({name: torch.tensor(saved[name]) for name in saved})
        if self._peers:
            trainings.record_end()
        self._peers = self._controller = self._resumed_from = self._start = None
        self._is_passive = False

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._controller and trainer.state.fn == "fit":
            self._controller.release_weights()
        is_loading = self._resumed_from and self._is_inherited and not self._controller
        if is_loading and "loading state_dict" in str(exception):  # name the tensor in line one
            exception.args = forks.misfit("the model", exception).args
        # Outside the training loop Lightning handles SIGTERM by itself, and would exit with 0.
        if isinstance(exception, SystemExit) and trainer.received_sigterm and not exception.code:
            exception.code = 128 + signal.SIGTERM


def _callbacks(trainer: Any, name: str) -> list[Any]:
    """Return the trainer's callbacks of a class, given by its name, since both packages have it."""
    return [
        each for each in trainer.callbacks if name in (kind.__name__ for kind in type(each).mro())
    ]


def _leave_parents_callbacks(trainer: Any, states: dict[str, Any], checkpoint: Path) -> None:
    """Keep a fork from deleting its parent's best models, and from stopping because that did."""
    for callback in _callbacks(trainer, "ModelCheckpoint"):
        states.pop(callback.state_key, None)
    for callback in _callbacks(trainer, "EarlyStopping"):
        if state := states.get(callback.state_key):
            state["patience"] = callback.patience
            if _read_trainer_file(checkpoint).get("should_stop"):
                state |= {"wait_count": 0, "stopped_epoch": 0}


def _keep_best_models(callback: Any, state: dict[str, Any], peers: Peers) -> None:
    """Have a `ModelCheckpoint` continue its ranking from the state that it is about to load.

    It forgets its best scores if its folder has changed, and Lightning's loggers and Hydra both
    name a new folder at each start.
    """
    run, folder = context.run(), state.get("dirpath", callback.dirpath)
    is_ours = folder != callback.dirpath or (run and run.dir.resolve() in Path(folder).parents)
    callback.dirpath = folder
    if is_ours and callback.save_last and not state.get("last_model_path"):
        # The last attempt may have written it since. It would go stale beside a `last-v1.ckpt`.
        name = callback.CHECKPOINT_NAME_LAST + callback.FILE_EXTENSION
        state["last_model_path"] = f"{folder}/{name}"
    # The last attempt may have deleted one of these since, for a better one.
    ranked = state.get("best_k_models", {})
    lost = [path for path in ranked if "://" not in path and not Path(path).exists()]
    for path in peers.broadcast(lost):
        del ranked[path]


def _batches_before_validation(trainer: Any) -> float:
    """Return how many more batches come before a validation: 0 if one follows this batch."""
    every, every_epochs = trainer.val_check_batch, trainer.check_val_every_n_epoch
    if not (trainer.enable_validation and every and every < math.inf):
        return math.inf  # never, by the clock, or at the end of a loader that has no length
    if every_epochs and (trainer.current_epoch + 1) % every_epochs:
        return math.inf
    loop = trainer.fit_loop
    return float(-((loop.batch_idx if every_epochs else loop.total_batch_idx) + 1) % every)


def _is_last_step(trainer: Any) -> bool:
    """Return whether the training ends with this step, which `on_train_end` then saves."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return bool(
        trainer.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch)
    )


def _read_trainer_file(checkpoint: Path) -> dict[str, Any]:
    file = checkpoint / _TRAINER_FILE
    return dict(json.loads(file.read_text())) if file.exists() else {}


class _LightningWriter:
    """Has Lightning write its own checkpoint file into the draft."""

    def __init__(self, trainer: Any, peers: Peers, is_last: bool = False) -> None:
        self._trainer = trainer
        self._peers = peers
        self._is_last = is_last

    def stage(self, draft: Path, best: Best) -> WrittenByLibrary:
        trainer, staged = self._trainer, WrittenByLibrary(draft, self._peers)

        def write_and_hash(checkpoint: dict[str, Any], path: Path) -> None:
            path.parent.mkdir(exist_ok=True)
            staged.known[str(path.relative_to(draft))] = write_state(checkpoint, path)

        try:
            with lightning_adapter.saving_with(trainer, draft, write_and_hash):
                trainer.save_checkpoint(draft / _FILE)
        except OSError:
            trainer.strategy.barrier()  # the other ranks wait at the end of theirs
            raise
        if self._is_last:
            metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
            if trainer.is_global_zero:
                state = {"should_stop": bool(trainer.should_stop), "metrics": metrics}
                (draft / _TRAINER_FILE).write_text(json.dumps(state))
        return staged
