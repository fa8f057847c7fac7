"""Warnings: problems that a run's owner should know of, although they ended no attempt.

Any process of the run may record one, and `status` and `why` show it.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from hpcseq.runs import files

Kind = Literal[
    "not_exact",
    "cannot_save",
    "cannot_resume",
    "starts_over",
    "foreign_checkpoint",
    "bad_exit",
    "ignored_failure",
    "stray_files",
    "spare_nodes",
    "metrics",
    "tracker",
    "end_hook",
    "checkpoint_hook",
    "diverged",
    "nan_not_repeated",
    "early_stop",
    "no_step",
    "saved_settings",
    "not_durable",
    "step_lost",
]

_HEADINGS: dict[str, str] = {
    "not_exact": "not exact",
    "cannot_save": "cannot save",
    "cannot_resume": "cannot resume",
    "starts_over": "seems to start over",
    "foreign_checkpoint": "may have resumed another run",
    "bad_exit": "failed on its way out",
    "ignored_failure": "its script ignored a failure",
    "stray_files": "wrote into its code snapshot",
    "spare_nodes": "spare nodes",
    "metrics": "cannot read its metrics",
    "tracker": "tracker",
    "end_hook": "hooks.on_end",
    "checkpoint_hook": "hooks.on_checkpoint",
    "diverged": "diverged",
    "nan_not_repeated": "a NaN did not repeat",
    "early_stop": "cannot stop early",
    "no_step": "trained nothing",
    "saved_settings": "kept its parent's settings",
    "not_durable": "only in memory",
    "step_lost": "lost its last step",
}
_MAX_BYTES = 2000


class RunWarning(NamedTuple):
    """One recorded warning."""

    attempt: int  # the number of the attempt that it is about
    kind: str  # a `Kind`, or one that a later release added
    detail: str  # empty if the disk had no room for it

    @property
    def heading(self) -> str:
        return _HEADINGS.get(self.kind, self.kind)  # a later release may have more kinds

    @property
    def text(self) -> str:
        return f"{self.heading}: {self.detail}" if self.detail else self.heading


@dataclass(frozen=True)
class Warnings:
    """A run's warnings, stored as one file for each attempt and kind.

    The file's name alone carries the warning, so recording one works on a full disk.
    """

    dir: Path

    def add(self, attempt: int, kind: Kind, detail: str) -> RunWarning:
        """Record a warning, replacing the attempt's earlier one of that kind. Never raises."""
        path = self.file(attempt, kind)
        with suppress(OSError):
            self.dir.mkdir(exist_ok=True)
            path.touch()
        files.write_best_effort(path, detail.encode(errors="replace")[:_MAX_BYTES])
        return RunWarning(attempt, kind, detail)

    def remove(self, attempt: int, kind: Kind) -> None:
        with suppress(OSError):
            self.file(attempt, kind).unlink()

    def has(self, attempt: int, kind: Kind) -> bool:
        return files.exists(self.file(attempt, kind))

    def read(self) -> list[RunWarning]:
        """Return every warning, in the order of their attempts."""
        files.refresh(self.dir)
        found = []
        for path in self.dir.glob("[0-9]*-*"):
            attempt, _, kind = path.name.partition("-")
            with suppress(OSError, ValueError):  # it may just have been removed
                detail = files.read_bytes(path).decode(errors="replace")
                found.append(RunWarning(int(attempt), kind, detail))
        return sorted(found)

    def file(self, attempt: int, kind: Kind) -> Path:
        return self.dir / f"{attempt}-{kind}"
