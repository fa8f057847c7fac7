"""What Slurm says of the nodes that a GPU job may get: their GPU types, and CPUs for each GPU."""

import os
import re
from collections import Counter
from typing import NamedTuple

from hpcseq.backends.slurm.commands import call
from hpcseq.config.schema import Resources


class Node(NamedTuple):
    """The CPUs and GPUs of one kind of node."""

    cpus: int
    gpus: Counter[str]  # by type, which is "" where the site names none

    @classmethod
    def parse(cls, line: str) -> "Node":
        """Read sinfo's `%c %G`, as in `64 gpu:a100:4(S:0-1),shard:a100:32`."""
        cpus, gres = line.split(maxsplit=1)
        gpus: Counter[str] = Counter()
        for kind, count in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?![^,(\s])", gres):
            gpus[kind] += int(count)
        return cls(int(cpus), gpus)

    def gpus_of(self, gpu_type: str | None) -> int:
        """Return how many GPUs of this type the node has, or of any type."""
        return self.gpus[gpu_type] if gpu_type else self.gpus.total()


class Site(NamedTuple):
    """The GPU nodes of the partitions that a job may run in."""

    nodes: list[Node]  # one of each shape
    has_cpu_default: bool  # DefCpuPerGPU

    @classmethod
    def ask(cls, partition: str | None) -> "Site":
        """Describe the partitions that a job names, or else the default one."""
        partition = partition or os.environ.get("SBATCH_PARTITION")
        partitions = call("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
        if partition:
            marks = [f"PartitionName={name} " for name in partition.split(",")]
        else:
            marks = [" Default=YES "]
        own = [line for line in partitions if any(mark in line for mark in marks)]
        # A site's submit filter may move a GPU job out of a partition that has no GPUs.
        if not (nodes := _gpu_nodes(own)):
            own, nodes = partitions, _gpu_nodes(partitions)
        settings = "\n".join([*own, call("scontrol", "show", "config")])
        return cls(nodes, bool(re.search("DefCpuPerGPU=[1-9]", settings, re.IGNORECASE)))

    @property
    def gpu_types(self) -> set[str]:
        return {kind for node in self.nodes for kind in node.gpus if kind}

    def cpu_share(self, asked: Resources) -> int:
        """Return the CPUs that go with a rank's GPUs, on the poorest node that has those GPUs."""
        shares = [
            asked.cpu_share(node.cpus, node.gpus.total())
            for node in self.nodes
            if asked.gpus_per_node <= node.gpus_of(asked.gpu_type)
        ]
        return min(shares, default=1)


def _gpu_nodes(partitions: list[str]) -> list[Node]:
    names = ",".join(re.findall(r"PartitionName=(\S+)", " ".join(partitions)))
    if not names:
        return []
    shapes = call("sinfo", "-h", "--exact", f"--partition={names}", "-o", "%c %G").splitlines()
    return [node for node in map(Node.parse, shapes) if node.gpus]
