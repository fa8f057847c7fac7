"""A restart from memory over real NFS, under a real cgroup limit. `make test-nfs` runs this."""

import pytest

from tests.cluster.hosts import TWO_NODES
from tests.harness import python, until
from tests.supervise.test_restart_from_memory import LARGE, log, resumed_from, valid_steps, warnings

pytestmark = [pytest.mark.guest, pytest.mark.timeout(900)]

# Shared memory cannot be dropped, unlike the page cache of a file.
FILLING = """
import os, tempfile
from hpcseq.supervise.keeper.usage.room import FreeMemory
for descriptor in (None, tempfile.mkstemp(dir=".")[0], os.memfd_create("held")):
    for _ in range(100 if descriptor else 0):
        os.write(descriptor, bytes(1 << 20))
    print(FreeMemory().read_mb())
"""


def test_the_room_follows_the_cgroup_and_a_step_is_written_behind_over_nfs(on_hosts):
    user = on_hosts("--cgroups", "--storage", "nfs4.2", slurm="26.05")
    printed = user.shell("srun", "--mem=400M", *python(FILLING)[1:])
    free_mb, with_a_file_mb, with_memory_mb = map(float, printed.split())
    assert 300 < free_mb < 400
    assert with_a_file_mb == pytest.approx(free_mb, abs=20)
    assert with_memory_mb == pytest.approx(free_mb - 100, abs=20)

    script = user.write("large.py", LARGE)
    plan = ["1:0:7:die", "2:0:9:pause"]
    run = user.start(*TWO_NODES, "resources.mem=2G", "--", user.python, script, *plan)
    until(lambda: valid_steps(run) == [6], timeout_s=600)
    user.release(run, attempt=2)
    user.wait(run)
    assert "saved step 6 to memory" in log(run, 1) and "wait for the disk" not in log(run, 2)
    assert (resumed_from(run), warnings(run), valid_steps(run)[-1]) == ([6], [], 12)
