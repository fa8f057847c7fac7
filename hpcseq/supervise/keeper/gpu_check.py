"""Whether a node's ranks can use their GPUs, and if not, whether the node is at fault."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from hpcseq.backends import device_masks
from hpcseq.config.schema import Cluster
from hpcseq.runs.records import CheckResult
from hpcseq.supervise.keeper import gpu_probe
from hpcseq.supervise.keeper.gpu_probe import Report
from hpcseq.supervise.placement import Placement

# How the ranks relate to the torch that the keeper can probe: they need it, they run on the same
# Python and may use it, or they may bring another.
Use = Literal["needed", "shared", "unknown"]
DOCTOR_ARGUMENTS = ["-m", "hpcseq.worker.probe"]


def check(placement: Placement, cluster: Cluster) -> CheckResult:
    own = {name: str(value) for name, value in cluster.env.items()}
    env, identity = device_masks.reconciled(os.environ | own), placement.run.identity

    def probe(script: str) -> Report:
        return gpu_probe.run(
            script, env, lambda: placement.run.cancel_requested(placement.submission)
        )

    torch = probe(gpu_probe.TORCH)
    use = torch_use(identity.command, identity.cwd, cluster.prefix, env.get("PATH"))
    found = judge_torch(torch, placement.gpus, env, use)
    is_rocm = torch.is_rocm or device_masks.has_amd_driver()
    if found.level == "warning" and torch.end != "interrupted" and not is_rocm:
        # This torch's word does not count, but NVIDIA's driver can still show a bad node.
        return judge_driver(probe(gpu_probe.DRIVER), placement.gpus, env) or found
    return found


def torch_use(command: Sequence[str], cwd: str, prefix: Sequence[str], path: str | None) -> Use:
    if prefix:
        return "unknown"
    if not command or list(command[1:]) == DOCTOR_ARGUMENTS:
        return "needed"
    name = command[0]
    program = Path(shutil.which(Path(cwd, name) if "/" in name else name, path=path) or "")
    # The folders, since the Pythons of all virtual environments link to the same file.
    is_beside_ours = program.parent.resolve() == Path(sys.executable).parent.resolve()
    return "shared" if is_beside_ours and program.name.startswith("python") else "unknown"


def judge_torch(torch: Report, gpus: int, env: Mapping[str, str], use: Use) -> CheckResult:
    """Judge torch's report. A torch that the ranks may not use gives only warnings."""
    if torch.end == "interrupted":
        return CheckResult("warning", f"the check of the GPUs was cut short ({torch.error})")
    if torch.gpus >= gpus:
        return CheckResult("ok", f"torch {torch.version} imports and sees {torch.gpus} GPUs")
    if problem := _setup_problem(torch, gpus, env):
        return CheckResult("error" if use == "needed" else "warning", problem)
    fault = _fault(f"torch {torch.version}".strip(), torch, gpus)
    if use == "unknown" and torch.end != "unkillable":
        return CheckResult("warning", f"hpcseq's own {fault}; the command may bring another")
    return CheckResult("broken_host", fault)


def judge_driver(driver: Report, gpus: int, env: Mapping[str, str]) -> CheckResult | None:
    """Return the node's fault, if the driver's report shows one."""
    if driver.end == "interrupted":
        return None
    if driver.end == "reported" and (
        not driver.version or driver.gpus >= gpus or _mask_problem(driver, gpus, env)
    ):
        return None
    return CheckResult("broken_host", _fault("the CUDA driver", driver, gpus))


def _setup_problem(torch: Report, gpus: int, env: Mapping[str, str]) -> str | None:
    """Return what would follow the run to any node."""
    if torch.end != "reported":
        return None
    if not torch.version:
        return f"torch does not import ({torch.error.splitlines()[0]}); reinstall it"
    if not torch.build:
        return f"GPUs were asked for, but torch {torch.version} is a CPU build; install a CUDA one"
    if "too old" in torch.error or "insufficient" in torch.error:
        return (
            f"torch {torch.version} is built for CUDA {torch.build}, which this node's driver is "
            "too old for; install a build for an older CUDA"
        )
    return _mask_problem(torch, gpus, env)


def _mask_problem(report: Report, gpus: int, env: Mapping[str, str]) -> str | None:
    if (visible := device_masks.visible(env, report.is_rocm)) is None:
        return None
    if len(visible) < gpus:
        masks = " ".join(f"{name}={env[name]}" for name in device_masks.NAMES if name in env)
        return (
            f"{masks} leaves {len(visible)} of the {gpus} GPUs asked for; "
            "unset what your shell, cluster.setup or cluster.env adds"
        )
    if report.gpus and visible[0].startswith("MIG-"):
        return (
            f"CUDA shows a process only {report.gpus} of the {gpus} MIG instances asked for; "
            "set resources.gpus_per_node=1"
        )
    return None


def _fault(name: str, report: Report, gpus: int) -> str:
    if report.end != "reported":
        verb = "crashed" if report.end == "crashed" else "hung"
        return f"{name} {verb} as it looked for GPUs ({report.error})"
    problem = f" ({report.error.splitlines()[0]})" if report.error else ""
    return f"{name} sees {report.gpus} of the {gpus} GPUs asked for{problem}"
