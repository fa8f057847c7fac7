"""These tests need a GPU. With TEST_DEVICE=cpu the same programs run without one."""

import os

import pytest

from tests.harness import REPOSITORY


@pytest.fixture(scope="session")
def gpus():
    """How many there are, or 0 on the CPU."""
    if os.environ.get("TEST_DEVICE") == "cpu":
        return 0
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.cuda.device_count()


@pytest.fixture
def user(gpus, user):
    paths = [REPOSITORY / "tests/programs", user.env.get("PYTHONPATH")]
    user.env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    user.env |= {"TEST_DEVICE": "cuda" if gpus else "cpu", "NCCL_SOCKET_IFNAME": "lo"}
    return user


@pytest.fixture
def ranks(gpus):
    """The keys for so many ranks. Too many ask for no GPU, and `programs/devices.py` shares one."""

    def keys(count):
        own_gpus = count if count <= gpus else 0
        return [f"resources.procs_per_node={count}", f"resources.gpus_per_node={own_gpus}"]

    return keys
