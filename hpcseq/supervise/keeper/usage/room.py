"""Whether a node has room to hold a checkpoint in memory while the ranks reach their peak again."""

import math
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hpcseq.ipc import messages

# Times its size: rank 0 may yet allocate the copy for its saves, which no sample has shown so far.
_MARGIN = 2
_NO_LIMIT_BYTES = 1 << 62  # cgroup v1 has a large number in place of "max"


class _Cgroup(NamedTuple):
    limit_bytes: int
    usage: Path
    stat_prefix: str  # of the counters that include the groups below


class FreeMemory:
    """Reads how much the node and this process's cgroups can still give. Page cache counts."""

    def __init__(self, system: Path = Path("/")) -> None:
        self._system = system

    def read_mb(self) -> float:
        """Return the least that any of them has left, or 0 if that is unknown."""
        try:
            node = _counter((self._system / "proc/meminfo").read_text(), "MemAvailable:") << 10
            return min([node, *map(_left_in, self._limited_cgroups)]) / 2**20
        except (OSError, ValueError):
            return 0

    @cached_property
    def _limited_cgroups(self) -> list[_Cgroup]:
        found = []
        for line in (self._system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if "memory" in controllers.split(","):
                mount, limits = "sys/fs/cgroup/memory", ["memory.limit_in_bytes"]
                usage, prefix = "memory.usage_in_bytes", "total_"
            elif not controllers:
                mount, limits = "sys/fs/cgroup", ["memory.max", "memory.high"]
                usage, prefix = "memory.current", ""
            else:
                continue
            group = Path(name.lstrip("/"))
            for folder in (self._system / mount / each for each in (group, *group.parents)):
                limit = min(_limit(folder / each) for each in limits)
                if limit < _NO_LIMIT_BYTES:
                    found.append(_Cgroup(limit, folder / usage, prefix))
        return found


class Room:
    """Judges by the fullest moment of this attempt and the one before, which may have trained."""

    def __init__(self, limit_mb: int | None, free: FreeMemory) -> None:
        """`limit_mb` is what the run may use on this node, whether or not a cgroup enforces it."""
        self.peak_mb = 0  # of this keeper's ranks
        self._limit_mb, self._free = limit_mb or math.inf, free
        self._node_ranks = 1
        self._used_mb = 0
        self._least_free_mb = self._least_free_before_mb = math.inf

    def begin_attempt(self, node_ranks: int) -> None:
        self._node_ranks, self._used_mb = node_ranks, 0
        self._least_free_before_mb, self._least_free_mb = self._least_free_mb, math.inf

    def add(self, used: messages.Used) -> None:
        """Take a sample of the rank. The node's other ranks are taken to be like it."""
        self.peak_mb, self._used_mb = max(self.peak_mb, used.peak_mb), used.mem_mb
        if not used.is_last:
            self._least_free_mb = min(self._least_free_mb, self._free_at(used.peak_mb))

    def has(self, size_bytes: int, peak_mb: int = 0) -> bool:
        """Return whether so much more fits. `peak_mb` is a rank's, as another keeper saw it."""
        peak_mb = max(peak_mb, self.peak_mb)
        left_mb = min(
            self._free_at(peak_mb),
            self._least_free_mb,
            self._least_free_before_mb,
            self._limit_mb - peak_mb * self._node_ranks,
        )
        return _MARGIN * size_bytes / 2**20 <= left_mb

    def _free_at(self, peak_mb: int) -> float:
        return self._free.read_mb() - max(0, peak_mb - self._used_mb) * self._node_ranks


def _limit(file: Path) -> int:
    with suppress(OSError, ValueError):
        return int(file.read_text())
    return _NO_LIMIT_BYTES


def _left_in(group: _Cgroup) -> int:
    stat = group.usage.with_name("memory.stat").read_text()
    # These two lists leave out shared memory, which cannot be dropped.
    cache = sum(
        _counter(stat, f"{group.stat_prefix}{kind}_file") for kind in ("active", "inactive")
    )
    return group.limit_bytes - int(group.usage.read_text()) + cache


def _counter(text: str, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0
