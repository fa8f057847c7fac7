"""The launcher's keys as an hpcseq config."""

import math
from functools import cache
from pathlib import Path

from hpcseq.backends.slurm import commands
from hpcseq.config.schema import Cluster, Config, Resources
from hpcseq.console import notice
from hpcseq.runs.root import Root
from hydra_plugins.hpcseq_launcher.launcher import LauncherConfig

_SBATCH_KEYS = ("gres", "mem_per_gpu", "mem_per_cpu", "exclude", "comment")


def as_config(keys: LauncherConfig) -> Config:
    gpus = _gpus_per_node(keys)
    cpus = keys.cpus_per_task or math.ceil(
        (keys.cpus_per_gpu or 0) * gpus / (keys.tasks_per_node or 1)
    )
    if keys.signal_delay_s is not None:
        keys.restart.warn_before = keys.restart.warn_before or f"{keys.signal_delay_s}s"
    config = Config(
        root=str(Path(keys.root).expanduser().resolve() if keys.root else Root.default().dir),
        name=keys.name,
        snapshot=keys.snapshot,
        cluster=Cluster(
            kind=_cluster_here() if keys.cluster == "auto" else keys.cluster,
            partition=keys.partition,
            account=keys.account,
            qos=keys.qos,
            constraint=keys.constraint,
            setup=keys.setup or [],
            max_parallel=keys.array_parallelism,
            sbatch={key: getattr(keys, key) for key in _SBATCH_KEYS} | keys.additional_parameters,
        ),
        resources=Resources(
            nodes=keys.nodes,
            gpus_per_node=gpus,
            procs_per_node=keys.tasks_per_node,
            cpus_per_proc=cpus or None,
            mem=None if keys.mem_gb is None else f"{keys.mem_gb}G",
            time=f"{keys.timeout_min}m",
        ),
        restart=keys.restart,
        checkpoint=keys.checkpoint,
    )
    config.check()
    return config


def _gpus_per_node(keys: LauncherConfig) -> int:
    """However they are asked for: ranks that were not told of their GPUs would take the CPU."""
    further = Cluster(sbatch={"gres": keys.gres} | keys.additional_parameters).options
    gres = next(
        (part for part in str(further.get("gres")).split(",") if part.startswith("gpu")), ""
    )
    return (
        keys.gpus_per_node
        or (keys.gpus_per_task or 0) * keys.tasks_per_node
        or _count(further.get("gpus-per-node") or gres)
        or _count(further.get("gpus")) // (keys.nodes or 1)
    )


def _count(request: object) -> int:
    """Of `4`, `a100:4`, `gpu:2080ti:4` or `gpu`."""
    last = str(request).rpartition(":")[2]
    return int(last) if last.isdecimal() else int(bool(request))


@cache
def _cluster_here() -> str:
    if commands.is_here():
        return "slurm"
    notice("there is no Slurm here, so the jobs run on this machine")
    return "local"
