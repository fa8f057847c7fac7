import errno
import os

import pytest

from hpcseq.diagnosis import storage_errors
from hpcseq.display import advice
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Decision, Failure
from hpcseq.supervise.keeper import checks
from tests.harness import SHORT


@pytest.mark.parametrize(
    ("code", "level", "text"),
    [
        (errno.EDQUOT, "error", "(Disk quota exceeded); free space or files under your quota"),
        (errno.ENOSPC, "error", "make room"),
        (errno.EROFS, "error", "choose another root"),
        (errno.ESTALE, "broken_host", "Stale file handle"),
    ],
)
def test_a_write_that_fails_only_at_its_sync_is_found(tmp_path, monkeypatch, code, level, text):
    def fsync(_):
        raise OSError(code, os.strerror(code))

    assert checks.room(RunFolder(tmp_path)).level == "ok"
    monkeypatch.setattr(os, "fsync", fsync)
    found = checks.room(RunFolder(tmp_path))
    assert found.level == level
    assert text in found.text
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("message", "stack", "tip"),
    [
        ("OSError: [Errno 122] Disk quota exceeded", "", "your quota"),
        ("OSError: [Errno 38] Function not implemented", "fcntl.flock(fd, 2)", "no locks"),
        ("OSError: unable to lock file, errno = 524", "", "no locks"),
        ("OSError: [Errno 38] Function not implemented", "os.link(a, b)", "restart.on"),
    ],
)
def test_a_quota_and_a_lack_of_locks_get_their_own_advice(tmp_path, message, stack, tip):
    failure = Failure("exception", message, stack=stack)
    failure.code = storage_errors.code_of(message, stack)
    assert tip in advice.for_failure(RunFolder(tmp_path), 1, failure, Decision("fail", ""))


def test_a_job_that_asked_for_gpus_does_not_fall_back_to_the_cpu(slurm_user):
    gpu = ["cluster=slurm", "resources.gpus_per_node=1", "restart.max_without_progress=1"]
    run = slurm_user.run(*SHORT, *gpu, code=1)
    assert run["step"] == 0
    assert "GPUs" in slurm_user.why(run)[0]["message"]


def test_a_setup_that_changes_a_package_gets_a_warning(user):
    user.write("site/numpy-1.0.dist-info/METADATA", "Name: numpy\nVersion: 1.0\n")
    run = user.run(f"cluster.setup=['export PYTHONPATH={user.home}/site']", "--", "true")
    assert "warning: numpy is 1.0 here but was " in user("logs", run["id"]).stdout


@pytest.mark.parametrize(("code", "is_the_hosts"), [(errno.ESTALE, True), (errno.ENOENT, False)])
def test_a_rank_that_cannot_start_on_a_broken_mount_may_start_elsewhere(code, is_the_hosts):
    assert checks.failure_to_start(OSError(code, "")).broken_host == is_the_hosts
