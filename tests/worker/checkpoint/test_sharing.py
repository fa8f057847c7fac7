import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from hpcseq.runs.block_sums import BLOCK_BYTES
from hpcseq.runs.folder import RunFolder
from hpcseq.worker import context
from hpcseq.worker.checkpoint import verifying
from hpcseq.worker.peers import Peers
from hpcseq.worker.step_controller import find_resume_checkpoint
from tests.harness import REPOSITORY


@contextmanager
def ranks(size, folder, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    command = [sys.executable, REPOSITORY / "tests/programs/sharing.py", *arguments]
    with ExitStack() as stack:
        started = []
        for rank in range(size):
            own = os.environ | env | {"RANK": str(rank), "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(command, cwd=folder, env=own, stdout=subprocess.PIPE)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield started


def test_each_rank_writes_hashes_and_verifies_only_its_share(tmp_path):
    with ranks(3, tmp_path) as started:
        assert [each.wait() for each in started] == [0, 0, 0]


@pytest.mark.parametrize("signal", [pytest.param("SIGKILL", marks=pytest.mark.slow), "SIGSTOP"])
def test_a_rank_lost_in_a_write_leaves_no_checkpoint_and_holds_up_no_emergency(tmp_path, signal):
    with ranks(2, tmp_path, "lost", signal) as (survivor, _):
        assert survivor.stdout.readline() == b"gave up, with the checkpoints []\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run of two ranks, with checkpoints of two blocks at steps 1 and 2."""
    for name, value in {"HPCSEQ_RUN_DIR": tmp_path, "HPCSEQ_ATTEMPT": 1, "WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(verifying, "_BLOCKS_PER_MARK", 1)
    run = RunFolder(tmp_path)
    for step in (1, 2):
        (draft := run.checkpoints.draft(step, run.staging_dir(1))).mkdir(parents=True)
        (draft / "model").write_bytes(bytes(2 * BLOCK_BYTES))
        run.checkpoints.commit(step, run.staging_dir(1))
    return run


def blocks_read_by(call):
    before = psutil.Process().io_counters().read_chars
    call()
    return (psutil.Process().io_counters().read_chars - before) // BLOCK_BYTES


def test_what_one_rank_has_verified_before_joining_no_rank_reads_again(run, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    beats = context.heartbeat().beats
    assert blocks_read_by(find_resume_checkpoint) == 2
    assert context.heartbeat().beats >= beats + 2
    monkeypatch.setenv("RANK", "0")
    assert blocks_read_by(find_resume_checkpoint) == 0
    assert blocks_read_by(lambda: verifying.newest_valid(run, Peers())) == 0
    monkeypatch.delenv("HPCSEQ_ATTEMPT")  # a start by hand trusts no earlier one
    assert [blocks_read_by(find_resume_checkpoint) for _ in range(2)] == [2, 2]


def test_ranks_that_ask_one_by_one_all_pass_over_a_damaged_checkpoint(run, monkeypatch):
    (run.checkpoints.path(2) / "model").write_bytes(bytes(2 * BLOCK_BYTES - 1) + b"!")
    for rank, steps in [(1, [1, 2]), (1, [1, 2]), (0, [1]), (1, [1])]:
        monkeypatch.setenv("RANK", str(rank))
        assert find_resume_checkpoint() == run.checkpoints.path(1)
        assert run.checkpoints.steps() == steps
