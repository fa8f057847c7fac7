"""A run's state is right whatever Slurm remembers."""

import os
import signal
from pathlib import Path

from hpcseq import backends
from hpcseq.monitor.status import Observer
from hpcseq.runs.folder import RunFolder
from tests.harness import program, until

HELD = ["-m", "cluster=slurm", "cluster.sbatch.hold=true"]


def files(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_states_hold_after_slurm_has_forgotten_the_jobs(on_own_cluster):
    user = on_own_cluster("MinJobAge=2")
    user.start("cluster=slurm", "name=fine", "--", "true")
    silent = user.start(
        "cluster=slurm", "name=silent", "cluster.setup=['kill -9 $$']", "--", "true"
    )
    dropped = user.start(*HELD, "--", "true")
    user.shell("scancel", dropped["job_id"])
    until(lambda: not user.shell("squeue", "-h", "-t", "all"))
    assert [run["state"] for run in user.json("status")] == ["completed", "failed", "cancelled"]
    assert "was forgotten" in user.status(silent)["reason"]


def test_with_the_controller_down_it_says_so_and_changes_nothing(on_own_cluster):
    user = on_own_cluster("MessageTimeout=2")
    run = user.start(*HELD, "--", "true")
    controller = Path(user.env["SLURM_CONF"]).with_name("slurmctld.pid")
    os.kill(int(controller.read_text()), signal.SIGKILL)
    before = files(user.root)
    shown = user("status")
    assert "Slurm cannot be asked" in shown.stderr
    assert f"{run['id']}  queued" in shown.stdout
    assert "nothing to remove" in user("clean", "--yes", "--all").stderr
    assert "does not answer" in user.refused("run", *HELD, "seed=1", "--", "true")
    assert files(user.root) == before


def test_a_job_id_that_is_now_a_strangers_is_not_the_run(slurm_user):
    run = slurm_user.start(*HELD, "--", "true")
    slurm_user.shell("scancel", run["job_id"])
    stranger = slurm_user.shell("sbatch", "--parsable", "--hold", "--wrap", "true")
    [record] = slurm_user.root.glob(".jobs/*/handover/handover.json")
    record.write_text(f'{{"job": "{stranger}"}}')
    assert slurm_user.status(run)["state"] == "cancelled"


def test_many_runs_take_two_calls_and_show_why_they_wait(slurm_user):
    sweep = ["seed=range(20)", "resources.nodes=1,2,3", "cluster.sbatch.begin=now+1hour"]
    runs = slurm_user.json("run", "-m", "cluster=slurm", *sweep, *program("bare"))
    slurm_user.shell("scancel", runs[0]["job_id"], runs[1]["job_id"])
    until(lambda: slurm_user.shell("squeue", "-h", "-r", "-o", "%r").count("BeginTime") == 58)
    for command in ("squeue", "sacct", "scontrol", "sinfo"):
        slurm_user.wrap(command, 'echo "$0" >> calls; real "$@"')
    shown = slurm_user("status").stdout
    assert len((slurm_user.home / "calls").read_text().split()) <= 2
    assert shown.count("queued (BeginTime, starts ") == 58
    assert "60 runs: 58 queued, 2 cancelled" in shown


def test_a_second_cluster_leaves_the_firsts_runs_alone(slurm_user, on_own_cluster):
    user, first = slurm_user, slurm_user.env["SLURM_CONF"]
    running = user.start("cluster=slurm", "name=running", *program("bare", "pause"))
    queued = user.start(*HELD, "name=queued", "--", "true")
    user.paused(running)
    on_own_cluster()
    assert [run["state"] for run in user.json("status")] == ["running", "queued"]
    assert user.status(queued)["reason"].startswith("on the cluster sandbox")
    assert "is already running" in user("resume", "running").stderr
    assert "cancel it from there" in user.refused("cancel", "running")
    assert "submit there" in user.refused("run", "cluster=slurm", "after=queued", "--", "true")
    user("cancel", "queued")
    user.env["SLURM_CONF"] = first
    user.release(running)
    user.shell("scontrol", "release", queued["job_id"])
    assert user.wait(running)["attempt"] == 1
    assert user.why(user.wait(queued, code=1), "cause") == [("cancelled",)]


def test_an_observer_asks_at_once_about_a_run_that_is_new_to_it(slurm_user, monkeypatch):
    held, dropped = slurm_user.json("run", *HELD, "seed=1,2", "--", "true")
    slurm_user.shell("scancel", dropped["job_id"])
    slurm_user.wrap("squeue", 'echo call >> "$TEST_USER/calls"; real "$@"')
    for name in ("SLURM_CONF", "PATH", "TEST_USER"):
        monkeypatch.setenv(name, slurm_user.env[name])
    monkeypatch.setattr(backends.SLURM, "cache_s", 1000)
    observer = Observer()

    def look(run):
        [status] = observer.look([RunFolder(Path(run["dir"]))])
        return status.state, status.waiting_for

    for _ in range(2):
        assert [look(held), look(dropped)] == [("queued", "JobHeldUser"), ("cancelled", "")]
    slurm_user("resume", dropped["id"])
    (slurm_user.home / "calls").write_text("")
    assert [look(held), look(dropped), look(dropped)] == [("queued", "JobHeldUser")] * 3
    assert (slurm_user.home / "calls").read_text() == "call\n"
