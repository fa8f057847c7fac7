"""Evidence that a SIGKILL came from the out-of-memory killer."""

import re
from collections import deque
from contextlib import suppress
from pathlib import Path

_SAMPLES = 8  # a few seconds' worth: a large process takes a while to die


class OomDetector:
    """Watches the kernel's count of such kills: the job's own, else the whole machine's."""

    def __init__(self, system: Path = Path("/")) -> None:
        self._counter = next((path for path in _counters(system) if _count(path) is not None), None)
        self._recent: deque[int] = deque(maxlen=_SAMPLES)
        self.sample()

    def sample(self) -> None:
        """Read the count. Call it once a tick, and just before `has_killed`."""
        if self._counter and (count := _count(self._counter)) is not None:
            self._recent.append(count)

    def has_killed(self) -> bool:
        """Return whether the count has risen within the last few samples."""
        return len(set(self._recent)) > 1


def _counters(system: Path) -> list[Path]:
    """Return the files that may hold the count: of cgroup v1 or v2, and then of the machine."""
    counters = []
    with suppress(OSError):
        for line in (system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):
                counters.append(system / f"sys/fs/cgroup/memory{group}/memory.oom_control")
            elif not controllers:
                counters.append(system / f"sys/fs/cgroup{group}/memory.events")
    return [*counters, system / "proc/vmstat"]


def _count(counter: Path) -> int | None:
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)$", counter.read_text(), re.MULTILINE):
            return int(found[1])
    return None
