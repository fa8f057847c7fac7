import os
import resource
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.harness import SHORT, program, result


def test_failed_writes_spare_the_last_good_checkpoint(user, undisturbed):
    plan = program("trainer", "pause:step=10:attempt=1", "null:step=22:attempt=1")
    run = user.start(*SHORT, *plan)
    rank = psutil.Process(user.paused(run)["ranks"][0]["pid"])
    rank.rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # writes past this fail half way
    user.release(run)
    assert result(user.wait(run)) == undisturbed(1)
    first_log = user("logs", run["id"], "--attempt", 1).stdout
    assert "could not write the checkpoint of step 20: [Errno 27] File too large" in first_log
    assert "resuming from step 8" in user("logs", run["id"]).stdout


def test_a_flipped_bit_and_a_truncation_fall_back_to_the_checkpoint_before(user, undisturbed):
    run = user.start(*SHORT, "checkpoint.keep=3", *program("trainer", "pause:step=14:attempt=1"))
    pid = user.paused(run)["ranks"][0]["pid"]
    older, newer = (Path(run["dir"], f"checkpoints/{step:08d}/objects.pt") for step in (8, 12))
    content = bytearray(newer.read_bytes())
    content[len(content) // 2] ^= 1
    newer.write_bytes(content)
    os.truncate(older, 1000)
    os.kill(pid, signal.SIGKILL)
    assert result(user.wait(run)) == undisturbed(1)
    log = user("logs", run["id"]).stdout
    assert log.count("warning: skipping") == 2
    assert "resuming from step 4" in log


def test_steps_redone_after_a_fall_back_count_as_progress(user):
    plan = ["pause:step=14:attempt=1", "null:step=6:attempt=2", "null:step=10:attempt=3"]
    run = user.start(*SHORT, "restart.max_without_progress=2", *program("trainer", *plan))
    pid = user.paused(run)["ranks"][0]["pid"]
    for manifest in Path(run["dir"]).glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    os.kill(pid, signal.SIGKILL)
    assert user.wait(run)["attempt"] == 4


def test_a_rank_that_lingers_from_an_earlier_attempt_can_write_nothing(user, undisturbed):
    command = program("trainer", "pause:step=6:attempt=1", "pause:step=10:attempt=2")
    run = user.start(*SHORT, *command)
    rank = psutil.Process(user.paused(run)["ranks"][0]["pid"])
    # As on a node that is cut off: the rank lives on, and nothing that could end it does.
    others = [process for process in user.processes() if process != rank]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in others:
            action(process)
    psutil.wait_procs(others)
    user("resume", run["id"], "--detach")
    user.paused(run, attempt=2)
    files = ["find", "checkpoints", "metrics.jsonl", "-type", "f", "-exec", "cksum", "{}", "+"]
    before = subprocess.check_output(files, cwd=run["dir"])
    user.release(run, attempt=1)
    rank.wait()
    assert subprocess.check_output(files, cwd=run["dir"]) == before
    assert "a later attempt has taken" in user("logs", run["id"], "--attempt", 1).stdout
    user.release(run, attempt=2)
    assert result(user.wait(run)) == undisturbed(1)


@pytest.fixture
def small_disk(user):
    user.root.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", user.root]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("only root can mount a small disk")
    yield user.root
    subprocess.run(["umount", "--lazy", user.root], check=True)


def test_a_disk_that_stays_full_is_named_and_the_run_resumes_once_it_has_room(
    user, small_disk, undisturbed
):
    run = user.start(*SHORT, *program("trainer", "pause:step=10:attempt=1"))
    user.paused(run)
    subprocess.run(["cp", "/dev/zero", small_disk / "filler"], capture_output=True)
    user.release(run)
    user.wait(run, code=1)
    assert "No space left on device" in user.why(run)[0]["message"]
    (small_disk / "filler").unlink()
    shown = user("resume", run["id"]).stdout
    assert "resuming from step 8" in shown
    assert "attempt 1" not in shown
    assert result(run) == undisturbed(1)
