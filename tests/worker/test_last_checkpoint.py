"""A run is completed only with a last checkpoint, and that holds all that the loop did."""

import errno
import os
from pathlib import Path
from signal import SIGTERM
from unittest import mock

import pytest

import hpcseq
from hpcseq.runs import files
from hpcseq.runs.checkpoints import Checkpoints
from hpcseq.runs.folder import RunFolder
from hpcseq.worker.checkpoint import saver
from hpcseq.worker.checkpoint.writer import StagedState
from tests.harness import REPOSITORY, python, until
from tests.worker.loop_parts import EPOCHS, NEVER, PROCESSES, STEPS, Fault, Parts, result

# While the file `full` exists, no checkpoint fits, though a small file does.
FILLING = """
import os, resource, torch, faults, hpcseq
from hpcseq.worker.checkpoint import saver

saver._LAST_SAVE_PAUSES_S = (0,)

def follow_the_disk():
    limit = 10_000 if os.path.exists("full") else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

loop = hpcseq.Loop(model=torch.nn.Linear(100, 100))
for step in loop.steps(7):
    if step in (3, 5) and os.environ["HPCSEQ_ATTEMPT"] == "1":
        open(f"at-{step}", "w").close()
        faults.pause(until=lambda: os.path.exists(f"past-{step}"))
    follow_the_disk()
open("after-the-loop", "w").close()
"""


def test_a_failing_save_shows_until_one_succeeds_and_the_last_must_succeed(user):
    user.env["PYTHONPATH"] = str(REPOSITORY / "tests/programs")
    full = user.write("full", "")
    run = user.start("checkpoint.every=2", *python(FILLING))
    until((user.home / "at-3").exists)
    assert "cannot save" in user("status", run["id"]).stdout
    full.unlink()
    user.write("past-3", "")
    until((user.home / "at-5").exists)
    assert "cannot save" not in user("status", run["id"]).stdout
    full.touch()
    user.write("past-5", "")
    assert user.wait(run, code=1)["state"] == "failed"
    assert "checkpoint of step 7: [Errno 27] File too large" in user.why(run)[0]["message"]
    assert (user.home / "after-the-loop").exists()  # it might have saved the weights elsewhere
    full.unlink()
    assert "resuming from step 4" in user("resume", run["id"]).stdout
    assert Checkpoints(Path(run["dir"], "checkpoints")).last_step() == 7


@pytest.mark.parametrize("renames", [0, 1, 2])
@pytest.mark.parametrize("is_tried_again", [False, True])
def test_a_fault_while_a_checkpoint_is_replaced_leaves_one(
    tmp_path, monkeypatch, renames, is_tried_again
):
    checkpoints, move = Checkpoints(tmp_path / "checkpoints"), files.move
    left = list(range(renames))

    def save(text, staging):
        (draft := checkpoints.draft(1, staging)).mkdir(parents=True)
        (draft / "weights").write_text(text)
        checkpoints.commit(1, staging, replaces=text != "old")

    def move_or_die(source, target):
        if source.is_dir():
            left.pop()
        return move(source, target)

    save("old", tmp_path / "first")
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(files, "move", move_or_die)
        save("new", tmp_path / "second")
    if is_tried_again:
        save("newest", tmp_path / "third")
    assert checkpoints.prepare_resume(tmp_path / "first") == 1
    expected = "newest" if is_tried_again else "new" if renames else "old"
    assert (checkpoints.path(1) / "weights").read_text() == expected


def finish_during_an_outage(folder):
    os.environ["HPCSEQ_RUN_DIR"], saver._LAST_SAVE_PAUSES_S = str(folder), (0, 0)
    outage = [OSError(errno.EIO, "")] * 2 + [mock.DEFAULT]
    with mock.patch.object(StagedState, "_write_files_of_rank_0", side_effect=outage):
        list(hpcseq.Loop().steps(1))


def test_the_last_save_is_tried_again(tmp_path):
    attempt = PROCESSES.Process(target=finish_during_an_outage, args=[tmp_path])
    attempt.start()
    attempt.join()
    run = RunFolder(tmp_path)
    assert (attempt.exitcode, run.checkpoints.steps(), run.warnings.read()) == (0, [1], [])


def test_the_last_checkpoint_holds_the_last_epochs_end():
    parts = Parts(averaging="bottom", validation="bottom")
    (saved, *rest), _ = result(parts, [Fault("step", STEPS, SIGTERM)], 5)
    assert saved["average"]["n_averaged"] == EPOCHS
    assert (saved, *rest) == result(parts, [], NEVER)[0]


# The disk fills up as a checkpoint is flushed, which is where NFS tells of it.
FULL_AFTER_STEP_15 = """
import errno, runpy, sys
from hpcseq.runs import files
from hpcseq.worker.checkpoint import saver

def sync(path, sync=files.sync):
    if path.parent.name.isdecimal() and path.name == "format.txt" and int(path.parent.name) > 15:
        raise OSError(errno.ENOSPC, "No space left on device")
    sync(path)

files.sync, saver._LAST_SAVE_PAUSES_S = sync, (0,)
runpy.run_path(sys.argv[1])
"""


@pytest.mark.parametrize("name", ["lightning_trainer", "huggingface_trainer"])
def test_a_trainer_without_its_last_checkpoint_is_not_completed(user, name):
    example = REPOSITORY / "examples" / f"{name}.py"
    run = user.run("checkpoint.every=15", *python(FULL_AFTER_STEP_15), example, code=1)
    assert "checkpoint of step 40: [Errno 28] No space" in user.why(run)[0]["message"]
