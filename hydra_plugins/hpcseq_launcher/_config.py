"""Turning the launcher's keys into an hpcseq config."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from hpcseq.api import launching
from hpcseq.config import run_references
from hpcseq.config.schema import Cluster, Config
from hpcseq.console import notice
from hpcseq.errors import UsageError, suggest
from hpcseq.runs.root import Root
from hydra_plugins.hpcseq_launcher import _submitit
from hydra_plugins.hpcseq_launcher._keys import LauncherKeys
from hydra_plugins.hpcseq_launcher._overrides import put

_KEYS = [each.name for each in fields(LauncherKeys)]
_SAME_KEYS = re.compile(
    r"\b(?:cluster|resources)\.(pack|max_jobs|partition|min_time|spare_nodes)\b"
)


def read(job: DictConfig, output_dir: Path) -> Config:
    """Return the checked config that a job's launcher keys ask for, if its output goes there."""
    try:
        if not issubclass(OmegaConf.get_type(job.hydra.launcher) or dict, LauncherKeys):
            put(job, "hydra.launcher", _with_own_schema(job.hydra.launcher))
        put(job, "hydra.runtime.output_dir", str(output_dir).replace("${", r"\${"))
        # These are overrides of the app's, and are resolved with its config.
        args = _unresolved(job.hydra.launcher.restart)["args"]
        if isinstance(args, list):
            put(job, "hydra.launcher.restart.args", [])
        with as_in_job(job):
            keys = cast(LauncherKeys, OmegaConf.to_object(job.hydra.launcher))
    except OmegaConfBaseException as error:
        reason, key = str(error).partition("\n")[0], str(error.full_key)
        raise UsageError(
            f"cannot read hydra.launcher.{key.removeprefix('hydra.launcher.')} ({reason}); "
            "correct it"
        ) from None
    if isinstance(args, list):
        keys.restart.args = args
        put(job, "hydra.launcher.restart.args", args)
    return as_config(keys)


def as_config(keys: LauncherKeys) -> Config:
    """Return the checked config that asks for what hydra-submitit-launcher would."""
    resources, restart, sbatch = _submitit.translate(keys)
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
            pack=keys.pack,
            max_jobs=keys.max_jobs,
            sbatch=sbatch,
        ),
        resources=resources,
        restart=restart,
        checkpoint=keys.checkpoint,
        metrics=keys.metrics,
        tracker=keys.tracker,
        early_stop=keys.early_stop,
        hooks=keys.hooks,
    )
    config.check()
    return config


def with_launcher_keys(message: str) -> str:
    """Rename hpcseq's keys in a message, since a Hydra app would take those for its own."""
    renamed = _SAME_KEYS.sub(r"hydra.launcher.\1", message)
    return renamed.replace("resources.time=", "hydra.launcher.timeout_min=")


@contextmanager
def as_in_job(job: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` resolve as it will in the job, and `${hpcseq.dir}` to its own text."""
    is_reserved, hydra_config = "hpcseq" not in job, HydraConfig.instance()
    before = hydra_config.cfg
    with read_write(job), read_write(job.hydra):  # which also undoes what `set_config` sets
        if is_reserved:
            with open_dict(job):
                job.hpcseq = run_references.PLACEHOLDERS
        hydra_config.set_config(job)
        try:
            yield
        finally:
            hydra_config.cfg = before
            if is_reserved:
                with open_dict(job):
                    del job["hpcseq"]


def _with_own_schema(launcher: DictConfig) -> Any:
    """Return the keys of a file that has submitit's schema, or none, with hpcseq's defaults."""
    values = _unresolved(launcher)
    further = {key: values.pop(key) for key in _submitit.FURTHER_KEYS & values.keys()}
    values["additional_parameters"] = further | (values.get("additional_parameters") or {})
    if unknown := next((key for key in values if key not in _KEYS), None):
        raise UsageError(f"there is no key hydra.launcher.{unknown}; {suggest(unknown, _KEYS)}")
    is_local = getattr(OmegaConf.get_type(launcher), "__name__", "") == "LocalQueueConf"
    return OmegaConf.merge(LauncherKeys(cluster="local" if is_local else "auto"), values)


def _unresolved(section: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(section))


@cache
def _cluster_here() -> str:
    kind = launching.cluster_here()
    if kind == "local":
        notice("there is no Slurm here, so the jobs run on this machine")
    return kind
