import sys

import pytest

from tests.harness import program, python


@pytest.mark.skipif(sys.platform != "linux", reason="needs sigwaitinfo")
def test_workers_of_every_start_method_heed_sigterm_only_from_their_owner(user):
    run = user.run("restart.hang_after=20s", "restart.max_without_progress=1", *program("loaders"))
    log = user("logs", run["id"]).stdout
    assert "read [0, 0, 0] [28, 28, 28]" in log
    assert "ended with [0, 0, 0, -15]" in log


def test_a_shielded_process_can_terminate_its_own_commands(user):
    source = """
import multiprocessing, os, subprocess
os.environ["HPCSEQ_SHIELDED_BY"] = str(os.getpid())
mask = ["grep", "SigBlk", "/proc/self/status"]
(worker := multiprocessing.get_context("spawn").Process(target=subprocess.run, args=[mask])).start()
worker.join()
"""
    run = user.run(*python(source))
    assert int(user("logs", run["id"]).stdout.split()[1], 16) == 0
