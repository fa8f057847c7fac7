"""The lines of all watched runs, kept current by reading only what may have changed."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from hpcseq.console import escaped
from hpcseq.display import table
from hpcseq.errors import UsageError
from hpcseq.monitor import filters, lookup, overview
from hpcseq.monitor.overview import Overview
from hpcseq.monitor.status import Observer, Status
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root

_ENDED_CHECKED_AT_ONCE = 100


class Line(NamedTuple):
    overview: Overview
    cells: tuple[str, ...]


@dataclass(frozen=True)
class View:
    lines: list[Line]
    widths: list[int]  # of each column's longest cell
    summary: list[str]
    complaint: str | None


class Board:
    def __init__(self, root: Root, names: Sequence[str]) -> None:
        self._root, self._names = root, names
        self._observer = Observer(skips_damaged=True)
        self._folders: list[RunFolder] | None = None
        self._runs: dict[
            RunFolder, RunFolder
        ] = {}  # each to its first object, which has read its identity
        self._lines: dict[RunFolder, Line] = {}
        self._turns: deque[RunFolder] = deque()
        self._view: View | None = None

    def look(self, selected: RunFolder | None = None) -> View:
        before = dict(self._lines)
        self._list_runs()
        for run in filter(self._was_submitted_again, self._next_in_turn(selected)):
            self._runs[run] = RunFolder(run.dir)  # after --fresh it has another identity
            del self._lines[run]
        self._read([run for run in self._runs.values() if not self._has_ended(run)])
        complaint = self._observer.complaint
        if not self._view or before != self._lines or complaint != self._view.complaint:
            lines = [self._lines[run] for run in self._runs if run in self._lines]
            columns = zip(*(line.cells for line in lines), strict=True)
            widths = [max(map(len, column)) for column in columns]
            self._view = View(lines, widths, self._summary(lines), complaint)
        return self._view

    def _list_runs(self) -> None:
        if (folders := self._root.folders()) == self._folders:
            return
        try:
            runs = lookup.select(self._root, self._names)
        except UsageError:  # a named run has been removed, and the others are still of interest
            runs = [run for run in self._runs if run.exists]
        self._folders, self._runs = folders, {run: self._runs.get(run, run) for run in runs}
        self._lines = {run: line for run, line in self._lines.items() if run in self._runs}

    def _has_ended(self, run: RunFolder) -> bool:
        return run in self._lines and not self._lines[run].overview.status.is_live

    def _next_in_turn(self, selected: RunFolder | None) -> set[RunFolder]:
        """A few ended runs, since any may be resumed from elsewhere."""
        self._turns = self._turns or deque(self._runs)
        runs = {self._turns.pop() for _ in range(min(len(self._turns), _ENDED_CHECKED_AT_ONCE))}
        return {run for run in (*runs, selected) if run and self._has_ended(run)}

    def _was_submitted_again(self, run: RunFolder) -> bool:
        # Not a job for the observer, which forgets how a job ended once it is no longer asked.
        with suppress(UsageError, OSError):
            return run.submission() != self._lines[run].overview.status.submission
        return False

    def _read(self, runs: Sequence[RunFolder]) -> None:
        statuses = {status.run: status for status in self._observer.look(runs)}
        known = {run: self._lines.pop(run) for run in runs if run in self._lines}
        # A new run may change which keys set the others of its name apart.
        named = [status for status in statuses.values() if _has_identity(status)]
        grown = {status.run.identity.name for status in named if status.run not in known}
        ended = [line.overview.status for line in self._lines.values()]
        for each in overview.of(named + [s for s in ended if s.run.identity.name in grown]):
            if each.run.identity.name not in grown:
                each = replace(each, differing=known[each.run].overview.differing)
            self._lines[each.run] = Line(each, table.cells(each))

    def _summary(self, lines: Sequence[Line]) -> list[str]:
        if not lines:
            return [escaped(f"no runs in {self._root.dir} yet; start one with `hpcseq run`")]
        return list(table.summary([line.overview for line in lines]))


def matching(lines: list[Line], word: str) -> list[Line]:
    """The word is a test, as for `status --where`, or else text to look for."""
    try:
        found = filters.matching([line.overview for line in lines], [filters.Condition.of(word)])
    except UsageError:
        return [line for line in lines if word.lower() in " ".join(line.cells).lower()]
    runs = {each.run for each in found}
    return [line for line in lines if line.overview.run in runs]


def _has_identity(status: Status) -> bool:
    with suppress(UsageError):
        return bool(status.run.identity)
    return False
