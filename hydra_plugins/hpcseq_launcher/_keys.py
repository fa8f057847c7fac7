"""The keys under `hydra.launcher`. Every Hydra app imports this, so it must stay light."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from hpcseq.config.early_stop import EarlyStop
from hpcseq.config.hooks import Hooks
from hpcseq.config.metrics import Metrics
from hpcseq.config.schema import Checkpoint, Restart


@dataclass
class LauncherKeys:
    _target_: str = MISSING
    cluster: str = "auto"  # a `cluster.kind`, or `auto` for Slurm wherever there is one
    wait: bool = True  # if false, the command returns once the jobs are submitted
    root: str | None = None
    snapshot: bool = True
    pack: int = 1
    max_jobs: int | None = None
    min_time: str | None = None
    spare_nodes: int = 0
    restart: Restart = field(default_factory=Restart)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    metrics: Metrics = field(default_factory=Metrics)
    tracker: str | None = None
    early_stop: EarlyStop = field(default_factory=EarlyStop)
    hooks: Hooks = field(default_factory=Hooks)

    # The keys of hydra-submitit-launcher, with its defaults.
    name: str = "${hydra.job.name}"
    timeout_min: int = 60
    nodes: int = 1
    tasks_per_node: int = 1
    cpus_per_task: int | None = None
    cpus_per_gpu: int | None = None
    gpus_per_node: int | None = None
    gpus_per_task: int | None = None
    gres: str | None = None
    mem_gb: float | None = None
    mem_per_gpu: str | None = None
    mem_per_cpu: str | None = None
    partition: Any = None  # one, or a list
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    comment: str | None = None
    setup: list[str] | None = None
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    array_parallelism: int = 256
    signal_delay_s: int | None = None  # restart.warn_before
    # These have no effect: logs are in the run's folder, and a run that advances is requeued.
    submitit_folder: str | None = None
    stderr_to_stdout: bool = False
    max_num_timeout: int = 0
