"""What has happened to a run since the last look, as lines of text."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress

from hpcseq.display import explain, output
from hpcseq.monitor.status import Status
from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.metrics import MetricsReader
from hpcseq.runs.records import Attempt

_LINE_EVERY_S = 10
_MAX_ECHO_BYTES = 1 << 18  # at one look


class EventFeed:
    """Tells each thing that happens to a run from now on, once."""

    def __init__(self, run: RunFolder, with_output: bool) -> None:
        self.metrics = MetricsReader(run.metrics_file)
        self._run, self._with_output = run, with_output
        self._attempt = 0  # the one to tell of next
        self._log_offset = 0
        self._began = time.time()
        self._has_begun = False
        self._state = ""
        self._stepped_at = time.monotonic()

    def new_lines(self, status: Status, with_steps: bool) -> Iterator[str]:
        self._attempt = self._attempt or self._first_attempt(status)
        # A local run that has a free machine is queued for too short a time to mention.
        is_brief = status.job_id is None and time.monotonic() - self._stepped_at < 3
        if status.state == "queued" and not is_brief:
            yield from self._queued(status)
        while status.attempt and self._attempt <= status.attempt.number:
            attempt = self._run.attempt(self._attempt)
            yield from self._told_of(attempt)
            if not attempt.decision:
                break
            self._attempt, self._log_offset, self._has_begun = self._attempt + 1, 0, False
            self._stepped_at = time.monotonic()
        has_stepped = status.state == "running" and self.metrics.catch_up()
        is_due = time.monotonic() - self._stepped_at > _LINE_EVERY_S
        if has_stepped and is_due and with_steps and not self._with_output:
            self._stepped_at = time.monotonic()
            latest = output.metrics_text(self.metrics.latest.values)
            yield self._line(f"step {self.metrics.latest.step}  {latest}")

    def _queued(self, status: Status) -> Iterator[str]:
        text = f"queued as job {status.job_id}" if status.job_id else "queued"
        text += (
            f" ({status.waiting_for})" if status.waiting_for else " for cores" * (not status.job_id)
        )
        if text != self._state:
            self._state = text
            yield self._line(text)

    def _told_of(self, attempt: Attempt) -> Iterator[str]:
        if attempt.ranks and not self._has_begun:
            self._has_begun, self._state = True, ""
            hosts = sorted({rank.host for rank in attempt.ranks})
            where = ", ".join(hosts) if len(hosts) <= 4 else f"{len(hosts)} nodes"
            ranks = output.counted(len(attempt.ranks), "rank")
            yield self._line(f"attempt {attempt.number} started, {ranks} on {where}")
            if not self._with_output:  # a rank's log begins with its node's warnings
                findings = (found for node in attempt.findings.values() for found in node)
                warnings = {found.text for found in findings if found.level == "warning"}
                yield from (self._line(f"warning: {text}") for text in sorted(warnings))
        if self._with_output and self._has_begun:
            yield self._new_output(to_the_end=attempt.decision is not None)
        if attempt.failure and attempt.decision:
            yield self._line(explain.headline(attempt.number, attempt.failure, attempt.decision))

    def _first_attempt(self, status: Status) -> int:
        """The first of this submission that had not ended when this story began."""
        submission = status.submission.number if status.submission else 0
        past = [
            attempt.number
            for attempt in self._run.attempts()
            if attempt.submission < submission or (attempt.ended or math.inf) < self._began
        ]
        return max(past, default=0) + 1

    def _line(self, text: str) -> str:
        return f"[{self._run.id}] {output.printable(text)}\n"

    def _new_output(self, to_the_end: bool) -> str:
        path = self._run.log_file(self._attempt, 0)
        with suppress(FileNotFoundError), files.open_to_read(path) as log:
            size = log.seek(0, os.SEEK_END)
            start = log.seek(max(self._log_offset, size - _MAX_ECHO_BYTES))
            gap = self._line("... see `hpcseq logs` for all of it") * (start > self._log_offset)
            new = log.read(size - start)
            if not to_the_end and not gap:
                new = new[: max(new.rfind(b"\n"), new.rfind(b"\r")) + 1]
            self._log_offset = start + len(new)
            text = new.decode(errors="replace")
            return gap + text + "\n" * (text[-1:] not in "\r\n")
        return ""
