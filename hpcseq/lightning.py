"""Heartbeat, checkpoints and a clean stop for a Lightning `Trainer`."""

import math
from pathlib import Path
from typing import Any

from hpcseq.worker import context, exactness, loader_workers
from hpcseq.worker.group import Peers
from hpcseq.worker.step_controller import Pacer, newest_checkpoint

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
    """Give it to the trainer, and call `trainer.fit(..., ckpt_path=callback.last_checkpoint())`."""

    def __init__(self) -> None:
        self._pacer: Pacer | None = None
        loader_workers.shield()

    def last_checkpoint(self) -> str | None:
        folder = newest_checkpoint()
        return str(folder / _FILE) if folder else None

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._pacer = Pacer(Peers(), trainer.global_step)
        if trainer.global_step and trainer.is_global_zero and context.run():
            exactness.report(_NOT_EXACT)
        # This replaces Lightning's own SIGTERM handler, which starts a collective of its own.
        total = trainer.estimated_stepping_batches
        self._pacer.start(int(total) if 0 < total < math.inf else None)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not (pacer := self._pacer) or trainer.global_step == pacer.step:  # still accumulating
            return self._beat()
        pacer.begin_step(trainer.global_step)
        if pacer.step % trainer.log_every_n_steps == 0:
            pacer.log(trainer.callback_metrics)
        if pacer.end_step():
            pacer.save(lambda folder: _save(trainer, folder))
        return pacer.go_on()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._beat()

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if pacer := self._pacer:
            pacer.log(trainer.callback_metrics)
            pacer.note_change()  # the last epoch's end came after the last step
            pacer.save(lambda folder: _save(trainer, folder), is_last=True)
            pacer.finish()

    def _beat(self) -> None:
        if self._pacer:
            self._pacer.pulse.beats += 1


def _save(trainer: Trainer, folder: Path) -> None:
    try:
        trainer.save_checkpoint(folder / _FILE)
    except OSError:
        trainer.strategy.barrier()  # the other ranks wait at the end of theirs
        raise
