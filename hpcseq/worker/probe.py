"""`python -m hpcseq.worker.probe`: the program that `hpcseq doctor` runs on every rank.

It checks that the ranks can all-reduce, and prints the CPUs, memory and device that this one has.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from hpcseq.worker.group import join
from hpcseq.worker.peers import Peers

_UNLIMITED_BYTES = 1 << 60  # cgroup v1 writes no limit as a number near 2**63


def main() -> None:
    device = join()
    rank, size = dist.get_rank(), dist.get_world_size()
    values = torch.full((1 << 20,), rank + 1, dtype=torch.int64, device=device)
    dist.all_reduce(values)
    if not (values == size * (size + 1) // 2).all():
        sys.exit(f"the all-reduce gave a wrong sum on {device}")
    Peers().any(False)  # a Loop needs gloo too, which may choose another network than NCCL
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    backend = dist.get_backend()
    dist.destroy_process_group()
    print(
        f"{describe_cpus(os.environ, _usable_cpus())}, {describe_memory(os.environ)}; "
        f"torch {torch.__version__} on {name}: a {backend} all-reduce of {size} gave the right sum"
    )


def describe_cpus(env: Mapping[str, str], usable: int) -> str:
    """Describe a rank's CPUs. `usable` is the size of its affinity mask."""
    threads = env.get("OMP_NUM_THREADS", "1")
    given = _slurm_number(env, "CPUS_PER_TASK") or usable
    pinned = f" ({usable} usable)" if usable < given else ""
    noun = "CPUs" if given > 1 else "CPU"
    return f"{given} {noun}{pinned}, OMP_NUM_THREADS={threads}"


def describe_memory(env: Mapping[str, str], system: Path = Path("/")) -> str:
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
                    limit = int((top / folder / name).read_text())
                    if limit < _UNLIMITED_BYTES:
                        yield limit


def _slurm_number(env: Mapping[str, str], name: str) -> int:
    text = env.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


def _usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


if __name__ == "__main__":
    main()
