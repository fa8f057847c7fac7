"""A keeper's part in the flight recorder: asking its rank for dumps, and summing them up."""

import asyncio
import io
import os
import pickle
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec import Struct

from hpcseq.ipc import flight_recorder
from hpcseq.ipc.heartbeat import SharedMemoryFolder
from hpcseq.ipc.rank_end import GroupProgress
from hpcseq.runs.folder import RunFolder
from hpcseq.supervise.clock import AwakeClock

_DUMP_S, _POLL_S = 5, 0.01
_MAX_BYTES = 1 << 26
_MAX_GROUPS, _MAX_NAME = 32, 64


class _Entry(Struct):
    process_group: tuple[str, str]  # its name and description
    collective_seq_id: int
    profiling_name: str  # as in "nccl:all_reduce"
    state: str
    retired: bool
    is_p2p: bool = False


class _Dump(Struct):
    entries: list[_Entry] = []


class _PlainUnpickler(pickle.Unpickler):
    """Loads only numbers, text and containers. It can name no class or function, so runs none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"a dump may not refer to {module}.{name}")


async def request_dumps(scratch: SharedMemoryFolder) -> None:
    """Have the rank dump its recorders, and wait a few seconds at most. Only the worker API can."""
    fifo, clock = flight_recorder.request_fifo(scratch), AwakeClock()
    with suppress(OSError):  # nobody listens
        with os.fdopen(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
            pipe.write(b"?")
        while fifo.exists() and clock.now() < _DUMP_S:
            await asyncio.sleep(_POLL_S)


def progress(run: RunFolder, attempt: int, rank: int) -> list[GroupProgress]:
    """Where the rank stood in each of its groups, by its dumps. Empty if it left none."""
    found = []
    for backend in flight_recorder.BACKENDS:
        groups: dict[str, list[_Entry]] = {}
        for entry in _entries(flight_recorder.dump_file(run, attempt, backend, rank)):
            groups.setdefault(f"{backend} group {entry.process_group[0]}", []).append(entry)
        found += [_summary(name, entries) for name, entries in groups.items()]
    return sorted(found, key=lambda each: not each.operation)[:_MAX_GROUPS]


def _entries(file: Path) -> list[_Entry]:
    with suppress(Exception), file.open("rb") as dump:  # a pickle cut short may raise anything
        plain = _PlainUnpickler(io.BytesIO(dump.read(_MAX_BYTES))).load()
        return msgspec.convert(plain, _Dump).entries
    return []


def _summary(group: str, entries: list[_Entry]) -> GroupProgress:
    entered = max((each.collective_seq_id for each in entries if not each.is_p2p), default=0)
    summary = GroupProgress(group[:_MAX_NAME], entered)
    if first := _first_unfinished(entries):
        summary.operation = first.profiling_name.rpartition(":")[2][:_MAX_NAME] or "a collective"
        summary.number = 0 if first.is_p2p else first.collective_seq_id
    return summary


def _first_unfinished(entries: Iterable[_Entry]) -> _Entry | None:
    """Look only past the last finished one: the parts of a coalesced call are never marked so."""
    first = None
    for entry in entries:
        first = None if entry.retired or entry.state == "completed" else first or entry
    return first
