"""What happens between two steps of any training loop: heartbeat, metrics, saving and stopping.

`Loop` and the callbacks for Lightning and Hugging Face all drive a `StepController` like this:

    controller.start(total, [model, optimizer])
    for step in ...:
        controller.begin_step(step)
        ...
        if controller.end_step():
            controller.save(writer)
        controller.continue_or_exit()
    controller.save(writer, is_last=True)
    controller.finish()
"""

import os
import signal
import sys
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, SupportsFloat

from hpcseq.ipc.heartbeat import Phase
from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder
from hpcseq.worker import context, nccl, warnings
from hpcseq.worker.checkpoint import verifying
from hpcseq.worker.checkpoint.saver import Saver, SaveRequest, Writer
from hpcseq.worker.divergence import DivergenceGuard
from hpcseq.worker.emergency_save import EmergencySave
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import NO_BEST, ProgressLog
from hpcseq.worker.step_timer import StepTimer

_SYNC_EVERY_S = 1
_MAX_STEPS_BETWEEN_SYNCS = 16
_WARM_UP_STEPS = 32  # at an attempt's start, when steps say little of how long later ones take
_NOT_JOINED = (
    "the ranks have not joined, so each trains alone and only one saves; call hpcseq.join(), or "
    "set Lightning's devices and num_nodes to the run's, or on CPUs pass Trainer's use_cpu or "
    "accelerate's cpu=True"
)


def find_resume_checkpoint() -> Path | None:
    """Return the newest valid checkpoint. On rank 0, also set aside newer ones that are damaged.

    It is no collective: any ranks may call it, even before they have joined.
    """
    run = context.run()
    step = verifying.newest_valid_alone(run) if run else None
    return run.checkpoints.path(step) if run and step is not None else None


def agree_on_resume_checkpoint(peers: Peers) -> Path | None:
    """Return the checkpoint that a loop which is about to begin must load. A collective.

    Raises:
        RuntimeError: The run has had its loop.
    """
    if not (run := context.run()):
        return None
    _check_is_first_loop()
    if not _may_save(run, peers):
        return None
    if peers.size == 1 < int(os.environ.get("WORLD_SIZE", 1)):  # the ranks have not joined
        return find_resume_checkpoint()
    step = verifying.newest_valid(run, peers)
    return None if step is None else run.checkpoints.path(step)


def _may_save(run: RunFolder, peers: Peers) -> bool:
    """Return whether the run's checkpoints and metrics are this rank's.

    Ranks that have not joined would overwrite and load each other's. So those go to the first rank
    that asks, in all attempts. It need not be rank 0, which may have no loop.
    """
    if peers.size > 1 or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return True
    claim, rank = run.checkpoints.dir / ".owner", os.environ.get("RANK", "0").encode()
    claim.parent.mkdir(exist_ok=True)
    return files.create_folder(claim, {"rank": rank}) or files.read_bytes(claim / "rank") == rank


def _check_is_first_loop() -> None:
    if StepController.current:
        raise RuntimeError(
            "a run has one training loop, and a second would resume from the first's "
            "checkpoint; make each fold or stage a run of its own"
        )


class StepController:
    """Has all ranks save and stop at the same step. They must make the same calls, in order."""

    current: "StepController | None" = None  # the one that this process has made for its run

    def __init__(
        self, peers: Peers, step: int, takes_requests: bool = False, is_in_memory: bool = False
    ) -> None:
        """Start at `step`, which is that of the checkpoint that was loaded, or 0.

        With `takes_requests`, a `request_save` on rank 0 takes effect in the same step. That costs
        a one-byte broadcast in each step, which early stopping needs too. `is_in_memory` says that
        the ranks have agreed on a checkpoint in memory, which the disk may not have yet.
        """
        run, config = context.run(), context.config()
        self.peers = peers
        self.heartbeat = context.heartbeat()
        self.emergency_save = EmergencySave()
        self.step = self.heartbeat.step = step
        self.best = NO_BEST
        self.must_stop = False  # as the ranks have agreed
        self._is_pruned = False  # whether that is for early stopping
        self._sync = StepSync(peers)
        self._takes_requests = (takes_requests or config.early_stop.is_set) and run is not None
        # A library's trainer validates after a step's end, and may then replace the step's values.
        self._metrics_lag = 0 if takes_requests else 1
        self._wants_save = False
        self._is_in_step = False
        self._previous_sigterm_handler: Any = None
        if run:
            _check_is_first_loop()
            StepController.current = self
            if _may_save(run, peers):
                if not is_in_memory:
                    self._check_step(run)
            else:
                warnings.report("cannot_resume", _NOT_JOINED)
                run = None
        self.progress = ProgressLog(run, peers.rank, step)
        self.progress.start_judging(config)
        self._saver = Saver(run, peers, self.progress, step) if run else None
        if self._saver:
            self.emergency_save.tasks.append(self._saver.wait_in_emergency)
        if run and step and peers.rank == 0:
            print(f"hpcseq: resuming from step {step}", flush=True)

    def start(self, total: int | None, objects: Collection[object] = ()) -> None:
        """Begin the loop. Until `finish`, SIGTERM asks for a stop at the end of a step.

        The parameters of `objects` are watched from now on. When they diverge, `end_step`, `save`
        and `check_weights` raise WeightsDiverged.
        """
        self.divergence = DivergenceGuard(self.peers, self.step, objects, self._wait_for_save)
        has_peers = self.peers.size > 1 and context.attempt() > 0  # only keepers compare ranks
        self.timer = StepTimer(self.heartbeat.step_times, objects, has_peers)
        self.progress.start_clock(self.step, total)
        # Slurm's SIGTERM reaches this process directly.
        self._previous_sigterm_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
        self.heartbeat.enter(Phase.FIRST_STEP)

    def begin_step(self, step: int) -> None:
        self.step = self.heartbeat.step = step
        self._is_in_step = True

    def end_step(self) -> bool:
        """Write the step's metrics, and agree on what follows. If it returns True, call `save`."""
        self._write_metrics()
        self.divergence.observe(self.step)
        wants_check = self.divergence.wants_check(self.step)
        self.progress.settle(self.step - self._metrics_lag)
        has_lost = self.progress.has_lost(self.step)
        self._sync.count_step()
        is_planned = self._saver is not None and self._saver.is_planned(self.step)
        is_due = self._sync.is_due() or is_planned or self._is_pruned  # its stop was put off
        if not (is_due or self._broadcast_request(wants_check or has_lost)):
            self.timer.end_step(ends_window=False)
            return False
        wants_save = False
        if self._saver:
            if self._saver.is_writing:
                self.timer.skip_window()
            self._saver.poll()
            wants_save = self._saver.is_due(self.step) or self._wants_save
        self.must_stop, must_save, must_check, self._is_pruned, ends_window = self._sync.agree(
            self.heartbeat.stop or has_lost,
            wants_save,
            wants_check,
            has_lost,
            self.timer.is_window_full(),
        )
        self.timer.end_step(ends_window)
        if must_check:
            self.check_weights()
        return self.must_stop or must_save

    def end_between_steps(self) -> bool:
        """Agree on whether to `save`, after code outside the steps, such as an epoch's end."""
        self.mark_changed()
        return self.peers.any(self._wants_save)

    def save(self, writer: Writer, is_last: bool = False) -> None:
        """Save the current step, if there is a run folder. See `Saver.save` for failures."""
        self._wants_save = False
        if is_last:  # a trainer that has put a loser's stop off may end first, and then completes
            self.progress.withdraw_stop()
            if self._is_pruned:
                self.must_stop = self._is_pruned = False
        is_finite = self.divergence.check(self.step, is_last)
        if not self._saver:
            return
        nccl.check_not_aborted()
        self.heartbeat.enter(Phase.SAVING)
        pace = self.progress.pause_clock(self.step)
        self.best = self.peers.broadcast(self.best)
        request = SaveRequest(self.step, self.best, pace, is_last, self.must_stop, is_finite)
        self._saver.save(writer, request)
        self.progress.resume_clock()
        self.timer.restart()

    def check_weights(self) -> None:
        """Find out now whether the weights have diverged, as `save` does. A collective."""
        self.divergence.check(self.step)

    def continue_or_exit(self) -> None:
        """Exit with SIGTERM's status if the ranks have agreed to stop, or else send a heartbeat."""
        if self._is_pruned:
            self.confirm_save()  # the first rank's exit starts the others' time to end
            self.heartbeat.is_pruned = True
        if self.must_stop:
            sys.exit(128 + signal.SIGTERM)
        self.heartbeat.enter(Phase.STEPPING)

    def finish(self) -> None:
        """End the loop, and give SIGTERM back to its previous handler."""
        self.heartbeat.enter(Phase.FINISHING)
        signal.signal(signal.SIGTERM, self._previous_sigterm_handler or signal.SIG_DFL)
        self.release_weights()
        self._write_metrics()
        self.progress.settle(self.step)

    def release_weights(self) -> None:
        """Let go of the weights and stop timing, once the training has ended or failed to start."""
        if hasattr(self, "divergence"):
            self.divergence.release()
        if hasattr(self, "timer"):
            self.timer.close()

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Record metrics under the current step: at its end, or at once if it has ended."""
        self.progress.add_metrics(metrics)
        if not self._is_in_step:
            self._write_metrics()

    def request_save(self) -> None:
        """Ask for a checkpoint: on rank 0 at the end of this step, on another at the next sync."""
        self._wants_save = True

    def mark_changed(self) -> None:
        """Say that the state has changed since the step's end, so its checkpoint is out of date."""
        if self._saver and self.step > 0:
            self._saver.mark_outdated()

    def confirm_save(self) -> bool:
        """Wait for the latest save, and return False if it failed on some rank. A collective."""
        return self._saver is None or self._saver.confirm()

    def _broadcast_request(self, wants_sync: bool) -> bool:
        """Return whether rank 0 wants a sync now. The others cannot know that it has scored."""
        return self._takes_requests and self.peers.broadcast_flag(self._wants_save or wants_sync)

    def _wait_for_save(self) -> None:
        if self._saver:
            self._saver.wait()

    def _check_step(self, run: RunFolder) -> None:
        expected = self.peers.broadcast(run.checkpoints.last_step() or self.step)
        if self.peers.any(self.step != expected):
            raise RuntimeError(
                f"the run stands at step {expected}, but not every rank starts there; "
                "have the trainer resume from callback.last_checkpoint()"
            )

    def _on_sigterm(self, *_: object) -> None:
        self.heartbeat.stop = True

    def _write_metrics(self) -> None:
        self._is_in_step = False
        self.progress.write_metrics(self.step)


class StepSync:
    """The all-reduce by which the ranks agree to stop, to save or to check their weights.

    It takes a few milliseconds, so short steps share one: it comes about once a second. The ranks'
    clocks differ, so each sync also settles the step of the next.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._steps = 0  # of this attempt
        self._synced_at = time.monotonic()
        self._synced_step = 0
        self._next_step = 0

    def count_step(self) -> None:
        self._steps += 1

    def is_due(self) -> bool:
        return self._steps >= self._next_step

    def agree(self, *wishes: bool) -> list[bool]:
        """Return, for each of these wishes, whether any rank has it."""
        now, gap = time.monotonic(), 1
        if self._steps > _WARM_UP_STEPS and self._peers.size > 1:
            steps_per_s = (self._steps - self._synced_step) / (now - self._synced_at)
            gap = min(int(_SYNC_EVERY_S * steps_per_s), _MAX_STEPS_BETWEEN_SYNCS)
        # The highest of the negated gaps is the smallest gap that any rank asks for.
        *agreed, negated_gap = self._peers.all_reduce_max(*wishes, -gap)
        self._synced_at, self._synced_step = now, self._steps
        self._next_step = self._steps - negated_gap
        return list(map(bool, agreed))
