"""Aligning the ranks' flight recorders, to find who never entered a collective that others did."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpcseq.ipc.rank_end import GroupProgress


class Alignment(NamedTuple):
    waiting: set[int]  # ranks with an unfinished operation
    absent: dict[int, str]  # ranks that wait for nothing, with the collective that each holds up
    unfinished: str  # a collective that some rank waits in, if any does


def align(ranks: Mapping[int, Sequence[GroupProgress]]) -> Alignment:
    """Compare the ranks' progress. A rank that left no dump is neither waiting nor absent.

    Being behind is not enough: under NCCL ranks queue calls ahead of their GPUs, each to another
    depth, and a rank may be late in one group because it waits in another.
    """
    waiting = {rank for rank, groups in ranks.items() if any(each.operation for each in groups)}
    pending = [each for groups in ranks.values() for each in groups if each.number]
    first: dict[str, GroupProgress] = {}
    for each in sorted(pending, key=lambda each: (each.number, each.group)):
        first.setdefault(each.group, each)

    behind: dict[int, str] = {}
    unseen: dict[int, str] = {}  # has not used the group: it may be no member, or miss the first
    for rank, groups in ranks.items():
        if groups and rank not in waiting:
            entered = {each.group: each.entered for each in groups}
            for group, awaited in first.items():
                if group not in entered:
                    if awaited.number == 1:
                        unseen.setdefault(rank, _name(awaited))
                elif entered[group] < awaited.number:
                    behind.setdefault(rank, _name(awaited))
    return Alignment(waiting, behind or unseen, next(map(_name, first.values()), ""))


def _name(awaited: GroupProgress) -> str:
    return f"{awaited.operation} #{awaited.number} of {awaited.group}"
