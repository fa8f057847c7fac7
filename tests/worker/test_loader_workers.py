import sys

import pytest

from tests.harness import program


@pytest.mark.skipif(sys.platform != "linux", reason="needs sigwaitinfo")
def test_workers_of_every_start_method_heed_sigterm_only_from_their_owner(user):
    run = user.run("restart.hang_after=20s", "restart.max_without_progress=1", *program("loaders"))
    log = user("logs", run["id"]).stdout
    assert "read [0, 0, 0] [28, 28, 28]" in log
    assert "ended with [0, 0, 0, -15]" in log
