import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from hpcseq.runs import block_sums
from hpcseq.runs.block_sums import BLOCK_BYTES
from hpcseq.runs.folder import RunFolder
from hpcseq.worker import context
from hpcseq.worker.checkpoint import state, verifying
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import NO_BEST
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
        assert b"gave up, with the checkpoints []\n" in survivor.stdout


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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_own_plugin", [False, True])
def test_lightnings_file_is_hashed_as_it_is_written_unless_a_plugin_saves(tmp_path, has_own_plugin):
    from lightning.pytorch import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel
    from lightning.pytorch.plugins.io import TorchCheckpointIO

    from hpcseq.lightning import _LightningWriter

    class Plugin(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **options):
            super().save_checkpoint(checkpoint | {"plugin": True}, *args, **options)

    trainer = Trainer(accelerator="cpu", barebones=True, plugins=[Plugin()] * has_own_plugin)
    trainer.strategy.connect(BoringModel())
    staged, file = _LightningWriter(trainer, Peers()).stage(tmp_path, NO_BEST), "lightning.ckpt"
    assert (file in staged.known) != has_own_plugin
    assert staged.write() == {file: block_sums.of_file(tmp_path / file)}
    assert ("plugin" in state.read(tmp_path / file)) == has_own_plugin
    assert "save_checkpoint" not in vars(trainer.strategy.checkpoint_io)
