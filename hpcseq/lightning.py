"""Heartbeat, checkpoints and a clean stop for a Lightning `Trainer`."""

import math
from pathlib import Path
from typing import Any

from hpcseq.worker import context, exactness, loader_workers
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import Best
from hpcseq.worker.step_controller import StepController, find_resume_checkpoint

try:
    from lightning.pytorch import Callback, Trainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; run `pip install lightning`") from None

_FILE = "lightning.ckpt"
_NOT_EXACT = (
    "Lightning restores neither the random generators nor a plain DataLoader's place in its "
    "epoch; a program that depends on either resumes exactly only with hpcseq.Loop"
)


class HpcseqCallback(Callback):
    """Saves checkpoints into the run's folder, sends heartbeats, and stops the trainer cleanly.

    Give it to the trainer, and call `trainer.fit(..., ckpt_path=callback.last_checkpoint())`.
    """

    def __init__(self) -> None:
        self._controller: StepController | None = None
        loader_workers.shield()

    def last_checkpoint(self) -> str | None:
        """Return the file of the run's newest valid checkpoint, or None if it has none."""
        folder = find_resume_checkpoint()
        return str(folder / _FILE) if folder else None

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._controller = StepController(Peers(), trainer.global_step)
        if trainer.global_step and trainer.is_global_zero and context.run():
            exactness.report(_NOT_EXACT)
        # This replaces Lightning's own SIGTERM handler, which starts a collective of its own.
        total = trainer.estimated_stepping_batches
        self._controller.start(int(total) if 0 < total < math.inf else None)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        controller = self._controller
        if not controller or trainer.global_step == controller.step:  # still accumulating
            self._beat()
            return
        controller.begin_step(trainer.global_step)
        if controller.step % trainer.log_every_n_steps == 0:
            controller.log(trainer.callback_metrics)
        if controller.end_step():
            controller.save(_LightningWriter(trainer))
        controller.continue_or_exit()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._beat()

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if controller := self._controller:
            controller.log(trainer.callback_metrics)
            controller.mark_changed()  # the last epoch's end came after the last step
            controller.save(_LightningWriter(trainer), is_last=True)
            controller.finish()

    def _beat(self) -> None:
        if self._controller:
            self._controller.heartbeat.beat()


class _LightningWriter:
    """Has Lightning write its own checkpoint file into the draft."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def stage(self, draft: Path, best: Best) -> None:
        try:
            self._trainer.save_checkpoint(draft / _FILE)
        except OSError:
            self._trainer.strategy.barrier()  # the other ranks wait at the end of theirs
            raise
