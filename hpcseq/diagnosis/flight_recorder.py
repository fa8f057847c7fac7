"""Reading the dumps of torch's flight recorder, to find the rank that missed a collective.

Each keeper sums up its rank's dumps with `progress`, and the coordinator compares them in `align`.
"""

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec
from msgspec import Struct

from hpcseq.ipc.flight_recorder import BACKENDS, dump_file
from hpcseq.ipc.rank_end import GroupProgress
from hpcseq.runs.folder import RunFolder

_MAX_BYTES = 1 << 26
_MAX_GROUPS, _MAX_NAME = 32, 64  # a summary must fit into one message


class _Entry(Struct):
    """One call of a collective, as torch records it."""

    process_group: tuple[str, str]  # its name and description
    collective_seq_id: int
    profiling_name: str  # as in "nccl:all_reduce"
    state: str
    retired: bool
    is_p2p: bool = False


class _Dump(Struct):
    entries: list[_Entry] = []


class _PlainUnpickler(pickle.Unpickler):
    """Loads only numbers, text and containers, so that a dump can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"a dump may not refer to {module}.{name}")


def progress(run: RunFolder, attempt: int, rank: int) -> list[GroupProgress]:
    """Return how far the rank got in each process group, or nothing if it left no dump."""
    found = []
    for backend in BACKENDS:
        groups: dict[str, list[_Entry]] = {}
        for entry in _read_entries(dump_file(run, attempt, backend, rank)):
            groups.setdefault(f"{backend} group {entry.process_group[0]}", []).append(entry)
        found += [_summarize(name, entries) for name, entries in groups.items()]
    unfinished_first = sorted(found, key=lambda each: not each.operation)
    return unfinished_first[:_MAX_GROUPS]


def _read_entries(file: Path) -> list[_Entry]:
    with suppress(Exception), file.open("rb") as dump:  # a pickle cut short may raise anything
        plain = _PlainUnpickler(io.BytesIO(dump.read(_MAX_BYTES))).load()
        return msgspec.convert(plain, _Dump).entries
    return []


def _summarize(group: str, entries: list[_Entry]) -> GroupProgress:
    entered = max((each.collective_seq_id for each in entries if not each.is_p2p), default=0)
    summary = GroupProgress(group[:_MAX_NAME], entered)
    if first := _first_unfinished(entries):
        summary.operation = first.profiling_name.rpartition(":")[2][:_MAX_NAME] or "a collective"
        summary.number = 0 if first.is_p2p else first.collective_seq_id
    return summary


def _first_unfinished(entries: Iterable[_Entry]) -> _Entry | None:
    """Return the entry after the last finished one.

    Earlier ones do not count, since the parts of a coalesced call are never marked as finished.
    """
    first = None
    for entry in entries:
        if entry.retired or entry.state == "completed":
            first = None
        elif first is None:
            first = entry
    return first


class Alignment(NamedTuple):
    """Who waits for whom. A rank that left no dump is neither waiting nor absent."""

    waiting: set[int]  # ranks with an unfinished operation
    absent: dict[int, str]  # ranks that wait for nothing, with the collective that each holds up
    unfinished: str  # a collective that some rank waits in, if any does


def align(ranks: Mapping[int, Sequence[GroupProgress]]) -> Alignment:
    """Compare the ranks' progress, to find those that never entered a collective that others did.

    Being behind is not enough: under NCCL ranks queue calls ahead of their GPUs, each to another
    depth, and a rank may be late in one group because it waits in another.
    """
    waiting = {rank for rank, groups in ranks.items() if any(each.operation for each in groups)}
    pending = [each for groups in ranks.values() for each in groups if each.number]
    earliest: dict[str, GroupProgress] = {}  # of each group's unfinished collectives
    for each in sorted(pending, key=lambda each: (each.number, each.group)):
        earliest.setdefault(each.group, each)

    behind: dict[int, str] = {}
    # A rank that has not used a group may have missed its first collective, or be no member of it.
    unseen: dict[int, str] = {}
    for rank, groups in ranks.items():
        if not groups or rank in waiting:
            continue
        entered = {each.group: each.entered for each in groups}
        for group, awaited in earliest.items():
            if group in entered and entered[group] < awaited.number:
                behind.setdefault(rank, _describe(awaited))
            elif group not in entered and awaited.number == 1:
                unseen.setdefault(rank, _describe(awaited))
    unfinished = next(map(_describe, earliest.values()), "")
    return Alignment(waiting, behind or unseen, unfinished)


def _describe(awaited: GroupProgress) -> str:
    return f"{awaited.operation} #{awaited.number} of {awaited.group}"
