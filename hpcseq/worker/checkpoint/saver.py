"""Periodic checkpoints: when one is due, and writing it off the training path."""

import shutil
import sys
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder
from hpcseq.worker import context
from hpcseq.worker.peers import Peers
from hpcseq.worker.threads import leave_signals_to_the_main_thread
from hpcseq.worker.warnings import report, warn

# With checkpoint.every=auto, the interval is the longest of:
_MIN_INTERVAL_S = 60
_STALL_FACTOR = 200  # times the stall of the last save, which so takes 0.5% of the run
_WRITE_FACTOR = 10  # times its whole duration, since the disk is shared


class Remainder(NamedTuple):
    """What is left of a rank's part in a checkpoint once training may go on."""

    write: Callable[[], None] = lambda: None
    is_large: bool = False  # a small one is finished at once


Write = Callable[[Path], Remainder | None]


class Saver:
    """Every rank makes the same calls."""

    def __init__(self, run: RunFolder, peers: Peers) -> None:
        self._run, self._peers, self._policy = run, peers, context.config().checkpoint
        self._saved_at, self._stall_s, self._whole_s = time.monotonic(), 0.0, 0.0
        self._thread = futures.ThreadPoolExecutor(1, initializer=leave_signals_to_the_main_thread)
        self._pending: futures.Future[bool] | None = None
        self._has_failed = False
        self.failure = ""  # this rank's latest

    @property
    def interval_s(self) -> float:
        automatic = max(
            _MIN_INTERVAL_S, _STALL_FACTOR * self._stall_s, _WRITE_FACTOR * self._whole_s
        )
        return automatic if self._policy.every_s is None else self._policy.every_s

    def is_planned(self, step: int) -> bool:
        """Whether every rank can tell by itself that this step is to be saved."""
        every_steps = self._policy.every_steps
        return every_steps is not None and step % every_steps == 0

    def is_due(self, step: int) -> bool:
        if self._pending and self._pending.done():
            self.finish()
        if self._policy.every_steps:
            return self.is_planned(step)
        is_idle = self._peers.rank == 0 and not self._pending
        return is_idle and time.monotonic() - self._saved_at >= self.interval_s

    def save(
        self,
        step: int,
        best: int,
        write: Write,
        then: Callable[[], None],
        at_once: bool,
        replaces: bool = False,
    ) -> bool:
        """Have every rank `write` its part, and rank 0 commit it and `then`. False if it failed.

        A failure is recorded as the warning `cannot_save`, until a later save succeeds.
        """
        self.finish()
        began, is_first = time.monotonic(), self._peers.rank == 0
        staging, checkpoints = context.staging_dir(self._run), self._run.checkpoints
        draft, remainder = checkpoints.draft(step, staging), Remainder()

        def prepare() -> None:
            if is_first:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()

        def copy() -> None:
            nonlocal remainder
            files.refresh(draft)  # rank 0 made it
            remainder = write(draft) or remainder

        def prune() -> None:
            checkpoints.prune(self._policy.keep, best, staging)

        def commit() -> None:
            remainder.write()
            if is_first:
                then()
                if replaces or not checkpoints.has(step):  # a survivor may have been quicker
                    checkpoints.commit(step, staging, best, replaces)
                if self._run.warnings.has(context.attempt(), "cannot_save"):
                    self._run.warnings.remove(context.attempt(), "cannot_save")
                if error := _failure_of(self._run, prune):
                    warn(f"could not remove an old checkpoint: {error}")
            self._whole_s = context.heartbeat().save_s = time.monotonic() - began

        def succeeds(stage: Callable[[], None]) -> bool:
            if error := _failure_of(self._run, stage):
                shutil.rmtree(draft, ignore_errors=True)  # first, to make room for the warning
                self.failure = f"could not write the checkpoint of step {step}: {error}"
                report("cannot_save", self.failure)
            return not error

        has_failed = any(self._peers.any(not succeeds(stage)) for stage in (prepare, copy))
        if not has_failed and self._peers.any(remainder.is_large) and not at_once:
            self._pending = self._thread.submit(succeeds, commit)
        elif not has_failed:
            has_failed = self._peers.any(not succeeds(commit))
        self._has_failed, self._saved_at = has_failed, time.monotonic()
        self._stall_s = self._saved_at - began
        return not has_failed

    def finish(self) -> None:
        """Wait for the checkpoint that is being written, if any."""
        if pending := self._pending:
            self._has_failed = not pending.result()
            self._pending = None

    def has_failed(self) -> bool:
        """Whether the latest save failed, at once or in the background. Waits for its end."""
        self.finish()
        return self._peers.any(self._has_failed)


def survives(run: RunFolder, write: Callable[[], None], what: str) -> None:
    """A full disk may clear, and the state in memory is the newest there is: warn, and train on."""
    if error := _failure_of(run, write):
        warn(f"could not write {what}: {error}")


def _failure_of(run: RunFolder, write: Callable[[], None]) -> OSError | None:
    try:
        write()
    except OSError as error:
        if not files.exists(context.staging_dir(run)):
            sys.exit("hpcseq: a later attempt has taken this run over")
        return error
    return None
