import pytest

from hpcseq.supervise import checks
from hpcseq.supervise.checks import Torch
from tests.harness import SHORT

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."


@pytest.mark.parametrize(
    ("torch", "level", "text"),
    [
        (Torch("2.13.0", "13.0", gpus=8), "ok", "sees 8 GPUs"),
        (Torch("2.13.0", "13.0", gpus=7), "broken_host", "sees 7 of the 8 GPUs"),
        (Torch("2.13.0", "13.0", error=OLD_DRIVER), "error", "built for CUDA 13.0"),
        (Torch("2.13.0+cpu"), "error", "a CPU build"),
        (Torch(error="ImportError: libcudnn.so.9"), "error", "libcudnn.so.9"),
    ],
)
def test_torch_is_checked_against_the_gpus_asked_for(torch, level, text):
    found = checks.devices(torch, gpus=8, is_ours=True)
    assert found.level == level
    assert text in found.text


def test_a_job_that_asked_for_gpus_does_not_fall_back_to_the_cpu(slurm_user):
    gpu = ["cluster=slurm", "resources.gpus_per_node=1", "restart.max_without_progress=1"]
    run = slurm_user.run(*SHORT, *gpu, code=1)
    assert run["step"] == 0
    assert "GPUs" in slurm_user.why(run)[0]["message"]


def test_a_setup_that_changes_a_package_gets_a_warning(user):
    user.write("site/numpy-1.0.dist-info/METADATA", "Name: numpy\nVersion: 1.0\n")
    run = user.run(f"cluster.setup=['export PYTHONPATH={user.home}/site']", "--", "true")
    assert "warning: numpy is 1.0 here but was " in user("logs", run["id"]).stdout
