"""Heartbeat, checkpoints and a clean stop for a Hugging Face `Trainer`."""

import shutil
from pathlib import Path
from typing import Any

from hpcseq.runs import files
from hpcseq.worker import context, exactness, loader_workers
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import Best
from hpcseq.worker.step_controller import StepController, find_resume_checkpoint

try:
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; run `pip install transformers accelerate`") from None


class HpcseqCallback(TrainerCallback):
    """Saves checkpoints into the run's folder, sends heartbeats, and stops the trainer cleanly.

    Give it to the trainer, and pass its `last_checkpoint()` as `resume_from_checkpoint`.
    """

    _peers: Peers
    _controller: StepController | None = None
    _wants_save = _is_ours_alone = False

    def last_checkpoint(self) -> str | None:
        """Return the folder of the run's newest valid checkpoint, or None if it has none."""
        folder = find_resume_checkpoint()
        return str(folder) if folder else None

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if args.save_only_model:
            raise ValueError(
                "a checkpoint without the optimiser cannot resume; drop save_only_model"
            )
        loader_workers.shield()
        self._peers = Peers()
        self._controller = StepController(self._peers, state.global_step)
        self._controller.start(state.max_steps)
        if (run := context.run()) and state.global_step and self._peers.rank == 0:
            folder = run.checkpoints.path(state.global_step)
            _check_exactness(args, state, folder)

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        assert self._controller
        self._controller.begin_step(state.global_step)
        is_due = self._controller.end_step()
        if _is_last(state):
            # Resumed from its last step, the trainer may take one more. So that step is saved only
            # to make up for a save that failed.
            self._wants_save = not self._controller.confirm_save()
            self._is_ours_alone = not control.should_save
            control.should_save |= self._wants_save
            return
        self._wants_save = is_due and context.run() is not None
        if self._controller.must_stop:
            # The trainer evaluates before it saves, and there may be no time for both.
            control.should_evaluate = False
        if self._wants_save:  # only the trainer can save, and it does so next
            self._is_ours_alone, control.should_save = not control.should_save, True
        else:
            self._controller.continue_or_exit()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        if not (self._controller and self._wants_save):
            return
        self._wants_save = False
        saved = Path(args.output_dir or ".", f"checkpoint-{state.global_step}")
        is_last = _is_last(state)
        self._controller.save(_HuggingFaceWriter(saved, self._peers.rank), is_last)
        # The trainer may count on that folder as its best, or as the one that its limit spared.
        is_needed = args.save_total_limit or Path(state.best_model_checkpoint or "") == saved
        if self._peers.rank == 0 and self._is_ours_alone and not is_needed:
            shutil.rmtree(saved, ignore_errors=True)
        if not is_last:
            self._controller.continue_or_exit()

    def on_log(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if self._controller:
            logs = more["logs"].items()
            self._controller.log(
                {name: value for name, value in logs if isinstance(value, int | float)}
            )

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        context.heartbeat().beat()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._controller
        self._controller.finish()


def _is_last(state: TrainerState) -> bool:
    return bool(state.global_step >= state.max_steps)


def _check_exactness(args: Any, state: TrainerState, folder: Path) -> None:
    if (ranks := len([*folder.glob("rng_state*.pth")])) not in (0, args.world_size):
        exactness.report(exactness.other_ranks(ranks, args.world_size))
    if args.ignore_data_skip:
        exactness.report("with ignore_data_skip, the trainer reads its epoch from the start again")
    if _is_last(state):
        exactness.report("resumed from its last step, the trainer may take one more")


class _HuggingFaceWriter:
    """Has rank 0 link the files of a checkpoint that the trainer has just saved into the draft."""

    def __init__(self, saved: Path, rank: int) -> None:
        self._saved = saved
        self._rank = rank

    def stage(self, draft: Path, best: Best) -> None:
        if self._rank == 0:
            shutil.copytree(self._saved, draft, copy_function=files.link, dirs_exist_ok=True)
