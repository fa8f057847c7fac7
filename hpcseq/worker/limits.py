"""The CPUs and memory that a rank was given, as `hpcseq doctor` prints them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

_UNLIMITED_BYTES = 1 << 60  # cgroup v1 writes no limit as a number near 2**63


def cpus(env: Mapping[str, str], usable: int) -> str:
    """Describe a rank's CPUs. `usable` is the size of its affinity mask."""
    threads = env.get("OMP_NUM_THREADS", "1")
    given = _slurm_number(env, "CPUS_PER_TASK") or usable
    pinned = f" ({usable} usable)" if usable < given else ""
    return f"{given} CPU{'s' * (given > 1)}{pinned}, OMP_NUM_THREADS={threads}"


def memory(env: Mapping[str, str], system: Path = Path("/")) -> str:
    """Describe the memory limit that a node's ranks share: the cgroup's, or else Slurm's."""
    if limits := list(_cgroup_limits(system)):
        return f"memory limit {min(limits) / 2**30:.1f} GB for the node (cgroup)"
    megabytes = (
        _slurm_number(env, "MEM_PER_NODE")
        or _slurm_number(env, "MEM_PER_CPU") * _slurm_number(env, "CPUS_ON_NODE")
        or _slurm_number(env, "MEM_PER_GPU") * _slurm_number(env, "GPUS_ON_NODE")
    )
    if megabytes:
        return f"memory limit {megabytes / 1024:.1f} GB for the node (Slurm)"
    return "no memory limit found"


def _cgroup_limits(system: Path) -> Iterator[int]:
    """Yield the limit of this cgroup and of each above it: Slurm sets them on the job and step."""
    with suppress(OSError):
        for line in (system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):
                top, name = system / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
            elif not controllers:
                top, name = system / "sys/fs/cgroup", "memory.max"
            else:
                continue
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # cgroup v2 writes no limit as "max"
                    if (limit := int((top / folder / name).read_text())) < _UNLIMITED_BYTES:
                        yield limit


def _slurm_number(env: Mapping[str, str], name: str) -> int:
    text = env.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0
