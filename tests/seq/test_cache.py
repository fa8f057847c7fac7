import errno
import fcntl
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hpcseq.seq.cache import Cache


def test_a_hundred_askers_at_once_fill_it_once(tmp_path):
    calls = []
    with ThreadPoolExecutor(100) as pool:
        folders = set(pool.map(lambda _: Cache(tmp_path).once("a", 1, calls.append), range(100)))
    assert (len(calls), len(folders)) == (1, 1)


def test_a_maker_that_is_killed_leaves_nothing_in_the_way(tmp_path):
    script = (
        "import os, pathlib; from hpcseq.seq.cache import Cache; Cache(pathlib.Path()).once("
        "'a', 1, lambda folder: ((folder / 'half').touch(), os.kill(os.getpid(), 9)))"
    )
    killed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    folder = Cache(tmp_path).once("a", 1, lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_without_locks_the_first_to_finish_wins(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks here")

    def overtaken(folder):
        (folder / "loser").touch()
        Cache(tmp_path).once("a", 1, lambda folder: (folder / "winner").touch())

    monkeypatch.setattr(fcntl, "flock", flock)
    assert [path.name for path in Cache(tmp_path).once("a", 1, overtaken).iterdir()] == ["winner"]
