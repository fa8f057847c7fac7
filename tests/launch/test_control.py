"""A cancel takes effect or fails, and a run that is being cancelled can be resumed."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from hpcseq.launch import control
from hpcseq.monitor.status import Status
from hpcseq.runs.folder import RunFolder
from tests.harness import program, until


def test_a_cancel_that_failed_has_no_later_effect(slurm_user):
    run = slurm_user.start("cluster=slurm", *program("bare", "pause"))
    slurm_user.paused(run)
    slurm_user.wrap("scancel", "echo Unable to contact slurm controller >&2; exit 1")
    assert "Unable to contact" in slurm_user.refused("cancel", run["id"])
    slurm_user.unwrap()
    slurm_user.release(run)
    assert slurm_user.wait(run)["attempt"] == 1


def test_a_resume_just_after_scancel_waits_for_the_job_and_resumes(slurm_user):
    slow_to_stop = "trap '' TERM; touch up; until [ -e go ]; do sleep .1; done"
    run = slurm_user.start("cluster=slurm", "--", "sh", "-c", slow_to_stop)
    until(Path(slurm_user.home, "up").exists)
    slurm_user.shell("scancel", run["job_id"])
    resuming = slurm_user.spawn("resume", "--wait", run["id"])
    assert resuming.stderr.readline() == f"hpcseq: waiting for {run['id']} to stop\n"
    slurm_user.write("go", "")
    resuming.communicate()
    assert (resuming.returncode, slurm_user.status(run)["attempt"]) == (0, 2)


def test_waiting_backs_off_and_keeps_its_timeout(monkeypatch):
    pauses, run = [], RunFolder(Path("run"))
    monkeypatch.setattr(
        control, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append)
    )
    live = Status(run, "queued", None, None)
    monkeypatch.setattr(control.Observer, "look", lambda self, runs: [live])
    with pytest.raises(TimeoutError):
        control.wait([run], timeout_s=3600)
    assert max(pauses[:20]) < 0.2
    assert len(pauses) < 1000
    assert sum(pauses) == pytest.approx(3600)
