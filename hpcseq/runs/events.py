"""Writes `attempts/N/events.jsonl`: what the coordinator saw and decided, a JSON object a line.

It is for a maintainer, when hpcseq itself misbehaves. No code reads it, so it gives way to
everything else: a line that cannot be written is dropped.
"""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby, islice
from typing import NamedTuple

import msgspec

from hpcseq.errors import UsageError
from hpcseq.runs import unwritable
from hpcseq.runs.folder import RunFolder

_MAX_TEXT = 200  # characters of one value
_MAX_ITEMS = 8  # of one list or table
# The rendezvous secret, and fields whose bulk is in the record or in a rank's log anyway.
_LEFT_OUT = frozenset({"secret", "record", "log", "stack", "output", "groups"})
_PAUSE_S = 0.1  # between writes, so that a burst from many keepers takes only a few
_FLUSH_S = 2


class _Line(NamedTuple):
    attempt: int
    time: float
    event: str
    fields: dict[str, object]


class EventLog:
    """Appends to the events of a run's attempts. It may be used from any thread.

    Only `flush` ever waits, and nothing raises. A thread does the writing, and exists only while
    there are lines to write, so healthy steps cost nothing and a stalled file server blocks nobody.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._attempt = 0  # none yet
        self._lock = threading.Lock()
        self._early: list[_Line] = []  # from before the first attempt
        self._pending: list[_Line] = []
        self._writer: threading.Thread | None = None
        self._is_urgent = threading.Event()
        self._created: set[int] = set()  # attempts whose file has been opened
        self._abandoned: set[int] = set()  # attempts whose file has met a full disk

    def begin_attempt(self, number: int, allocation: str) -> None:
        """Send lines to this attempt from now on. The first also gets those from before it."""
        with self._lock:
            self._attempt = number
            self._pending += [line._replace(attempt=number) for line in self._early]
            self._early = []
        self.add("began", allocation=allocation)

    def add(self, event: str, attempt: int | None = None, **fields: object) -> None:
        """Log an event of the current attempt, or of another. Fields that are None are left out.

        The values are read later, in another thread, so they must not be changed afterwards.
        """
        with self._lock:
            line = _Line(attempt or self._attempt, time.time(), event, fields)
            if not line.attempt:
                self._early.append(line)
                return
            self._pending.append(line)
            if not self._writer:
                # A daemon, so that a stalled file server cannot keep the process from exiting.
                writer = threading.Thread(target=self._write_pending, name="events", daemon=True)
                with suppress(RuntimeError):  # the user may be out of processes
                    writer.start()
                    self._writer = writer

    def add_message(self, event: str, message: msgspec.Struct, rank: int | None = None) -> None:
        """Log a report, an order or an answer, under its class's name and with its fields."""
        fields = msgspec.structs.asdict(message)
        if rank is not None:
            fields["rank"] = rank
        self.add(event, None, type=type(message).__name__, **fields)

    def flush(self) -> None:
        """Wait a short while for the lines to be written. Call it before the process exits."""
        self._is_urgent.set()
        if writer := self._writer:
            writer.join(_FLUSH_S)

    def _write_pending(self) -> None:
        while lines := self._take_pending():
            for attempt, its_lines in groupby(lines, key=lambda line: line.attempt):
                self._append(attempt, b"".join(map(_encode, its_lines)))
            self._is_urgent.wait(_PAUSE_S)

    def _take_pending(self) -> list[_Line]:
        with self._lock:
            lines, self._pending = self._pending, []
            if not lines:
                self._writer = None
            return lines

    def _append(self, attempt: int, content: bytes) -> None:
        if attempt in self._abandoned:
            return
        try:
            self._append_if_ours(attempt, content)
        except UsageError:  # the run's records are damaged, so it is not known whose it is
            pass
        except OSError as error:
            # Closing an attempt frees a reserve for its record, which later lines must not take.
            if error.errno in unwritable.FULL:
                self._abandoned.add(attempt)

    def _append_if_ours(self, attempt: int, content: bytes) -> None:
        path = self._run.events_file(attempt)
        # Only once: to bring the file back could foil a deletion of the run that is under way.
        create = 0 if attempt in self._created else os.O_CREAT
        # The folder is opened before the claim is checked, so it cannot be that of a newer run.
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if self._run.is_lost() or not self._run.free_mb():
                return
            file = os.open(path.name, os.O_WRONLY | os.O_APPEND | create, 0o666, dir_fd=folder)
        finally:
            os.close(folder)
        self._created.add(attempt)
        # Not kept open: NFS sends the lines at the close, and an open file hinders a deletion.
        with os.fdopen(file, "ab") as output:
            output.write(content)


def _encode(line: _Line) -> bytes:
    head = {"time": round(line.time, 3), "event": line.event}
    return msgspec.json.encode(head | _brief_fields(line.fields)) + b"\n"


def _brief_fields(fields: Mapping[str, object]) -> dict[str, object]:
    return {
        name: _brief(value)
        for name, value in fields.items()
        if name not in _LEFT_OUT and value not in (None, "", [], {})
    }


def _brief(value: object) -> object:
    """Return a value for JSON, with long texts and lists cut short."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, msgspec.Struct):
        return _brief_fields(msgspec.structs.asdict(value))
    if isinstance(value, dict):
        return _brief_fields(dict(islice(value.items(), _MAX_ITEMS)))
    if isinstance(value, list | tuple):
        return [_brief(item) for item in value[:_MAX_ITEMS]]
    # A path may hold bytes that are not UTF-8.
    return str(value)[:_MAX_TEXT].encode(errors="replace").decode()
