"""Cores and GPUs of this machine, shared among the local runs of one root."""

import fcntl
import hashlib
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from hpcseq.config.schema import Resources
from hpcseq.scheduler import machine


@dataclass
class Lease:
    """Locks that the kernel frees when their holder dies."""

    gpus: list[str] = field(default_factory=list)
    locks: list[IO[str]] = field(default_factory=list)

    def release(self) -> None:
        for lock in self.locks:
            lock.close()


class Slots:
    def __init__(self, root: Path) -> None:
        # Not under the root: a shared file system may have no locks, and other machines use it too.
        key = hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
        self._dir = Path(tempfile.gettempdir(), f"hpcseq-{os.getuid()}", key)

    def take(self, resources: Resources) -> Lease | None:
        """All that a run needs, or nothing. A run that outgrows the machine has it alone."""
        self._dir.mkdir(parents=True, exist_ok=True)
        lease = Lease()
        cores = [str(core) for core in range(machine.cores())]
        needed = min(resources.node_ranks * (resources.cpus_per_proc or 1), len(cores))
        if len(self._lock("core", cores, needed, lease)) == needed:
            if resources.gpus_per_node:
                lease.gpus = self._lock("gpu", machine.gpus(), resources.gpus_per_node, lease)
            if len(lease.gpus) == resources.gpus_per_node:
                return lease
        lease.release()
        return None

    def _lock(self, kind: str, names: list[str], count: int, lease: Lease) -> list[str]:
        taken: list[str] = []
        for name in names:
            if len(taken) == count:
                break
            lock = (self._dir / f"{kind}-{name.replace('/', '_')}").open("w")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
            else:
                lease.locks.append(lock)
                taken.append(name)
        return taken
