"""Notices a library that reads its rank as it loads, in the fork server of a spare node.

A spare does not know which node it will replace, so it has another node's variables until then. A
library that kept one of them, as Lightning keeps RANK, must not be preloaded.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_OF_THE_RANK = ("RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_ERROR_FILE")
_OF_SLURM = ("PROCID", "NODEID", "GTIDS", "NODELIST", "JOB_NODELIST", "STEP_NODELIST")
_ONLY_COPIED = "HPCSEQ_STARTUP"  # no library asks for this one by name


@contextmanager
def reads(further: Iterable[str]) -> Iterator[list[str]]:
    """Yield a list that afterwards holds those of the variables that the block asked for by name.

    `further` are watched as well. A copy of the whole environment does not count.
    """
    names = [*_OF_THE_RANK, *(f"SLURM_{name}" for name in _OF_SLURM), *further]
    counts: Counter[str] = Counter()
    kind: Any = type(os.environ)
    look_up, found = kind.__getitem__, list[str]()

    def counting(environment: object, name: str) -> Any:
        counts[name] += 1
        return look_up(environment, name)

    kind.__getitem__ = counting
    try:
        yield found
    finally:
        kind.__getitem__ = look_up
        found += [name for name in names if counts[name] > counts[_ONLY_COPIED]]
