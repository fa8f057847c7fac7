"""Turning a config into sbatch's options, and checking with Slurm that it would accept them."""

import shutil
from contextlib import suppress
from typing import Any

from hpcseq.backends.protocol import OverLimit
from hpcseq.backends.slurm.commands import SlurmError, call
from hpcseq.backends.slurm.gpu_nodes import Site
from hpcseq.config.request import slug
from hpcseq.config.schema import Config, Resources
from hpcseq.errors import UsageError, suggest

Options = dict[str, Any]  # by their long names; True stands for a flag
STATES_IN_SERVICE = {"idle", "mix", "alloc", "comp"}  # of a node


def options(config: Config) -> Options:
    """Return the options that a run asks for. Those under `cluster` override the rest."""
    resources, own = config.resources, config.cluster.options
    asked: Options = {
        "job-name": slug(config.name),
        "nodes": resources.nodes + resources.spare_nodes,
        "ntasks-per-node": resources.node_ranks,
        "time": resources.time_limit_min,
    }
    if resources.min_time:
        asked["time-min"] = resources.shortest_limit_min
    if resources.rank_cpus:  # any value, even 1, cancels a site's DefCpuPerGPU
        asked["cpus-per-task"] = resources.rank_cpus
    forbids_requeue = "no-requeue" in own or config.cluster.sbatch.get("requeue") is False
    asked["no-requeue" if forbids_requeue else "requeue"] = True
    # Per node, not per task: NCCL must see all of a node's GPUs to use NVLink.
    if resources.gpus_per_node and not config.cluster.asks_for_gpus:
        kind, count = resources.gpu_type, resources.gpus_per_node
        asked["gpus-per-node"] = f"{kind}:{count}" if kind else count
    if resources.mem_mb is not None:
        asked["mem"] = f"{resources.mem_mb}M"
    # Without this, Slurm ends the whole job when it sets one of its nodes down.
    return asked | own | ({"no-kill": True} if resources.spare_nodes else {})


def with_cpu_share(asked: Options, resources: Resources) -> Options:
    """Add a GPU job's share of a node's CPUs, unless the user or the site has set CPUs per GPU.

    Left alone, Slurm gives a rank one CPU. The share is lowered until Slurm accepts it, since a
    site may reserve cores, limit a job's CPUs, or tie more memory to them than a node has.
    """
    if "cpus-per-gpu" in asked:
        return asked
    try:
        site = Site.ask(asked.get("partition"))
    except SlurmError as error:
        if error.is_transient:
            raise
        return asked  # a site may keep its settings from users
    share = site.cpu_share(resources)
    if site.has_cpu_default or share == 1:
        return asked
    for cpus in (share, *range(share - 1, 1, -max(1, share // 8))):
        if is_accepted(asked | {"cpus-per-task": cpus}):
            return asked | {"cpus-per-task": cpus}
    # If no number helps, the refusals were about something else, such as drained nodes.
    return asked if is_accepted(asked) else asked | {"cpus-per-task": share}


def is_accepted(asked: Options) -> bool:
    """Return whether Slurm could run the request. Raises SlurmError if it does not answer."""
    try:
        test_only(asked)
    except SlurmError as error:
        if error.is_transient:
            raise
        return False
    return True


def test_only(asked: Options) -> None:
    """Have Slurm judge a request against the nodes that are up, without submitting it."""
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in asked.items()]
    call("sbatch", "--test-only", *flags, "--wrap=true")


def check(asked: Options) -> None:
    """Refuse a request that Slurm would refuse, or would leave pending for ever."""
    if missing := [name for name in ("sbatch", "srun") if not shutil.which(name)]:
        raise UsageError(
            f"{missing[0]} is not on the PATH; submit from a login node, or use cluster=local"
        )
    try:
        test_only(asked)
    except SlurmError as error:
        if not error.is_transient:
            _check_gpu_type(asked)
        if not (error.kind == "no_nodes" and _may_fit_later(asked)):
            raise refusal(error, asked) from None


def _check_gpu_type(asked: Options) -> None:
    """Refuse a type that no node has. Slurm's own words for that do not mention the type."""
    kind, _, _ = str(asked.get("gpus-per-node", "")).rpartition(":")
    if not kind:
        return
    with suppress(SlurmError):
        known = Site.ask(asked.get("partition")).gpu_types
        if kind not in known:
            fix = suggest(kind, known) if known else "its GPUs have no types, so leave it unset"
            raise UsageError(f"the partition has no resources.gpu_type={kind}; {fix}") from None


def _may_fit_later(asked: Options) -> bool:
    """Return whether the request may fit once the nodes that are out of service are back.

    `--test-only` leaves those nodes out. The real sbatch counts them, but takes any number.
    """
    partition = [f"--partition={asked['partition']}"] if "partition" in asked else []
    states = dict(map(str.split, call("sinfo", "-h", "-N", *partition, "-o", "%N %t").splitlines()))
    is_any_out = bool(set(states.values()) - STATES_IN_SERVICE)
    return is_any_out and len(states) >= asked["nodes"]


def refusal(error: SlurmError, asked: Options) -> UsageError:
    """Return the error to show a user whose request Slurm did not take, with what to do."""
    if error.is_transient:
        return UsageError(f"Slurm does not answer ({error}); try again later")
    if error.is_over_limit:
        return OverLimit(f"Slurm takes no more jobs of yours ({error}); wait for some to end")
    if error.kind == "queue_full":
        return UsageError("Slurm's queue is full (MaxJobCount); wait for some jobs to end")
    if error.kind == "unknown_partition" and (partitions := asked.get("partition")):
        known = set(call("sinfo", "-h", "-o", "%R").split())
        partition = next((name for name in partitions.split(",") if name not in known), partitions)
        return UsageError(f"Slurm has no partition {partition!r}; {suggest(partition, known)}")
    shown = " ".join(f"{key}={value}" for key, value in asked.items() if value is not True)
    spares = ", where nodes includes resources.spare_nodes" if asked.get("no-kill") else ""
    return UsageError(
        f"Slurm refuses {shown}{spares} ({error}); change the cluster or resources keys"
    )
