"""When a checkpoint is due, and the path that every save takes but a just-in-time one.

1. Rank 0 creates a draft folder inside the attempt's staging folder.
2. Every rank stages its part: its `Writer` copies whatever the next step would change.
3. Every rank writes and hashes its part, in a background thread if the state is large.
4. Rank 0 commits the draft by an atomic rename, and prunes old checkpoints.

After each stage on the main thread, the ranks agree on whether any of them has failed.
"""

import shutil
import time
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hpcseq.runs import files
from hpcseq.runs.block_sums import Sums
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Pace
from hpcseq.worker import context
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import Best, ProgressLog
from hpcseq.worker.threads import leave_signals_to_the_main_thread
from hpcseq.worker.warnings import report, warn

# With checkpoint.every=auto, the interval is the longest of:
_MIN_INTERVAL_S = 60
_STALL_FACTOR = 200  # times the stall of the last save, which so takes 0.5% of the run
_WRITE_FACTOR = 10  # times its whole duration, since the disk is shared

_LAST_SAVE_PAUSES_S = (1, 2, 4)  # between tries, for a file server that is away for a moment
_EMERGENCY_POLL_S = 0.1


class Staged(Protocol):
    """A rank's part of a checkpoint, taken from the training and still to be written."""

    is_large: bool  # if it is on some rank, all write in the background

    def write(self) -> Sums:
        """Write it into the draft. On rank 0, return the files' sums once all parts are there."""

    def is_stranded(self) -> bool:
        """Return whether `write` has waited so long for other ranks that they may be lost."""


class Writer(Protocol):
    """Puts a trainer's state into a checkpoint. `Loop` and each library's callback have one."""

    def stage(self, draft: Path, best: Best) -> Staged:
        """Take this rank's state, and return what is left to write into `draft`.

        Every rank calls it on its main thread, so it may use collectives. An OSError fails only
        this save.
        """


@dataclass(frozen=True)
class SaveRequest:
    """What to save, and how urgently. The ranks agree on all but the pace."""

    step: int
    best: Best
    pace: Pace
    is_last: bool = False  # of the run, so a failed save is tried again
    is_stopping: bool = False  # the ranks exit next, so nothing is left to the background
    is_finite: bool = True  # whether the weights are, on all ranks


@dataclass
class _Draft:
    """One try at a checkpoint."""

    request: SaveRequest
    staging: Path
    dir: Path
    replaces: bool  # whether the step has a checkpoint already
    began_at: float
    staged: Staged | None = None


class Saver:
    """Saves a run's checkpoints, one at a time. Every rank has one, and makes the same calls."""

    def __init__(self, run: RunFolder, peers: Peers, progress: ProgressLog, step: int) -> None:
        """`step` is the one that the attempt resumes from, or 0."""
        self._run = run
        self._peers = peers
        self._progress = progress
        self._policy = context.config().checkpoint
        self._thread = futures.ThreadPoolExecutor(1, initializer=leave_signals_to_the_main_thread)
        self._pending: futures.Future[bool] | None = None
        self._pending_part: Staged | None = None
        self._saved_step = step
        self._is_outdated = False  # whether the state has changed since that step was saved
        # Of the latest try:
        self._saved_at = time.monotonic()
        self._stall_s = 0.0  # how long training stood still
        self._duration_s = 0.0  # with the write in the background
        self._has_failed = False
        self._failure = ""  # this rank's latest error message

    # When to save

    def is_planned(self, step: int) -> bool:
        """Return whether `every` or `keep_every` names this step. Each rank can tell by itself."""
        intervals = (self._policy.every_steps, self._policy.keep_every)
        return any(every and step % every == 0 for every in intervals)

    def is_due(self, step: int) -> bool:
        """Return whether a periodic checkpoint is due. Only rank 0 goes by the clock."""
        if self.is_planned(step):
            return True
        if self._policy.every_steps or self._peers.rank != 0 or self._pending:
            return False
        return time.monotonic() - self._saved_at >= self._interval_s()

    def mark_outdated(self) -> None:
        """Have the next `save` write, even if its step is saved already."""
        self._is_outdated = True

    def _interval_s(self) -> float:
        if self._policy.every_s is not None:
            return self._policy.every_s
        return max(_MIN_INTERVAL_S, _STALL_FACTOR * self._stall_s, _WRITE_FACTOR * self._duration_s)

    # Saving

    def save(self, writer: Writer, request: SaveRequest) -> None:
        """Save a step, unless its checkpoint is up to date. It may still be writing on return.

        A failure does not raise. It is recorded as the warning `cannot_save`, until a later save
        succeeds. Even after the last save has failed the program continues, since it may yet save
        its result elsewhere, and the keeper then fails the run for that warning. Only where no
        keeper will see the warning does a failed last save raise OSError.
        """
        if request.step == self._saved_step and self.confirm() and not self._is_outdated:
            return
        is_saved = self._try_to_save(writer, request)
        if request.is_last:
            for pause_s in _LAST_SAVE_PAUSES_S:
                if not is_saved:
                    time.sleep(pause_s)
                    is_saved = self._try_to_save(writer, request)
        if is_saved:
            self._saved_step, self._is_outdated = request.step, False
        elif request.is_last and not self._peers.broadcast(self._keeper_knows_of_failure()):
            raise OSError(self._failure or "could not write the last checkpoint")

    def _try_to_save(self, writer: Writer, request: SaveRequest) -> bool:
        """Return False, on every rank, if one has failed before the background thread took over."""
        self.wait()
        began_at = time.monotonic()
        staging = context.staging_dir(self._run)
        folder = self._run.checkpoints.draft(request.step, staging)
        draft = _Draft(request, staging, folder, request.step == self._saved_step, began_at)

        succeeded = self._on_all(self._create(draft)) and self._on_all(self._stage(draft, writer))
        if succeeded:
            is_large = self._peers.any(draft.staged is not None and draft.staged.is_large)
            if is_large and not (request.is_last or request.is_stopping):
                self._pending_part = draft.staged
                self._pending = self._thread.submit(self._write_and_commit, draft)
            else:
                succeeded = self._on_all(self._write_and_commit(draft))

        self._has_failed, self._saved_at = not succeeded, time.monotonic()
        self._stall_s = self._saved_at - began_at
        return succeeded

    def _create(self, draft: _Draft) -> bool:
        if self._peers.rank != 0:
            return True
        try:
            shutil.rmtree(draft.dir, ignore_errors=True)
            draft.dir.mkdir()
        except OSError as error:
            self._abandon(draft, error)
            return False
        return True

    def _stage(self, draft: _Draft, writer: Writer) -> bool:
        try:
            files.refresh(draft.dir)  # rank 0 made it, maybe on another host
            draft.staged = writer.stage(draft.dir, draft.request.best)
        except OSError as error:
            self._abandon(draft, error)
            return False
        return True

    def _write_and_commit(self, draft: _Draft) -> bool:
        try:
            assert draft.staged
            sums = draft.staged.write()
            if self._peers.rank == 0:
                self._commit(draft, sums)
                self._prune(draft)
        except OSError as error:
            self._abandon(draft, error)
            return False
        self._duration_s = context.heartbeat().save_s = time.monotonic() - draft.began_at
        return True

    def _commit(self, draft: _Draft, sums: Sums) -> None:
        request, checkpoints = draft.request, self._run.checkpoints
        if context.attempt() and self._run.is_fenced(context.attempt()):
            files.revoke_folder(draft.staging)  # a library's `makedirs` may have brought it back
        self._progress.persist(request.pace)
        step, is_finite = request.step, request.is_finite
        may_replace = draft.replaces and (is_finite or not checkpoints.is_finite(step))
        # A just-in-time checkpoint of this step may have been quicker.
        if may_replace or not checkpoints.has(step):
            best = request.best.step
            checkpoints.commit(step, draft.staging, best, draft.replaces, is_finite, sums)
        if self._run.warnings.has(context.attempt(), "cannot_save"):
            self._run.warnings.remove(context.attempt(), "cannot_save")

    def _prune(self, draft: _Draft) -> None:
        policy, best = self._policy, draft.request.best.step
        try:
            self._run.checkpoints.prune(policy.keep, best, draft.staging, policy.keep_every)
        except OSError as error:
            context.exit_if_superseded(self._run)
            warn(f"could not remove an old checkpoint: {error}")

    def _abandon(self, draft: _Draft, error: OSError) -> None:
        """Give up this try and warn: a full disk may clear, and the state in memory is intact."""
        context.exit_if_superseded(self._run)
        shutil.rmtree(draft.dir, ignore_errors=True)  # first, to make room for the warning
        self._failure = f"could not write the checkpoint of step {draft.request.step}: {error}"
        report("cannot_save", self._failure)

    def _on_all(self, succeeded: bool) -> bool:
        """Return whether a stage has succeeded on every rank. A collective, and so a barrier."""
        return not self._peers.any(not succeeded)

    def _keeper_knows_of_failure(self) -> bool:
        """Return False with no keeper, or if the disk had no room even for the warning."""
        attempt = context.attempt()
        return attempt > 0 and self._run.warnings.has(attempt, "cannot_save")

    # The write in the background

    @property
    def is_writing(self) -> bool:
        """Whether there is a background write whose end `poll` has not yet seen."""
        return self._pending is not None

    def poll(self) -> None:
        """Take the result of the background write, if it has ended."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the background write, if there is one."""
        if pending := self._pending:
            self._has_failed = not pending.result()
            self._pending = self._pending_part = None

    def wait_in_emergency(self) -> None:
        """Wait for the background write, unless it waits for a rank that seems to be lost.

        It does not raise. A write that needed a dead rank has failed, and published nothing.
        """
        pending, part = self._pending, self._pending_part
        while pending and part and not part.is_stranded():
            if futures.wait([pending], _EMERGENCY_POLL_S).done:
                return

    def confirm(self) -> bool:
        """Wait for the latest save, and return whether it succeeded on every rank. A collective."""
        self.wait()
        return self._on_all(not self._has_failed)
