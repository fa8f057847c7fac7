"""Times each step, and in it the waits for data and for the other ranks.

The results go into the heartbeat page. docs/slow-ranks.md explains what is made of them.
"""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

from hpcseq.diagnosis import slow_ranks
from hpcseq.ipc.step_times import KEPT_WINDOWS, SharedStepTimes
from hpcseq.worker import collective_hooks, device_clock, weight_watch

Item = TypeVar("Item")
Span = tuple[Any, Any]  # two marks of a clock
_WINDOW_STEPS = 8  # at least
# Windows grow with the attempt's age, so that a long run takes a longer delay to be steady.
_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 0.5, 10
_MAX_SPANS = 10_000  # of a step, which may hold an evaluation of any length
_END: Any = object()


class Stopwatch:
    """Notes the spans during which it is entered. Entering it again meanwhile changes nothing."""

    def __init__(self, clock: device_clock.Clock) -> None:
        self._clock = clock
        self._spans: list[Span] = []
        self._depth = 0
        self._start: Any = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._start = self._clock.mark() if len(self._spans) < _MAX_SPANS else None

    def __exit__(self, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0:
            start, self._start = self._start, None
            if start is not None and (end := self._clock.mark()) is not None:
                self._spans.append((start, end))

    def take(self) -> list[Span]:
        """Return the spans so far, and start afresh. An exception may have left one open."""
        spans, self._spans, self._depth, self._start = self._spans, [], 0, None
        return spans


class _MarkedStep(NamedTuple):
    whole: Span
    collectives: list[Span]
    data: list[Span]


class _WindowEnd(NamedTuple):
    number: int
    is_valid: bool


class StepTimer:
    """Times the steps of one loop. A step lasts from one `end_step` or `restart` to the next.

    The first step is left out, since it holds the start-up and a resume's replay of batches.
    """

    running: "StepTimer | None" = None

    def __init__(self, shared: SharedStepTimes, objects: Iterable[object], has_peers: bool) -> None:
        """Start timing. `objects` hold the parameters."""
        parameters = weight_watch.parameters_of(objects)
        self._shared = shared
        self._clock = clock = device_clock.of(parameters)
        self.data, self._collectives = Stopwatch(clock), Stopwatch(clock)
        self._start: Any = None  # of this step, or None if it is left out
        self._has_stepped = False
        self._unread: deque[_MarkedStep | _WindowEnd] = deque()  # a GPU has yet to get there

        self._has_windows = False
        self._began_at = self._window_began_at = time.monotonic()
        self._window_number, self._window_steps, self._is_window_valid = 1, 0, True
        self._steps: list[slow_ranks.Step] = []  # that have been read, of the oldest open window
        self.hooks = ExitStack()  # what `close` undoes
        if has_peers and not _must_keep_overlap(clock):
            with suppress(AttributeError, RuntimeError, TypeError):  # torch's internals have moved
                self.hooks.push(collective_hooks.install(self._collectives, parameters))
                self._has_windows = True
        StepTimer.running = self

    def reading(self, batches: Iterator[Item]) -> Iterator[Item]:
        """Yield the batches, and count the wait for each as a wait for data."""
        while True:
            with self.data:
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def end_step(self, ends_window: bool) -> None:
        """End a step and begin the next. All ranks must agree on `ends_window`."""
        end = self._clock.mark()
        step = _MarkedStep((self._start, end), self._collectives.take(), self.data.take())
        if self._start is not None and end is not None:
            self._unread.append(step)
        self._start, self._has_stepped = end, True
        self._window_steps += 1
        if ends_window:
            self._unread.append(_WindowEnd(self._window_number, self._is_window_valid))
            self._window_number, self._window_steps = self._window_number + 1, 0
            self._window_began_at, self._is_window_valid = time.monotonic(), True
        if end is not None:  # no event may be queried while a CUDA graph is captured
            self._read_passed_steps()

    def restart(self) -> None:
        """Begin the step anew, after what is no part of it, such as a save or an evaluation."""
        self._collectives.take()
        self.data.take()
        if self._has_stepped:
            self._start = self._clock.mark()

    def skip_step(self) -> None:
        """Leave this step out, since it holds a save or an evaluation."""
        self._start = None

    def skip_window(self) -> None:
        """Compare no ranks by this window, since a save in the background slows this one."""
        self._is_window_valid = False

    def is_window_full(self) -> bool:
        if not self._has_windows or self._window_steps < _WINDOW_STEPS:
            return False
        now = time.monotonic()
        length_s = min((now - self._began_at) / KEPT_WINDOWS, _LONGEST_WINDOW_S)
        return now - self._window_began_at >= max(length_s, _SHORTEST_WINDOW_S)

    def close(self) -> None:
        """Stop timing, and remove the hooks."""
        self.hooks.close()
        StepTimer.running = None
        self._read_passed_steps()

    def _read_passed_steps(self) -> None:
        while self._unread:
            entry = self._unread[0]
            if isinstance(entry, _WindowEnd):
                steps, self._steps = self._steps, []
                if entry.is_valid and len(steps) >= slow_ranks.MIN_STEPS:
                    self._shared.add_window(slow_ranks.summarize(entry.number, steps))
            else:
                with suppress(RuntimeError):  # a CUDA error, for the program's own call to raise
                    if not self._has_passed(entry):
                        return
                    self._add(entry)
            self._unread.popleft()

    def _has_passed(self, step: _MarkedStep) -> bool:
        spans = (step.whole, *step.collectives, *step.data)  # which may be in different streams
        return all(self._clock.has_passed(mark) for span in spans for mark in span)

    def _add(self, marked: _MarkedStep) -> None:
        step = slow_ranks.Step(
            self._clock.seconds(*marked.whole),
            sum(self._clock.seconds(*span) for span in marked.collectives),
            sum(self._clock.seconds(*span) for span in marked.data),
        )
        self._shared.steps_s += step.seconds
        self._shared.data_s += step.data_s
        self._shared.knows_data |= bool(marked.data)
        if self._has_windows and step.seconds > 0:
            self._steps.append(step)


def reading_data() -> AbstractContextManager[None]:
    """Count a block as a wait for data, in a step that fetches its own."""
    return StepTimer.running.data if StepTimer.running else nullcontext()


def _must_keep_overlap(clock: device_clock.Clock) -> bool:
    """Return whether all streams share one queue, so that timing them would serialise them."""
    is_gpu = isinstance(clock, device_clock.CudaClock)
    return is_gpu and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
