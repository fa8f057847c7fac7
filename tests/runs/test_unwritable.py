"""A root that refuses writes for a moment fails no run, and one that stays so is named."""

import errno
import itertools
import subprocess
from contextlib import suppress

import pytest

from hpcseq.runs import unwritable
from tests.conftest import lacking
from tests.harness import until

# Leaves a file when a write has to wait, and shortens the wait for a full disk.
HOOK = """
import os, time
from hpcseq.runs import unwritable

class Clock:
    monotonic = staticmethod(time.monotonic)
    def sleep(seconds):
        open(os.environ["TEST_USER"] + "/refused", "w").close()
        time.sleep(seconds)

unwritable.time = Clock
unwritable.TO_START.update(dict.fromkeys(unwritable.FULL, 1))
"""


@pytest.fixture
def disk(user):
    user.root.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=40m,nr_inodes=200", "tmpfs", user.root]
    if subprocess.run(mount, capture_output=True).returncode:
        lacking("only root can mount a small disk")
    user.env["PYTHONPATH"] = str(user.write("hook/sitecustomize.py", HOOK).parent)
    yield user.root
    subprocess.run(["umount", "--lazy", user.root], check=True)


def start(user, last_words):
    script = f"echo >> started; until [ -e go ]; do sleep .1; done; {last_words}"
    run = user.start("snapshot=false", "--", "sh", "-c", script)
    until(lambda: (user.home / "started").exists() and user.status(run)["ranks"])
    return run


def sit_out(user, *folders):
    """Let the program go on while the folders refuse writes, until one was refused."""
    user.shell("chattr", "+i", *folders)
    user.write("go", "")
    until((user.home / "refused").exists)
    user.shell("chattr", "-i", *folders)


def test_a_run_that_ends_meanwhile_completes_once(user, disk):
    run = start(user, "true")
    sit_out(user, disk, *filter(lambda path: path.is_dir(), disk.rglob("*")))
    assert user.wait(run)["attempt"] == 1


@pytest.mark.parametrize("folder", [".", "attempts"])
def test_a_restart_waits(user, disk, folder):
    run = start(user, "[ $HPCSEQ_ATTEMPT = 2 ] || kill -SEGV $$")
    sit_out(user, disk / run["id"] / folder)
    assert user.wait(run)["attempt"] == 2


def use_up_inodes(disk):
    with suppress(OSError):
        for number in itertools.count():
            (disk / f".filler-{number}").touch()


def test_a_lack_of_inodes_is_named(user, disk):
    run = start(user, "kill -SEGV $$")
    use_up_inodes(disk)
    user.write("go", "")
    assert "out of inodes" in user.wait(run, code=1)["reason"]
    assert user.why(run, "cause") == [("signal",), ("exception",)]


def test_a_run_can_be_cancelled_without_inodes(user, disk):
    run = start(user, "true")
    use_up_inodes(disk)
    user("cancel", run["id"])
    assert user.status(run)["state"] == "cancelled"


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ESTALE, errno.EIO])
def test_other_errors_are_not_waited_for(code):
    errors = [OSError(code, "once")]

    def write():
        if errors:
            raise errors.pop()

    with pytest.raises(OSError, match="once"):
        unwritable.retry(write)
