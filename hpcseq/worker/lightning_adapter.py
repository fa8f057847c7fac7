"""The adapter for Lightning: no other module of hpcseq uses a private name of Lightning's.

Tried with Lightning 2.4, 2.5 and 2.6.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from inspect import signature
from pathlib import Path
from typing import Any


def load_instead(trainer: Any, file: str) -> None:
    """Have the `fit` that is setting up load this file, whatever `ckpt_path` it was given.

    `fit` has chosen its path before it calls any hook, so `trainer.ckpt_path` comes too late.
    """
    connector = trainer._checkpoint_connector
    load = connector.resume_start
    # From 2.6 on the default refuses a file whose hyperparameters hold objects. The run wrote it.
    options = {"weights_only": False} if "weights_only" in signature(load).parameters else {}

    def load_file(*_: Any, **__: Any) -> None:
        del connector.resume_start  # a later `test` loads what it asks for
        load(file, **options)

    connector.resume_start = load_file


@contextmanager
def saving_with(
    trainer: Any, folder: Path, write: Callable[[dict[str, Any], Path], None]
) -> Iterator[None]:
    """Have `write` take the place of Lightning's own `torch.save`, for files in a folder.

    A `CheckpointIO` of the program's is left as it is.
    """
    plugin = trainer.strategy.checkpoint_io
    save = plugin.save_checkpoint
    if getattr(save, "__qualname__", "") != "TorchCheckpointIO.save_checkpoint":
        yield
        return

    def save_checkpoint(checkpoint: dict[str, Any], path: Any, *args: Any, **options: Any) -> None:
        if folder in Path(path).parents:
            write(checkpoint, Path(path))
        else:  # a hook saves something else meanwhile
            save(checkpoint, path, *args, **options)

    plugin.save_checkpoint = save_checkpoint
    try:
        yield
    finally:
        del plugin.save_checkpoint


def after_this_epoch(trainer: Any, call: Callable[[], None]) -> None:
    """Call a function once, between this epoch and the next, where Lightning has no hook."""
    loop = trainer.fit_loop
    end_epoch = loop.on_advance_end

    def end_and_call() -> None:
        del loop.on_advance_end
        end_epoch()
        call()

    loop.on_advance_end = end_and_call


def time_fetches(trainer: Any, stopwatch: AbstractContextManager[None]) -> Callable[[], None]:
    """Run a stopwatch while a training batch is fetched. Returns the function that ends this.

    The public hooks would also count the loggers and a collective, which come between two batches.
    """
    loop = trainer.fit_loop.epoch_loop
    before, after = loop._on_before_fetch, loop._on_after_fetch

    def start() -> None:
        before()
        stopwatch.__enter__()

    def stop() -> None:
        stopwatch.__exit__(None, None, None)
        after()

    def undo() -> None:
        del loop._on_before_fetch, loop._on_after_fetch

    loop._on_before_fetch, loop._on_after_fetch = start, stop
    return undo


def begin_next_epoch(checkpoint: dict[str, Any]) -> None:
    """Have a checkpoint from between two epochs resume with the second.

    Under `max_steps`, Lightning would first end an epoch that has no batch and no validation.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    epochs, batches = loop.get("epoch_progress"), loop.get("epoch_loop.batch_progress")
    is_between = epochs and epochs["total"]["ready"] == epochs["total"]["completed"]
    if is_between and batches and batches["is_last_batch"]:
        batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}


def is_tuning(trainer: Any) -> bool:
    """Return whether this `fit` is a `Tuner`'s, which ends before the training."""
    return any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
