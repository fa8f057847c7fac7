"""The fork server of a spare node, which has no first rank."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from hpcseq.supervise import startup
from hpcseq.supervise.keeper.starter import ForkServer
from tests.harness import until

STARTUP = Path(startup.__file__).parent


@contextmanager
def spare(folder, source, **libraries):
    """Yield a spare's fork server for this program, its process, and its environment."""
    site = folder / "site-packages"
    site.mkdir()
    for name, text in libraries.items():
        (site / f"{name}.py").write_text(text)
    env = os.environ | {"PYTHONPATH": f"{STARTUP}:{site}", "HPCSEQ_STARTUP": str(STARTUP)}
    env |= {"RANK": "5", "PWD": str(folder), "PYTHONUNBUFFERED": "1"}
    server = ForkServer(env, [], is_spare=True)
    with server.server_socket:
        process = subprocess.Popen(
            [sys.executable, "-c", source],
            cwd=folder,
            env=env | {"HPCSEQ_STANDBY": server.offer},
            pass_fds=[server.server_socket.fileno()],
            start_new_session=True,
        )
    server.note_pid(process.pid)
    try:
        yield server, process, env
    finally:
        server.dismiss()
        process.wait()


def test_a_library_that_reads_the_rank_is_not_preloaded_under_another_nodes(tmp_path):
    source = (
        "import copying, keeping, json, os\n"
        "print(json.dumps([keeping.rank, copying.pid != os.getpid()]))"
    )
    copying = "import os\npid, _ = os.getpid(), dict(os.environ)"
    keeping = "import os\nrank = os.environ.get('RANK')"
    log = tmp_path / "log"
    log.touch()
    with spare(tmp_path, source, copying=copying, keeping=keeping) as (server, _, env):
        assert asyncio.run(server.fork(env | {"RANK": "2"}, [], log))
        until(lambda: log.read_text().endswith("\n"))
    assert json.loads(log.read_text()) == ["2", True]


@pytest.mark.parametrize("broken", ["library", "sitecustomize"])
def test_a_spare_that_cannot_serve_exits_without_running_the_program(tmp_path, broken):
    source = "import library\nopen('ran', 'w')"
    fails_once = "import os\nif not os.path.exists('tried'): open('tried', 'w'); raise OSError"
    with spare(tmp_path, source, **{"library": "", broken: fails_once}) as (_, process, _):
        assert process.wait() == 1
    assert not (tmp_path / "ran").exists()
