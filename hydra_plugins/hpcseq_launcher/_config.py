"""Turning the launcher's keys into an hpcseq config."""

import math
from functools import cache
from pathlib import Path

from hpcseq.api import launching
from hpcseq.config.schema import Cluster, Config, Resources
from hpcseq.console import notice
from hpcseq.runs.root import Root
from hydra_plugins.hpcseq_launcher._keys import LauncherKeys

_SBATCH_KEYS = ("gres", "mem_per_gpu", "mem_per_cpu", "exclude", "comment")


def as_config(keys: LauncherKeys) -> Config:
    """Return the checked config that asks for what hydra-submitit-launcher would."""
    gpus = _gpus_per_node(keys)
    node_cpus = (keys.cpus_per_gpu or 0) * gpus
    cpus = keys.cpus_per_task or math.ceil(node_cpus / (keys.tasks_per_node or 1))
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


def _gpus_per_node(keys: LauncherKeys) -> int:
    """Return a node's number of GPUs, by whichever key they are asked for.

    Ranks that were not told of their GPUs would train on the CPU.
    """
    options = Cluster(sbatch={"gres": keys.gres} | keys.additional_parameters).options
    resources = str(options.get("gres")).split(",")
    gres = next((each for each in resources if each.startswith("gpu")), "")
    return (
        keys.gpus_per_node
        or (keys.gpus_per_task or 0) * keys.tasks_per_node
        or _count(options.get("gpus-per-node") or gres)
        or _count(options.get("gpus")) // (keys.nodes or 1)
    )


def _count(request: object) -> int:
    """Return the number in `4`, `a100:4` or `gpu:2080ti:4`; 1 for `gpu`, and 0 for nothing."""
    last = str(request).rpartition(":")[2]
    if last.isdecimal():
        return int(last)
    return 1 if request else 0


@cache
def _cluster_here() -> str:
    kind = launching.cluster_here()
    if kind == "local":
        notice("there is no Slurm here, so the jobs run on this machine")
    return kind
