"""Ranks on separate hosts write one file over real NFS. `make test-nfs` runs this."""

import sys

import pytest

from tests.harness import REPOSITORY

pytestmark = pytest.mark.guest


@pytest.mark.parametrize("storage", ["nfs3", "nfs4.2"])
def test_two_hosts_write_and_verify_one_checkpoint(on_hosts, storage):
    user = on_hosts("--cgroups", "--storage", storage, slurm="26.05")
    group = ["MASTER_ADDR=n1", "MASTER_PORT=29500", "WORLD_SIZE=2", "OMP_NUM_THREADS=1"]
    program = [sys.executable, REPOSITORY / "tests/programs/sharing.py"]
    ranks = [
        user.spawn(program=["env", *group, f"RANK={rank}", *program], host=f"n{rank + 1}")
        for rank in (0, 1)
    ]
    errors = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], errors
