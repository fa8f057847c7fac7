"""After `--fresh` or a deletion, the old job or queue leaves the new run of that id alone."""

import shutil
from pathlib import Path

import psutil
import pytest

from hpcseq.runs.folder import Claim
from hpcseq.runs.records import Submission
from tests.harness import program, until

HELD = ["cluster=slurm", "cluster.sbatch.hold=true"]


@pytest.mark.parametrize(
    ("claim", "matches"),
    [
        (Claim(1, "now"), True),
        (Claim(1, "now", "8"), True),
        (Claim(1, "before"), False),
        (Claim(1, "before", "6"), False),
        (Claim(1, "before", "7"), True),  # it submitted the job that has the run now
    ],
)
def test_a_job_knows_its_submission_by_the_batch(claim, matches):
    assert claim.matches(Submission(1, False, "now", 0, {}, earlier_jobs=["7"])) == matches


def test_an_old_queue_passes_over_a_fresh_run(slurm_user):
    user, command = slurm_user, program("bare", "pause")
    sweep = ["-m", "seed=1,2", "cluster.max_parallel=1"]
    first, second = user.json("run", "--detach", *sweep, *command)
    user("cancel", second["id"])
    user.start("--fresh", "seed=2", *HELD, *command)
    user.release(first)
    until(lambda: not user.processes() or Path(second["dir"], "attempts").exists())
    assert not Path(second["dir"], "attempts").exists()


def test_an_old_job_that_is_revived_passes_over_a_fresh_run(slurm_user):
    user = slurm_user
    old = user.start("cluster=slurm", "cluster.setup=['test -e mended']", "--", "true")
    user.wait(old, code=1)
    new = user.start("--fresh", *HELD, "--", "true")
    user.write("mended", "")
    until(lambda: not user.shell("squeue", "-h", "-j", old["job_id"]))
    user.shell("scontrol", "requeue", old["job_id"])
    user.shell("scontrol", "update", f"JobId={old['job_id']}", "StartTime=now")
    until(lambda: not user.shell("squeue", "-h", "-j", old["job_id"]))
    assert "is gone from" in next(user.root.glob(f".jobs/*/{old['job_id']}_0_log.out")).read_text()
    assert not Path(new["dir"], "attempts").exists()


@pytest.mark.parametrize(("cluster", "deleted"), [("local", "run"), ("slurm", "root")])
def test_the_ranks_of_a_deleted_run_are_gone_before_its_id_is_used_again(
    slurm_user, cluster, deleted
):
    user, command = slurm_user, program("bare", "pause")
    old = user.paused(user.start(f"cluster={cluster}", *command))
    rank = psutil.Process(old["ranks"][0]["pid"])
    shutil.rmtree(old["dir"] if deleted == "run" else user.root)
    new = user.start(*HELD, *command)
    assert not rank.is_running()
    assert (new["id"], new["state"]) == (old["id"], "queued")


def test_deleting_a_run_ends_it_and_the_wait_for_it_but_not_its_sibling(user):
    sweep = ["-m", "seed=1,2", "cluster.max_parallel=1"]
    waiting = user.spawn("run", *sweep, *program("bare", "pause"))
    until(lambda: list(user.root.glob("*/paused-1")))
    first, second = user.json("status")
    user.release(second)
    shutil.rmtree(user.paused(first)["dir"])
    complaint = waiting.communicate()[1]
    assert (
        complaint.splitlines()[-1]
        == f"hpcseq: the records of {first['id']} were deleted, which ends a run"
    )
    assert waiting.returncode == 1
    assert [run["state"] for run in user.json("status")] == ["completed"]
    assert not Path(first["dir"]).exists()


def test_a_child_names_a_parent_that_was_deleted_and_started_anew(user):
    parent = user.paused(user.start("name=parent", *program("bare", "pause")))
    child = user.start("after=parent", "--", "true")
    shutil.rmtree(parent["dir"])
    until(lambda: not user.processes())
    user.release(user.start("name=parent", *program("bare", "pause")))
    assert user.status(child)["reason"].endswith("which was deleted and started anew")
    user.wait(parent)


DELETES_AT_THE_RENDEZVOUS = """
import shutil
from hpcseq.runs import files

def write(path, *rest, real=files.write, **named):
    if path.name.startswith("rendezvous"):
        return shutil.rmtree(path.parents[2])
    real(path, *rest, **named)
files.write = write
"""


def test_keepers_exit_if_their_run_is_deleted_before_they_have_met(user):
    hook = user.write("hook/sitecustomize.py", DELETES_AT_THE_RENDEZVOUS)
    user.env["PYTHONPATH"] = str(hook.parent)
    assert "were deleted" in user("run", "--", "true", code=1).stderr
    user.assert_nothing_is_left()
