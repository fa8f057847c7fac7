"""What the ranks do when their weights turn NaN or infinite, as `restart.on_nan` says."""

import atexit
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Attempt
from hpcseq.worker import context, nccl, warnings
from hpcseq.worker.peers import Peers
from hpcseq.worker.weight_watch import WeightWatch

_NEVER = sys.maxsize
_CULPRIT_EXIT_S = 10


class WeightsDiverged(FloatingPointError):
    """The weights are not finite. The keeper takes the cause `diverged` from this class's name."""


class DivergenceGuard:
    """Has all ranks agree on the step at which the weights diverged, and raise or warn.

    Making one is a collective, and so is `check`.
    """

    def __init__(
        self, peers: Peers, step: int, objects: Iterable[object], before_raise: Callable[[], None]
    ) -> None:
        """`step` is the one that the attempt resumes from, and `objects` hold the weights."""
        self._peers = peers
        self._before_raise = before_raise
        self._run = run = context.run()
        self._policy = context.config().restart.on_nan if run else "ignore"
        self._watch = WeightWatch(objects, are_valid=not run or run.checkpoints.is_finite(step))
        self._observed_step = step
        self._is_known = False  # whether the ranks have agreed on a divergence
        self._replayed: list[Attempt] = []  # that diverged at a step which is still ahead
        if run and self._policy == "rollback":
            self._replayed = peers.broadcast(_diverged_after(step, run) if peers.rank == 0 else [])

    def observe(self, step: int) -> None:
        """Read this rank's weights at a step's end, once. It does not wait for a GPU."""
        if step != self._observed_step:
            self._observed_step = step
            self._watch.observe(step)

    def wants_check(self, step: int) -> bool:
        """Return whether this rank has a reason for all to `check`."""
        if any(_step_of(attempt) < step for attempt in self._replayed):
            return True
        return self._watch.first_step(waits=False) is not None and not self._is_known

    def are_own_weights_finite(self, step: int) -> bool:
        """Return whether this rank's are finite at the step's end. It waits for the GPU."""
        self.observe(step)
        if self._watch.first_step(waits=True) is None:
            return True
        return not self.stops and self._watch.are_finite()

    @property
    def stops(self) -> bool:
        """Whether a divergence ends the attempt."""
        return self._policy != "ignore"

    def check(self, step: int, is_last: bool = False) -> bool:
        """Return whether the weights are finite on all ranks. It waits for the GPU.

        Raises:
            WeightsDiverged: They are not, and that ends the attempt. Every rank raises it.
        """
        self._watch.observe(step)  # code between the steps may have changed them
        own = self._watch.first_step(waits=True)
        first = -self._peers.all_reduce_max(-_NEVER if own is None else -own)[0]
        self._report_passed(min(first, step + is_last))
        if first == _NEVER:
            return True
        nccl.check_not_aborted()  # an aborted collective leaves anything in the gradients
        was_known, self._is_known = self._is_known, True
        if self.stops:
            raise self._prepare_error(first, is_culprit=own == first)
        if not was_known and self._peers.rank == 0:
            reason = "restart.on_nan=ignore" if self._run else "the program has no run folder"
            warnings.report("diverged", f"{_finding(first)}; training goes on, since {reason}")
        return not self._peers.any(not self._watch.are_finite())  # a program may repair them

    def leave_early(self, step: int) -> None:
        """Have the exit warn of weights that are not finite now, where nothing can be raised.

        The loop may have been left by an exception, with the GPU broken or stuck in a collective.
        """
        if not self._is_known:
            with suppress(RuntimeError):
                self._watch.observe(step, finds_new=False)
            atexit.register(self._report_at_exit)

    def release(self) -> None:
        """Let go of the weights, once the training has ended."""
        self._watch.release()

    def _report_at_exit(self) -> None:
        if hasattr(sys, "last_value"):  # an uncaught exception
            return
        with suppress(RuntimeError):
            if (step := self._watch.first_step(waits=True)) is not None:
                warnings.report("diverged", f"{_finding(step)}, and the program left its loop")

    def _prepare_error(self, step: int, is_culprit: bool) -> WeightsDiverged:
        """Return the error to raise, once this rank is ready to end. A collective."""
        assert self._run
        context.heartbeat().step = step  # the keeper records it as the failure's
        self._before_raise()
        culprits = [rank for rank, flag in enumerate(self._peers.gather(is_culprit)) if flag]
        message = ""
        if self._peers.rank == 0:
            self._run.warnings.remove(context.attempt(), "nan_not_repeated")  # now it has
            saved = max(self._run.checkpoints.last_finite_step(), context.step_from_memory())
            kept = f"the last finite checkpoint is that of step {saved}"
            where = _where(culprits, self._peers.size)
            message = f"{_finding(step)}{where}; {kept if saved else 'no finite step is saved'}"
            if self._watch.was_diverged:
                message = f"the weights were NaN already when the loop began, before step {step}"
        message = self._peers.broadcast(message)
        if not is_culprit and context.shared_memory_folder():
            # The first rank to end is blamed, and its end has the keepers kill the others.
            time.sleep(_CULPRIT_EXIT_S)
        return WeightsDiverged(message)

    def _report_passed(self, step: int) -> None:
        """Warn of each replayed attempt that had diverged before this step."""
        for attempt in self._replayed:
            if _step_of(attempt) < step and self._peers.rank == 0:
                warnings.report("nan_not_repeated", _not_repeated(attempt))
        self._replayed = [attempt for attempt in self._replayed if _step_of(attempt) >= step]


def _diverged_after(step: int, run: RunFolder) -> list[Attempt]:
    """Return the attempts that this one replays. A resume may have changed the code or the keys."""
    attempts = run.attempts() if context.attempt() > 1 else []
    return [
        each
        for each in attempts
        if each.submission == attempts[-1].submission
        and each.failure
        and each.failure.cause == "diverged"
        and _step_of(each) >= step
    ]


def _step_of(attempt: Attempt) -> int:
    assert attempt.failure
    return attempt.failure.step or 0


def _finding(step: int) -> str:
    return f"the weights turned NaN or infinite at step {step}"


def _where(culprits: list[int], size: int) -> str:
    first, *others = culprits
    if len(culprits) == size:
        return " on all ranks" if others else ""
    return f" on rank {first} and {len(others)} more" if others else f" on rank {first}"


def _not_repeated(attempt: Attempt) -> str:
    assert attempt.failure
    host = attempt.failure.host
    text = (
        f"attempt {attempt.number} diverged at step {_step_of(attempt)} on {host}, and the replay "
        "got past that step; this points to the hardware, unless the program is not deterministic"
    )
    if others := sorted({rank.host for rank in attempt.ranks} - {host}):
        text += f". A NaN spreads with the gradients, so it may have come from {', '.join(others)}"
    return text
