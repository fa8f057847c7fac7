"""What happens between two steps of any training loop: heartbeat, metrics, saving, stopping."""

import math
import os
import signal
import sys
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

from msgspec.structs import replace

from hpcseq.ipc.heartbeat import Phase
from hpcseq.runs import unwritable
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.metrics import MetricsWriter
from hpcseq.runs.records import Pace
from hpcseq.worker import context, nccl
from hpcseq.worker.checkpoint.saver import Saver, Write, survives
from hpcseq.worker.emergency_save import Alarm
from hpcseq.worker.peers import Peers
from hpcseq.worker.step_sync import StepSync

NO_BEST = (math.inf, 0)  # the lowest score, and its step
_LAST_SAVE_PAUSES_S = (1, 2, 4)  # between tries, for a file server that is away for a moment


def newest_checkpoint() -> Path | None:
    """The sound checkpoint to resume from. Any number of ranks may ask, and need not have met."""
    if not (run := context.run()):
        return None
    if int(os.environ.get("RANK", 0)) == 0:
        step = run.checkpoints.prepare_resume(context.staging_dir(run))
    else:
        steps = reversed(run.checkpoints.steps())
        step = next((step for step in steps if not run.checkpoints.damage(step)), None)
    return None if step is None else run.checkpoints.path(step)


class StepController:
    """Every rank makes the same calls."""

    _is_taken = False

    def __init__(self, peers: Peers, step: int, takes_requests: bool = False) -> None:
        """With `takes_requests`, rank 0 may `request_save` in any step, at a small cost to each."""
        self.peers, self.heartbeat, self.alarm = peers, context.heartbeat(), Alarm()
        self.step = self.heartbeat.step = self._saved_step = step
        self.best = NO_BEST
        self._sync, self._run = StepSync(peers), context.run()
        self._takes_requests = takes_requests and self._run is not None
        self._wants_save = self._has_changed = False
        self._saver = Saver(self._run, peers) if self._run else None
        if self._saver:
            self.alarm.duties.append(self._saver.finish)
        self._logged: dict[str, float] = {}
        self._is_in_step = self.must_stop = False
        self._other_handler: Any = None
        self._metrics = None
        if self._run:
            self._check_start(self._run)
        if self._run and peers.rank == 0:
            staging = context.staging_dir(self._run)
            self._metrics = unwritable.retry(
                partial(MetricsWriter, self._run.metrics_file, staging, step)
            )
            if step:
                print(f"hpcseq: resuming from step {step}", flush=True)

    def start(self, total: int | None) -> None:
        self._pace = Pace(total, self.step, time.time(), self.step)
        self._stepping_since = time.monotonic()
        self._record(self._pace)
        # Slurm's SIGTERM reaches this process directly.
        self._other_handler = signal.signal(signal.SIGTERM, self._note_stop)
        self.heartbeat.enter(Phase.FIRST_STEP)

    def expect(self, total: int) -> None:
        """Give the number of steps in the whole run, if it was not known at the start."""
        if self._pace.total != total:
            self._pace.total = total
            self._record(self._pace)

    def pace_so_far(self) -> Pace:
        seconds = self._pace.seconds + time.monotonic() - self._stepping_since
        return replace(self._pace, step=self.step, seconds=seconds)

    def finish(self) -> None:
        self.heartbeat.enter(Phase.FINISHING)
        signal.signal(signal.SIGTERM, self._other_handler or signal.SIG_DFL)
        self._write_metrics()

    def begin_step(self, step: int) -> None:
        self.step = self.heartbeat.step = step
        self._is_in_step = True

    def end_step(self) -> bool:
        """Agree on what follows. True asks for a `save`; either way, `go_on` comes next."""
        self._write_metrics()
        is_planned = self._saver is not None and self._saver.is_planned(self.step)
        if not (self._sync.end_step() or is_planned or self._is_vote_requested()):
            return False
        is_due = self._saver is not None and (self._saver.is_due(self.step) or self._wants_save)
        self.must_stop, is_due = self._sync.vote(self.heartbeat.stop, is_due)
        return self.must_stop or is_due

    def end_between_steps(self) -> bool:
        """Agree on whether to `save`, after code outside the steps, such as an epoch's end."""
        self.note_change()
        return self.peers.any(self._wants_save)

    def note_change(self) -> None:
        """Say that a checkpoint of the current step, if there is one, is out of date."""
        self._has_changed = self.step > 0

    def request_save(self) -> None:
        """Ask for a checkpoint: rank 0 at the end of this step, any other at the next vote."""
        self._wants_save = True

    def go_on(self) -> None:
        if self.must_stop:
            sys.exit(128 + signal.SIGTERM)
        self.heartbeat.enter(Phase.STEPPING)

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        if self._run:
            self._logged |= {
                name: _number(metrics[name]) for name in metrics if name not in ("step", "time")
            }
            if not self._is_in_step:
                self._write_metrics()

    def unwritten_metrics(self) -> dict[str, float]:
        return dict(self._logged)

    def save(self, write: Write, is_last: bool = False) -> None:
        """Have every rank `write` its part into a folder, and make that this step's checkpoint.

        If the last one fails, the program goes on, since it may yet save its result elsewhere. The
        keeper then fails the run for its `cannot_save` warning.
        """
        self._wants_save = False
        if not (self._run and (saver := self._saver)):
            return
        nccl.check_not_aborted()
        self.heartbeat.enter(Phase.SAVING)
        self._pace = pace = self.pace_so_far()
        at_once = is_last or self.must_stop

        def record() -> None:
            assert self._metrics
            self._metrics.sync()
            self._record(pace)

        self.best = self.peers.broadcast(self.best)
        replaces = self.step == self._saved_step
        is_saved = replaces and not (saver.has_failed() or self._has_changed)
        for pause_s in (0, *_LAST_SAVE_PAUSES_S) if is_last else (0,):
            if not is_saved:
                time.sleep(pause_s)
                is_saved = saver.save(self.step, self.best[1], write, record, at_once, replaces)
        if is_saved:
            self._saved_step, self._has_changed = self.step, False
        elif is_last and self.peers.broadcast(not _keeper_knows_of_failed_save(self._run)):
            raise OSError(saver.failure or "could not write the last checkpoint")
        self._stepping_since = time.monotonic()

    def has_failed_to_save(self) -> bool:
        """Whether the latest try at a checkpoint failed."""
        return self._saver is not None and self._saver.has_failed()

    def mend_metrics(self, row: Mapping[str, float]) -> None:
        """Log the resumed step's values, if rank 0 died before it could."""
        if self._metrics and self._metrics.last_step < self.step:
            self.log(row)

    def _is_vote_requested(self) -> bool:
        """Rank 0 tells the others, who cannot know whether it has scored this step."""
        return self._takes_requests and self.peers.broadcast_flag(self._wants_save)

    def _record(self, pace: Pace) -> None:
        if self._run and self.peers.rank == 0 and (attempt := context.attempt()):
            self._run.save_pace(attempt, pace)

    def _check_start(self, run: RunFolder) -> None:
        if StepController._is_taken:
            raise RuntimeError(
                "a run has one training loop, and a second would resume from the first's "
                "checkpoint; make each fold or stage a run of its own"
            )
        StepController._is_taken = True
        expected = self.peers.broadcast(run.checkpoints.last_step() or self.step)
        if self.peers.any(self.step != expected):
            raise RuntimeError(
                f"the run stands at step {expected}, but not every rank starts there; "
                "have the trainer resume from callback.last_checkpoint()"
            )

    def _note_stop(self, *_: object) -> None:
        self.heartbeat.stop = True

    def _write_metrics(self) -> None:
        self._is_in_step = False
        logged, self._logged = self._logged, {}
        if self._run and (writer := self._metrics) and logged:
            what = f"the metrics of step {self.step}"
            survives(self._run, lambda: writer.write(self.step, logged), what)


def _keeper_knows_of_failed_save(run: RunFolder) -> bool:
    """False with no keeper, or if the disk had no room even for the warning."""
    return bool(attempt := context.attempt()) and run.warnings.has(attempt, "cannot_save")


def _number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)
