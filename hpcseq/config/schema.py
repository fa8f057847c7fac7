"""The schema of a whole config: the type, default and checks of every key.

The built-in trainer's sections are in `trainer` and `models`. Each `check` method raises UsageError
for a bad value, so that a mistake shows before anything is queued.
"""

import math
import re
import signal
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from hpcseq.config import units
from hpcseq.config.early_stop import EarlyStop
from hpcseq.config.hooks import Hooks
from hpcseq.config.metrics import Metrics
from hpcseq.config.search import Search
from hpcseq.config.trainer import Data, Optim, Train
from hpcseq.errors import UsageError, at_least, suggest

FATAL_CAUSES = ("exception", "exit", "out_of_memory")  # not restarted, unless in `restart.on`
CLUSTER_KINDS = ("local", "slurm", "allocation")
NAN_POLICIES = ("fail", "rollback", "ignore")
TRACKERS = ("wandb", "mlflow")
MAX_RANKS = 16_384
MAX_PACK = 256
MAX_NAME_LENGTH = 200
CPUS_KEY = "resources.cpus_per_proc"
_MAX_CPUS_PER_GPU = 16  # unless asked for: more seldom helps, and keeps a job waiting
_INTERFACE = re.compile(r"[A-Za-z_][\w.:-]{0,14}", re.ASCII)  # Linux allows 15 characters

# The sbatch options that a user may not set, each with what to use instead. They decide a job's
# shape, or restarts rely on them.
_OWN_SBATCH_OPTIONS = {
    "array": "-m",
    "chdir": "cd before `hpcseq run`",
    "clusters": "`export SLURM_CLUSTERS=NAME`, which all of Slurm's commands read",
    "cpus-per-task": "resources.cpus_per_proc",
    "error": "root",
    "gpus-per-task": "resources.gpus_per_node",
    "nodes": "resources.nodes",
    "ntasks": "resources.procs_per_node",
    "ntasks-per-node": "resources.procs_per_node",
    "output": "root",
    "parsable": "--json",
    "quiet": "--json",
    "signal": "restart.warn_before and restart.stop_signal",
    "time": "resources.time",
    "wait": "--wait",
}


@dataclass
class Cluster:
    """Where a run runs. A local run uses `setup`, `prefix`, `env`, `max_parallel` and `pack`."""

    kind: str = "slurm"
    """One of `CLUSTER_KINDS`. The default lets a site's own file leave this key out."""
    partition: Any = None
    """sbatch's `--partition`: one, or a list of which the job takes the first that has room."""
    account: str | None = None
    """sbatch's `--account`."""
    qos: str | None = None
    """sbatch's `--qos`."""
    constraint: str | None = None
    """sbatch's `--constraint`."""
    setup: list[str] = field(default_factory=list)
    """Shell lines that run before the keepers start, such as `module load cuda`."""
    prefix: list[str] = field(default_factory=list)
    """Words to put before each rank's command, such as those that enter a container."""
    env: dict[str, Any] = field(default_factory=dict)
    """Further environment variables for the ranks."""
    interface: str | None = None
    """The network interface over which ranks meet. If unset, hpcseq finds one."""
    max_parallel: int | None = None
    """How many runs of one sweep may run at once."""
    pack: int = 1
    """How many runs run at a time in one job, sharing its GPUs."""
    max_jobs: int | None = None
    """How many jobs a sweep may use. Each takes the next run when one ends."""
    sbatch: dict[str, Any] = field(default_factory=dict)
    """Further sbatch options, by their long names. The value `true` gives a flag."""

    @property
    def is_packed(self) -> bool:
        """Whether runs are to share their jobs or their GPUs."""
        return self.pack > 1 or bool(self.max_jobs)

    @property
    def partitions(self) -> list[Any]:
        """The names in `partition`, always as a list."""
        listed = self.partition if isinstance(self.partition, list) else [self.partition]
        return [name for name in listed if name is not None]

    @property
    def options(self) -> dict[str, Any]:
        """Every key here that becomes an sbatch option, by the option's long name."""
        named = {"partition": ",".join(map(str, self.partitions)) or None}
        named |= {key: getattr(self, key) for key in ("account", "qos", "constraint")}
        further = {key.lstrip("-").replace("_", "-"): value for key, value in self.sbatch.items()}
        options = (named | further).items()
        return {key: value for key, value in options if value is not None and value is not False}

    @property
    def asks_for_gpus(self) -> bool:
        """Whether the user's own sbatch options ask for GPUs."""
        options = self.options
        return "gpu" in str(options.get("gres")) or bool({"gpus", "gpus-per-node"} & options.keys())

    def check(self) -> None:
        if self.kind not in CLUSTER_KINDS:
            fix = suggest(self.kind, CLUSTER_KINDS)
            raise UsageError(f"cluster.kind={self.kind!r} is unknown; {fix}")
        at_least("cluster.max_parallel", self.max_parallel, 1)
        if any(isinstance(name, list | dict) for name in self.partitions):
            raise UsageError("cluster.partition takes names; write it like gpu or [gpu,backfill]")
        at_least("cluster.pack", self.pack, 1)
        at_least("cluster.max_jobs", self.max_jobs, 1)
        if self.pack > MAX_PACK:
            raise UsageError(f"cluster.pack={self.pack} is too many; use {MAX_PACK} at most")
        if self.interface is not None and not _INTERFACE.fullmatch(self.interface):
            raise UsageError(
                f"cluster.interface={self.interface!r} is not the name of one network interface; "
                "give one as `ip link` shows it on the nodes, such as ib0"
            )
        for name, value in self.env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name) or not isinstance(value, str | int | float):
                raise UsageError(f"cluster.env.{name} is no variable; write NAME: text or a number")
        for option, value in self.options.items():
            if instead := _OWN_SBATCH_OPTIONS.get(option):
                raise UsageError(f"cluster.sbatch.{option} is set by hpcseq; use {instead}")
            plain = isinstance(value, str | int | float) and str(value).isprintable()
            if not plain or not re.fullmatch("[a-z][a-z-]+", option):
                raise UsageError(
                    f"sbatch cannot take {option!r} as {value!r}; "
                    "give an option's long name and one line of text"
                )


@dataclass
class Resources:
    """The hardware and time that one run asks for."""

    nodes: int = 1
    """The number of nodes."""
    gpus_per_node: int = 0
    """The number of GPUs on each node."""
    gpu_type: str | None = None
    """Slurm's name for the type of GPU, as in `a100`. If unset, any type will do."""
    procs_per_node: int | None = None
    """The number of ranks on each node. If unset, one for each GPU, or one without GPUs."""
    cpus_per_proc: int | None = None
    """The CPUs of each rank. If unset, one, or with GPUs their share of the node's CPUs."""
    mem: str | None = None
    """The memory of each node, as in `64G`. If unset, the site's default."""
    time: str = "1h"
    """The time limit of one allocation, or 0 for none. A run that needs longer is requeued."""
    min_time: str | None = None
    """The shortest time limit that the run accepts in order to start sooner."""
    spare_nodes: int = 0
    """Further nodes that a Slurm job holds idle, each to replace one that is lost or faulty."""

    @property
    def node_ranks(self) -> int:
        """The number of ranks on each node."""
        return self.procs_per_node or self.gpus_per_node or 1

    @property
    def rank_cpus(self) -> int | None:
        """The CPUs of a rank, or None if they depend on the node that has its GPUs."""
        if self.cpus_per_proc:
            return self.cpus_per_proc
        return None if self.gpus_per_node else 1

    def cpu_share(self, node_cpus: int, node_gpus: int) -> int:
        """Return a rank's CPUs on a node of this size, in proportion to the rank's GPUs."""
        per_gpu = min(node_cpus // node_gpus, _MAX_CPUS_PER_GPU)
        return max(1, per_gpu * self.gpus_per_node // self.node_ranks)

    @property
    def time_limit_min(self) -> int:
        """The time limit in whole minutes, rounded up."""
        return math.ceil(units.seconds(self.time, "resources.time") / 60)

    @property
    def shortest_limit_min(self) -> int:
        """The shortest time limit that an allocation may have, or 0 if it has none."""
        if self.min_time is None:
            return self.time_limit_min
        return math.ceil(units.seconds(self.min_time, "resources.min_time") / 60)

    @property
    def mem_mb(self) -> int | None:
        return None if self.mem is None else units.megabytes(self.mem, "resources.mem")

    def check(self) -> None:
        at_least("resources.nodes", self.nodes, 1)
        at_least("resources.spare_nodes", self.spare_nodes, 0)
        at_least("resources.gpus_per_node", self.gpus_per_node, 0)
        at_least("resources.procs_per_node", self.procs_per_node, 1)
        at_least(CPUS_KEY, self.cpus_per_proc, 1)
        if self.gpu_type is not None and not re.fullmatch(r"\w[\w.+-]*", self.gpu_type, re.ASCII):
            raise UsageError(
                f"resources.gpu_type={self.gpu_type!r} is not one type of GPU; give its name "
                "alone, as in a100, and the number in resources.gpus_per_node"
            )
        if self.gpu_type and not self.gpus_per_node:
            raise UsageError(
                f"resources.gpu_type={self.gpu_type} is set, but no GPUs are asked for; "
                "set resources.gpus_per_node, or resources.gpu_type=null"
            )
        _ = self.time_limit_min, self.mem_mb  # parsing them checks them
        longest_min = self.time_limit_min or math.inf
        if self.min_time is not None and not 0 < self.shortest_limit_min <= longest_min:
            raise UsageError(
                f"resources.min_time={self.min_time} must be above 0 and at most "
                f"resources.time={self.time}; change one, or set resources.min_time=null"
            )
        if (self.nodes + self.spare_nodes) * self.node_ranks > MAX_RANKS:
            raise UsageError(f"a run may have {MAX_RANKS} ranks at most; ask for fewer resources")
        if 0 < self.gpus_per_node < self.node_ranks:
            raise UsageError(
                f"resources.procs_per_node={self.node_ranks} is more than the {self.gpus_per_node} "
                "GPUs of a node, and ranks cannot share one; lower it or leave it unset"
            )


@dataclass
class Restart:
    """The restart policy: which failures are tried again, and how often."""

    enabled: bool = True
    """Whether to restart at all. If false, whatever ends the first attempt ends the run."""
    in_place: int = 3
    """How many restarts to try within one allocation before the job is requeued."""
    max_without_progress: int = 5
    """The run fails after this many attempts that fail alike and make no progress."""
    on: list[str] = field(default_factory=list)
    """Which of `FATAL_CAUSES` to restart as well."""
    hang_after: str | None = None
    """How long a silence counts as a hang. If unset, it is scaled from the run's own steps."""
    warn_before: str | None = None
    """How long before the time limit the ranks are asked to save and stop."""
    healthy_after: str = "10m"
    """For a program that reports no steps, an attempt that lasts this long counts as progress."""
    stop_signal: str = "SIGTERM"
    """The signal that asks a program without the worker API to save and stop."""
    standby: bool = True
    """Whether to restart ranks from a fork server, which has their libraries imported already."""
    args: list[str] = field(default_factory=list)
    """Words to add to the command from the second attempt on, such as the program's resume flag."""
    on_nan: str = "fail"
    """One of `NAN_POLICIES`: what follows when the weights turn NaN."""
    max_mem: str | None = None
    """After the host's memory has run out, the job is requeued with more, up to this much."""

    @property
    def hang_after_s(self) -> float | None:
        text = self.hang_after
        return None if text is None else units.seconds(text, "restart.hang_after")

    @property
    def healthy_after_s(self) -> float:
        return units.seconds(self.healthy_after, "restart.healthy_after")

    @property
    def max_mem_mb(self) -> int | None:
        return None if self.max_mem is None else units.megabytes(self.max_mem, "restart.max_mem")

    @property
    def stop_signum(self) -> signal.Signals:
        return units.signal_named(self.stop_signal, "restart.stop_signal")

    def check(self) -> None:
        at_least("restart.in_place", self.in_place, 0)
        at_least("restart.max_without_progress", self.max_without_progress, 1)
        _ = self.healthy_after_s, self.max_mem_mb  # parsing them checks them
        if self.max_mem and self.max_mem.strip()[-1].isdigit():  # it would be megabytes
            raise UsageError(f"restart.max_mem={self.max_mem} has no unit; write it like 128G")
        if self.on_nan not in NAN_POLICIES:
            fix = suggest(self.on_nan, NAN_POLICIES)
            raise UsageError(f"restart.on_nan={self.on_nan} is unknown; {fix}")
        if self.stop_signum in (signal.SIGKILL, signal.SIGSTOP):
            raise UsageError(f"no program can save on {self.stop_signal}; use another stop_signal")
        if self.hang_after_s == 0:
            raise UsageError("restart.hang_after=0 would end every run; give a longer duration")
        for cause in self.on:
            if cause not in FATAL_CAUSES:
                raise UsageError(f"restart.on cannot add {cause!r}; {suggest(cause, FATAL_CAUSES)}")


@dataclass
class Checkpoint:
    """When to save a checkpoint, and how many to keep."""

    every: int | str = "auto"
    """A number of steps, a duration, or `auto` for an interval based on what a save costs."""
    keep: int = 2
    """How many of the newest checkpoints to keep. The best one is kept as well."""
    deadline: str = "2m"
    """How long the surviving ranks may take to save after another rank has failed."""
    keep_every: int | None = None
    """Also keep every checkpoint whose step is a multiple of this."""

    @property
    def every_steps(self) -> int | None:
        """`every` as a number of steps, or None if it is not one."""
        is_count = re.fullmatch(r"\s*-?\d+\s*", str(self.every))
        return int(self.every) if is_count else None

    @property
    def every_s(self) -> float | None:
        """`every` in seconds, or None if it is not a duration."""
        if self.every_steps is not None or self.every == "auto":
            return None
        return units.seconds(str(self.every), "checkpoint.every")

    @property
    def deadline_s(self) -> float:
        return units.seconds(self.deadline, "checkpoint.deadline")

    def check(self) -> None:
        at_least("checkpoint.every", self.every_steps, 1)
        at_least("checkpoint.keep", self.keep, 1)
        at_least("checkpoint.keep_every", self.keep_every, 1)
        _ = self.every_s, self.deadline_s  # parsing them checks them


@dataclass
class Config:
    """A whole config."""

    root: str = "runs"
    """The folder that holds the runs."""
    name: str = "run"
    """The first part of the run's id. The runs of a sweep usually share it."""
    seed: int = 0
    """The random seed."""
    after: Any = None
    """A run, or a list of runs, that must complete before this one starts."""
    snapshot: bool = True
    """Whether to run a copy of the user's code as it was at submission."""
    cluster: Cluster = field(default_factory=Cluster)
    """Where the run runs."""
    resources: Resources = field(default_factory=Resources)
    """What the run asks for there."""
    restart: Restart = field(default_factory=Restart)
    """What happens after a failure."""
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    """When the run saves."""
    metrics: Metrics = field(default_factory=Metrics)
    """Where to read the steps and metrics of a program that does not use the worker API."""
    tracker: str | None = None
    """One of `TRACKERS`, in which all of the run's attempts are to be one run."""
    search: Search = field(default_factory=Search)
    """How a sweep draws random points."""
    early_stop: EarlyStop = field(default_factory=EarlyStop)
    """How the runs of a sweep stop their losers."""
    hooks: Hooks = field(default_factory=Hooks)
    """What the run starts at its checkpoints and at its end."""
    model: Any = field(default_factory=dict)
    """The built-in trainer's model: `_target_` names its class, and the rest are arguments."""
    data: Data = field(default_factory=Data)
    """The built-in trainer's corpus."""
    optim: Optim = field(default_factory=Optim)
    """The built-in trainer's optimiser."""
    train: Train = field(default_factory=Train)
    """The built-in trainer's loop."""
    args: dict[str, Any] = field(default_factory=dict)
    """Any keys that the user's own program needs."""

    @property
    def parents(self) -> list[str]:
        """The names in `after`, always as a list."""
        listed = self.after if isinstance(self.after, list) else [self.after]
        return [str(name) for name in listed if name is not None]

    @property
    def has_own_model(self) -> bool:
        """Whether `model._target_` names a class outside hpcseq."""
        return not str(self.model.get("_target_")).startswith("hpcseq.")

    @property
    def warn_before_s(self) -> float:
        """How many seconds the ranks have to save and stop before the time limit."""
        if self.restart.warn_before is not None:
            return units.seconds(self.restart.warn_before, "restart.warn_before")
        if not self.resources.shortest_limit_min:  # no time limit
            return 120
        return min(120, self.resources.shortest_limit_min * 60 / 4)

    def check(self) -> None:
        if not 0 < len(self.name) <= MAX_NAME_LENGTH:
            raise UsageError(f"name must have 1 to {MAX_NAME_LENGTH} characters; choose another")
        if re.search(r"[%\\]", self.root) or not self.root.isprintable():
            raise UsageError(
                f"root {self.root!r} holds %, \\ or a control character, which submitit and "
                "Slurm read as patterns; set root=DIR to a path without them"
            )
        if self.cluster.asks_for_gpus and not self.resources.gpus_per_node:
            raise UsageError("cluster.sbatch asks for GPUs; set resources.gpus_per_node to match")
        if self.cluster.asks_for_gpus and self.resources.gpu_type:
            raise UsageError(
                "resources.gpu_type and cluster.sbatch both say which GPUs to ask for; "
                "take the GPUs out of cluster.sbatch, or set resources.gpu_type=null"
            )
        if self.resources.cpus_per_proc and "cpus-per-gpu" in self.cluster.options:
            raise UsageError(
                f"Slurm takes only one of cluster.sbatch.cpus-per-gpu and {CPUS_KEY}; "
                "set the other to null"
            )
        if not 0 <= self.seed < 2**32:
            raise UsageError(f"seed={self.seed} is out of range; use 0 to {2**32 - 1}")
        if self.tracker not in (None, *TRACKERS):
            fix = suggest(str(self.tracker), TRACKERS)
            raise UsageError(f"tracker={self.tracker} is unknown; {fix}")
        launching = (self.cluster, self.resources, self.restart, self.checkpoint, self.metrics)
        steering = (self.search, self.early_stop, self.hooks)
        for section in (*launching, *steering, self.data, self.optim, self.train):
            section.check()
        most_mb, asked_mb = self.restart.max_mem_mb, self.resources.mem_mb
        if most_mb is not None and most_mb < (asked_mb or 1):
            raise UsageError(
                f"restart.max_mem={self.restart.max_mem} is less than the run starts with; "
                "raise it, or set restart.max_mem=null"
            )
        if self.cluster.kind != "allocation":  # that has its own limit
            self._check_time()
        if self.cluster.kind == "slurm" and self.resources.spare_nodes:  # elsewhere there are none
            self._check_spare_nodes()

    def _check_spare_nodes(self) -> None:
        spares = f"resources.spare_nodes={self.resources.spare_nodes}"
        if self.resources.nodes == 1:
            raise UsageError(
                f"{spares} needs a run of two nodes or more, since no spare can replace a job's "
                "first node; leave it out"
            )
        if not self.restart.enabled:
            raise UsageError(
                f"{spares} would stay idle, since restart=never allows no second attempt; "
                "leave one of them out"
            )
        if "batch" in self.cluster.options:
            raise UsageError(
                f"{spares} needs the batch script on the job's first node, and "
                "cluster.sbatch.batch may put it on another; leave one of them out"
            )

    def _check_time(self) -> None:
        min_time = self.resources.min_time
        limit = f"min_time={min_time}" if min_time else f"time={self.resources.time}"
        if 0 < self.resources.shortest_limit_min * 60 <= self.warn_before_s:
            raise UsageError(
                f"restart.warn_before={self.restart.warn_before} leaves nothing of "
                f"resources.{limit}; shorten the one or lengthen the other"
            )
        if min_time and "time-min" in self.cluster.options:
            raise UsageError(f"cluster.sbatch.time-min would override resources.{limit}; set one")
        if min_time and not self.restart.enabled and self.cluster.kind == "slurm":
            raise UsageError(
                f"resources.{limit} lets Slurm cut the run short, and restart=never would end it "
                "there; leave one of them out"
            )


def is_text_key(key: str) -> bool:
    """Return whether a key's value is text even if it looks like a number.

    The account `2024_01` must not become 202401, nor the name `1.10` become 1.1.
    """
    return key in _TEXT_KEYS or key.startswith(("cluster.sbatch.", "cluster.env."))


def _text_keys(section: Any, prefix: str = "") -> set[str]:
    found = set()
    for each in fields(section):
        if is_dataclass(each.type):
            found |= _text_keys(each.type, f"{prefix}{each.name}.")
        elif each.type in (str, str | None, list[str]):
            found.add(prefix + each.name)
    return found


_TEXT_KEYS = {"after", "cluster.partition", *_text_keys(Config)}
