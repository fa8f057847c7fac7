"""Many `Run` objects share Slurm's answers, and none of them is wrong for it."""

import math
import shutil
from pathlib import Path

import pytest

import hpcseq
from hpcseq.api import states

HELD = ["cluster=slurm", "cluster.sbatch.hold=true", "snapshot=false"]


@pytest.fixture(autouse=True)
def user_in_this_process(slurm_user, monkeypatch):
    slurm_user.wrap("squeue", f'echo >> {slurm_user.home}/calls; real "$@"')
    slurm_user.write("calls", "")
    monkeypatch.chdir(slurm_user.home)
    for name in ("HPCSEQ_ROOT", "PATH", "SLURM_CONF"):
        monkeypatch.setenv(name, slurm_user.env[name])
    # An answer that never expires shows what the passing of time would hide.
    monkeypatch.setattr(states, "_MAX_AGE_S", math.inf)
    states.STATES._clear()
    yield
    states.STATES._clear()


def held(*overrides):
    return hpcseq.submit(*HELD, *overrides, command=["true"])


def with_calls(ask):
    """What `ask` returns, and how often it called squeue."""
    before = Path("calls").stat().st_size
    return ask(), Path("calls").stat().st_size - before


def test_the_states_of_many_runs_take_one_call():
    runs = held("seed=range(20)") + held("name=other") + held("name=third")
    assert with_calls(lambda: [run.state for run in runs * 2]) == (["queued"] * 44, 1)


def test_runs_that_are_opened_one_at_a_time_take_a_fixed_number_of_calls():
    dirs = [run.dir for run in held("seed=range(20)")]
    for _ in range(2):
        found, calls = with_calls(lambda: [hpcseq.Run(each).state for each in dirs])
        assert found == ["queued"] * 20
        assert calls <= 4


def test_a_state_follows_what_this_process_did_to_the_run(slurm_user):
    cancelled, waited_for = held("seed=1,2")
    assert cancelled.state == waited_for.state == "queued"
    cancelled.cancel()
    assert cancelled.state == "cancelled"
    slurm_user.shell("scancel", slurm_user.status({"id": waited_for.id})["job_id"])
    assert waited_for.wait() == waited_for.state == "cancelled"
    again, new = held("seed=1,3")
    assert [run.state for run in (cancelled, again, new)] == ["queued"] * 3
    assert waited_for.state == "cancelled"


def test_a_state_follows_what_others_did_to_the_run(slurm_user, monkeypatch):
    run, other = held("seed=1,2")
    assert run.state == "queued"
    slurm_user("cancel", run.id)
    assert hpcseq.Run(run.dir).state == run.state == "cancelled"
    slurm_user("resume", run.id)
    monkeypatch.setattr(states, "_MAX_AGE_S", 0)
    assert run.state == other.state == "queued"
    slurm_user("cancel", other.id)
    assert other.state == "cancelled"


def test_a_damaged_or_deleted_run_spoils_only_its_own_state():
    whole, damaged, deleted = held("seed=1,2,3")
    (damaged.dir / "submissions/1/submission.json").write_text("{")
    shutil.rmtree(deleted.dir)
    assert (whole.state, deleted.state) == ("queued", "failed")
    with pytest.raises(hpcseq.UsageError):
        _ = damaged.state


def test_an_outage_is_told_once_and_another_runs_damage_not_at_all(slurm_user, monkeypatch, capsys):
    run, damaged = held("seed=1,2")
    (damaged.dir / "submissions/1/submission.json").write_text("{")
    slurm_user.wrap("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    monkeypatch.setattr(states, "_MAX_AGE_S", 0)
    capsys.readouterr()
    assert [run.state for _ in range(3)] == ["queued"] * 3
    [line] = capsys.readouterr().err.splitlines()
    assert "Slurm cannot be asked" in line
