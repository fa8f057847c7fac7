"""Reading the sbatch options of a launcher file that was written for hydra-submitit-launcher.

There `additional_parameters` may set any option, and wins over the other keys.
"""

import math
import re
import signal
from dataclasses import replace
from typing import Any

from hpcseq.config import units
from hpcseq.config.schema import Cluster, Resources, Restart
from hpcseq.errors import UsageError
from hydra_plugins.hpcseq_launcher._keys import LauncherKeys

# Keys that submitit takes although its launcher's schema lacks them. Each is an sbatch option.
FURTHER_KEYS = frozenset(
    {"dependency", "exclusive", "job_name", "mail_type", "mail_user"}
    | {"mem", "nodelist", "ntasks_per_node", "time", "wckey"}
)
_SBATCH_KEYS = ("gres", "mem_per_gpu", "mem_per_cpu", "exclude", "comment")
_LOG_OPTIONS = ("output", "error", "open-mode")  # each rank has a log in the run's folder
_WHERE = "hydra.launcher.additional_parameters"


def translate(keys: LauncherKeys) -> tuple[Resources, Restart, dict[str, Any]]:
    """Return what the keys ask for as hpcseq's own keys, and the sbatch options that remain."""
    named = {key: getattr(keys, key) for key in _SBATCH_KEYS}
    options = Cluster(sbatch=named | keys.additional_parameters).options
    if keys.additional_parameters.get("requeue") is False:
        options["requeue"] = False
    for option in _LOG_OPTIONS:
        options.pop(option, None)
    resources = _take_resources(keys, options)
    return resources, _take_signal(keys, options, resources), options


def _take_resources(keys: LauncherKeys, options: dict[str, Any]) -> Resources:
    """Return the job's shape, and remove from `options` those that hpcseq sets from it."""
    nodes = _take_number(options, "nodes") or keys.nodes
    tasks = _take_number(options, "ntasks-per-node") or keys.tasks_per_node
    if total := _take_number(options, "ntasks"):
        tasks, odd = divmod(total, nodes or 1)
        if odd:
            raise UsageError(f"{_WHERE}.ntasks={total} is no multiple of {nodes} nodes; change one")
    per_task = options.pop("gpus-per-task", keys.gpus_per_task)
    has_own_gpus = Cluster(sbatch=options).asks_for_gpus  # then those options go to sbatch
    gres = next((each for each in str(options.get("gres")).split(",") if each[:3] == "gpu"), "")
    # Ranks that were not told of their GPUs would train on the CPU.
    gpus = (
        _gpu_count(options.get("gpus-per-node"))
        or keys.gpus_per_node
        or _gpu_count(per_task) * tasks
        or _gpu_count(gres)
        or _gpu_count(options.get("gpus")) // (nodes or 1)
    )
    node_cpus = (_take_number(options, "cpus-per-gpu") or keys.cpus_per_gpu or 0) * gpus
    cpus = _take_number(options, "cpus-per-task") or keys.cpus_per_task
    time = str(options.pop("time", f"{keys.timeout_min}m"))
    time = "0" if time.lower() in ("unlimited", "infinite") else time
    units.seconds(time, f"{_WHERE}.time")
    mem = options.pop("mem", None if keys.mem_gb is None else f"{keys.mem_gb}G")
    if {"mem-per-cpu", "mem-per-gpu"} & options.keys():  # Slurm takes only one of the three
        mem = None
    return Resources(
        nodes=nodes,
        gpus_per_node=gpus,
        gpu_type=None if has_own_gpus else str(per_task).rpartition(":")[0] or None,
        procs_per_node=tasks,
        cpus_per_proc=cpus or math.ceil(node_cpus / (tasks or 1)) or None,
        mem=None if mem is None else str(mem),
        time=time,
        min_time=keys.min_time,
        spare_nodes=keys.spare_nodes,
    )


def _take_signal(keys: LauncherKeys, options: dict[str, Any], resources: Resources) -> Restart:
    """Return the restart policy with the warning that `signal` or `signal_delay_s` asks for."""
    restart, delay_s = keys.restart, keys.signal_delay_s
    if asked := options.pop("signal", None):
        parts = re.fullmatch(r"(?:([RB]+):)?(\w+)(?:@(\d+))?", str(asked))
        if not parts:
            raise UsageError(f"cannot read {_WHERE}.signal={asked}; write it like USR1@120")
        delay_s = int(parts[3] or 60)
        # With `B:` the signal was the batch shell's, so the program does not expect it.
        if "B" not in (parts[1] or "") and restart.stop_signal == Restart.stop_signal:
            name = {str(each.value): each.name for each in signal.Signals}.get(parts[2], parts[2])
            restart = replace(restart, stop_signal=name)
    # submitit's default delay is all of a short job's time.
    if delay_s is not None and not 0 < resources.shortest_limit_min * 60 <= delay_s:
        restart = replace(restart, warn_before=restart.warn_before or f"{delay_s}s")
    return restart


def _take_number(options: dict[str, Any], option: str) -> int:
    """Remove an option and return its number, or 0 if it is not set."""
    text = str(options.pop(option, 0))
    if not text.isdecimal():
        raise UsageError(f"{_WHERE}.{option}={text} is not one number; give one")
    return int(text)


def _gpu_count(request: object) -> int:
    """Return the number in `4`, `a100:4` or `gpu:2080ti:4`; 1 for `gpu`, and 0 for nothing."""
    last = str(request).rpartition(":")[2]
    if last.isdecimal():
        return int(last)
    return 1 if request else 0
