import threading
from fractions import Fraction
from unittest.mock import Mock

import pytest
import torch

from hpcseq.runs.block_sums import HashingFile
from hpcseq.runs.checkpoints import OBJECTS_FILE
from hpcseq.runs.folder import RunFolder
from hpcseq.worker import context
from hpcseq.worker.checkpoint import saver, shards, state
from hpcseq.worker.checkpoint.hashing import WrittenByLibrary
from hpcseq.worker.checkpoint.loop_state import LoopState
from hpcseq.worker.checkpoint.saver import Saver, SaveRequest
from hpcseq.worker.checkpoint.writer import LoopWriter
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import NO_BEST, ProgressLog
from hpcseq.worker.step_controller import StepController


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCSEQ_RUN_DIR", str(tmp_path))
    return RunFolder(tmp_path)


def new_saver(run):
    return Saver(run, Peers(), ProgressLog(run, rank=0, step=0), step=0)


def test_a_large_state_is_written_as_it_was_while_training_goes_on(run, monkeypatch):
    model = torch.nn.Embedding(3000, 1000)
    writer, own = LoopWriter({"model": model}, LoopState({}), Peers()), new_saver(run)
    may_write, write = threading.Event(), state.write
    monkeypatch.setattr(state, "write", lambda *what: may_write.wait() and write(*what))
    for step in (1, 2):
        may_write.clear()
        model.weight.data.fill_(step)
        own.save(writer, SaveRequest(step, NO_BEST, pace=None))
        model.weight.data.zero_()
        assert step not in run.checkpoints.steps()
        may_write.set()
        assert own.confirm()
        saved = state.read(run.checkpoints.path(step) / OBJECTS_FILE)["model"]["weight"]
        assert saved.unique().tolist() == [step]
        assert run.checkpoints.damage(step) is None


def test_a_fenced_attempt_commits_nothing_though_a_library_makes_its_folder_anew(run, monkeypatch):
    monkeypatch.setenv("HPCSEQ_ATTEMPT", "1")
    run.staging_dir(1).mkdir(parents=True)

    def stage(draft, _):
        run.fence(1)
        draft.mkdir(parents=True)
        (draft / "model").touch()
        return WrittenByLibrary(draft, Peers())

    with pytest.raises(SystemExit, match="a later attempt"):
        new_saver(run).save(Mock(stage=stage), SaveRequest(1, NO_BEST, pace=None))
    assert run.checkpoints.steps() == []


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_shards_do_not_bring_back_a_staging_folder_that_was_revoked(tmp_path):
    with pytest.raises(FileNotFoundError):
        shards.write({"a": torch.ones(1)}, tmp_path / "staging/draft", None, HashingFile)
    assert not (tmp_path / "staging").exists()


def test_a_state_that_could_not_be_loaded_again_is_refused_at_the_first_save(run):
    objects = {"odd": Mock(state_dict=lambda: {"share": Fraction(1, 3)})}
    with pytest.raises(TypeError, match=r"holds fractions\.Fraction"):
        LoopWriter(objects, LoopState({}), Peers()).stage(run.dir, NO_BEST)


@pytest.mark.parametrize(
    ("stall_s", "write_s", "interval_s"), [(0.01, 1, 60), (2, 1, 400), (0.1, 49.9, 500)]
)
def test_the_interval_follows_the_cost_of_a_save(run, monkeypatch, stall_s, write_s, interval_s):
    now, may_write = [0.0], threading.Event()
    monkeypatch.setattr(saver, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def write():
        may_write.wait()
        now[0] += write_s
        return {}

    def stage(*_):
        now[0] += stall_s
        return Mock(write=write, is_large=True)

    own = new_saver(run)
    own.save(Mock(stage=stage), SaveRequest(1, NO_BEST, pace=None))
    may_write.set()
    own.wait()
    now[0] = stall_s + interval_s - 1
    assert not own.is_due(2)
    now[0] += 2
    assert own.is_due(3)
    assert context.heartbeat().save_s == pytest.approx(stall_s + write_s)


def test_a_last_checkpoint_that_failed_in_the_background_is_written_again(run, monkeypatch):
    monkeypatch.setattr(StepController, "current", None)
    controller, outcomes = StepController(Peers(), 0), [OSError("the disk is full"), None]

    def write():
        if error := outcomes.pop(0):
            raise error
        return {}

    controller.start(1)
    controller.begin_step(1)
    for is_last in (False, True):
        controller.save(Mock(stage=lambda *_: Mock(write=write, is_large=True)), is_last)
    controller.finish()
    assert run.checkpoints.steps() == [1]
