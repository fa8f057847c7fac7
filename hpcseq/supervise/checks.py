"""Cheap checks of a node, made before its ranks start and by `hpcseq doctor`."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from typing import Literal, NamedTuple

from hpcseq.config.schema import Cluster
from hpcseq.runs.records import Failure, Finding
from hpcseq.runs.run import Run
from hpcseq.supervise.post import Post

_PACKAGES = ("hpcseq", "numpy", "sentencepiece", "submitit", "torch")
MIN_FREE_MB = 10
_PROBE_S = 600
# In a process of its own: keepers stay small, and a broken driver can hang or crash its caller.
_TORCH_PROBE = """
import json, torch
report = {"version": torch.__version__, "build": torch.version.cuda or torch.version.hip}
try:
    torch.cuda.init()
    report["gpus"] = torch.cuda.device_count()
except Exception as error:
    report["error"] = str(error)
print(json.dumps(report))
"""


class Torch(NamedTuple):
    version: str = ""
    build: str | None = None  # of CUDA or ROCm
    gpus: int = 0
    error: str = ""


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "none"
    return found


def before_attempt(post: Post, cluster: Cluster) -> list[Finding]:
    """One keeper checks for its node. Without GPUs, the rank's own import is the test of torch."""
    if post.local_rank or not (submission := post.run.submission()):
        return []
    findings = [same_versions(submission.versions), room(post.run)]
    if post.gpus:
        torch = probe_torch(**{name: str(value) for name, value in cluster.env.items()})
        is_ours = not (post.run.identity.command or cluster.prefix)
        findings.append(devices(torch, post.gpus, is_ours))
    return findings


def refusal(findings: Sequence[Finding]) -> Failure | None:
    for found in findings:
        if found.level == "error":
            return Failure("exception", found.text)
        if found.level == "broken_host":
            return Failure("device", found.text, broken_host=True)
    return None


def same_versions(submitted: Mapping[str, str]) -> Finding:
    """Warn of changed versions. An upgrade or a `module load` is no reason to fail a run."""
    here = versions()
    changes = [
        f"{name} is {here[name]} here but was {version} at submission"
        for name, version in submitted.items()
        if here.get(name, version) != version
    ]
    if changes:
        return Finding("warning", "; ".join([*changes, "results may differ"]))
    return Finding("ok", f"Python {here['python']} and the packages match the submitter's")


def room(run: Run) -> Finding:
    folder, free_mb = run.dir, run.free_mb()
    if not os.access(folder, os.W_OK):
        return Finding("error", f"{folder} is not writable from this node; choose another root")
    if free_mb < MIN_FREE_MB:
        return Finding("error", f"only {free_mb} MB are free under {folder}; make room and resume")
    return Finding("ok", f"the root is shared and writable, with {free_mb / 1024:.1f} GB free")


@cache
def probe_torch(**variables: str) -> Torch:
    command, env = [sys.executable, "-c", _TORCH_PROBE], os.environ | variables
    try:
        probe = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_PROBE_S)
    except subprocess.TimeoutExpired:
        return Torch("?", "?", error=f"CUDA did not start within {_PROBE_S} s")
    if probe.returncode:
        return Torch(error=probe.stderr.strip().rpartition("\n")[2] or "it crashed")
    return Torch(**json.loads(probe.stdout.splitlines()[-1]))


def devices(torch: Torch, gpus: int, is_ours: bool) -> Finding:
    """Whether torch can use the GPUs asked for. A user's command may bring a torch of its own."""
    level: Literal["error", "warning"] = "error" if is_ours else "warning"
    if not torch.version:
        return Finding(level, f"torch does not import ({torch.error}); reinstall it")
    name = f"torch {torch.version}"
    if torch.gpus >= gpus:
        return Finding("ok", f"{name} imports" + f" and sees {torch.gpus} GPUs" * bool(gpus))
    if not torch.build:
        return Finding(level, f"GPUs were asked for, but {name} is a CPU build; install a CUDA one")
    if "too old" in torch.error or "insufficient" in torch.error:
        return Finding(
            level,
            f"{name} is built for CUDA {torch.build}, which this node's driver is too old for; "
            "install a build for an older CUDA",
        )
    problem = f" ({torch.error.splitlines()[0]})" if torch.error else ""
    return Finding("broken_host", f"{name} sees {torch.gpus} of the {gpus} GPUs asked for{problem}")
