"""However a submission is cut short, the same command again loses no run and doubles none."""

import getpass
import re
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.harness import until

HELD = ["-m", "name=held", "cluster=slurm", "cluster.sbatch.hold=true"]
TRUE = ["--", "true"]
REAL = '[ "$1" = --test-only ] && { real "$@"; exit; };'


def queue(user, field="%i"):
    return user.shell("squeue", "-h", "-r", "-o", field).split()


def assert_one_job_each(user, count):
    runs = user.json("status")
    assert [run["state"] for run in runs] == ["queued"] * count
    assert sorted(run["job_id"] for run in runs) == sorted(queue(user))


def test_a_wider_sweep_submits_only_what_is_missing(slurm_user):
    first = slurm_user.json("run", *HELD, "seed=range(5)", *TRUE)
    again = slurm_user("run", *HELD, "seed=range(8)", *TRUE)
    assert again.stderr == "hpcseq: each of 5 runs is already queued\n"
    assert slurm_user.json("status")[:5] == first
    assert_one_job_each(slurm_user, 8)


def test_arrays_follow_resources_and_the_sites_size_and_share_one_throttle(on_own_cluster):
    user = on_own_cluster("MaxArraySize=3")
    user("run", *HELD, "resources.nodes=1,2", "seed=range(4)", "cluster.max_parallel=2", *TRUE)
    assert_one_job_each(user, 8)
    arrays = user.shell("squeue", "-h", "--sort=i", "-o", "%i %D %E").replace("(unfulfilled)", "")
    a, b, c, d = (re.match(r"\d+", line)[0] for line in arrays.splitlines())
    assert arrays.splitlines() == [
        f"{a}_[0-2%2] 1 (null)",
        f"{b} 1 afterany:{a}_*",
        f"{c}_[0-2%2] 2 afterany:{a}_*,afterany:{b}",
        f"{d} 2 afterany:{a}_*,afterany:{b},afterany:{c}_*",
    ]


def test_max_parallel_holds_locally_too(user):
    alone = "mkdir running && sleep 0.5 && rmdir running"
    runs = user.json("run", "-m", "seed=1,2,3", "cluster.max_parallel=1", "--", "sh", "-c", alone)
    assert [run["state"] for run in runs] == ["completed"] * 3


@pytest.mark.parametrize("script", ["kill -9 $PPID", 'real "$@"; kill -9 $PPID'])
def test_a_kill_just_before_or_after_sbatch(slurm_user, script):
    slurm_user.wrap("sbatch", f"{REAL} {script}")
    slurm_user("run", *HELD, "seed=1,2,3", *TRUE, code=-signal.SIGKILL)
    slurm_user.unwrap()
    state = "queued" if "real" in script else "failed"
    assert [run["state"] for run in slurm_user.json("status")] == [state] * 3
    slurm_user("run", *HELD, "seed=1,2,3", *TRUE)
    assert_one_job_each(slurm_user, 3)


DIES_AT_A_WRITE = """
import os, sys
from hpcseq.cli.main import main
from hpcseq.runs import files

publish, count, signum = files.publish, int(sys.argv.pop(1)), int(sys.argv.pop(1))
def publish_or_die(*paths):
    global count
    if (count := count - 1) == 0:
        os.kill(os.getpid(), signum)
    publish(*paths)
files.publish = publish_or_die
main()
"""


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_or_ctrl_c_at_every_write(slurm_user, signum):
    words = ["run", *HELD, "seed=1,2", "snapshot=false", *TRUE]
    for count in range(1, 30):
        dying = [sys.executable, "-c", DIES_AT_A_WRITE, count, int(signum)]
        process = slurm_user.spawn(*words, program=dying)
        assert "Traceback" not in process.communicate()[1]
        if process.returncode == 0:
            break
    assert count > 5
    assert_one_job_each(slurm_user, 2)


def test_a_job_that_appears_after_its_submission_was_given_up_runs_nothing(slurm_user):
    slurm_user.wrap("sbatch", f'{REAL} echo "$1" > late; kill -9 $PPID')
    words = ["cluster=slurm", "--", "sh", "-c", "echo once >> ran"]
    slurm_user("run", *words, code=-signal.SIGKILL)
    slurm_user.unwrap()
    slurm_user.json("run", "--detach", "cluster.sbatch.hold=true", *words)
    [held] = queue(slurm_user)
    slurm_user.shell("sbatch", (slurm_user.home / "late").read_text().strip())
    until(lambda: queue(slurm_user) == [held])
    assert not (slurm_user.home / "ran").exists()
    slurm_user.shell("scontrol", "release", held)
    assert slurm_user.run(*words)["job_id"] == held
    assert (slurm_user.home / "ran").read_text() == "once\n"


def test_when_sbatch_times_out_the_job_that_it_made_is_found(on_own_cluster):
    user = on_own_cluster("MessageTimeout=2")
    controller = Path(user.env["SLURM_CONF"]).with_name("slurmctld.pid").read_text().strip()
    stalled = f'kill -STOP {controller}; real "$@" 2>said; kill -CONT {controller}'
    user.wrap(
        "sbatch", f"{REAL} {stalled}; until squeue -h | grep -q .; do :; done; cat said >&2; exit 1"
    )
    user("run", *HELD, "seed=1,2", *TRUE)
    assert "Socket timed out" in (user.home / "said").read_text()
    assert_one_job_each(user, 2)


def test_two_submitters_at_once_share_the_work(slurm_user):
    rivals = [slurm_user.spawn("run", *HELD, "seed=range(150)", *TRUE) for _ in range(2)]
    for rival in rivals:
        assert (rival.communicate()[1], rival.returncode)[1] == 0
    assert_one_job_each(slurm_user, 150)


def test_a_submit_limit_is_filled_and_the_same_command_goes_on(on_own_cluster):
    user = on_own_cluster("--accounting", "MinJobAge=2")
    user.shell("sacctmgr", "-i", "modify", "user", getpass.getuser(), "set", "MaxSubmitJobs=5")
    until(lambda: "MaxSubmitJobs=5" in user.shell("scontrol", "show", "assoc_mgr"))
    words = ["run", *HELD, "seed=range(7)", *TRUE]
    assert "5 of 7 runs were submitted" in user.refused(*words)
    assert_one_job_each(user, 5)
    user.shell("scontrol", "release", ",".join(queue(user)))
    until(lambda: not queue(user))
    user(*words)
    assert Counter(run["state"] for run in user.json("status")) == {"completed": 5, "queued": 2}

    user.shell("scancel", "--me")
    until(lambda: not user.shell("squeue", "-h", "-t", "all"))
    assert Counter(run["state"] for run in user.json("status")) == {"completed": 5, "cancelled": 2}


def test_a_resume_that_slurm_refuses_leaves_the_config_as_it_was(slurm_user):
    slurm_user.wrap("sbatch", '[ "$1" = --test-only ]')
    run = slurm_user.run("--", "false", code=1)
    before = Path(run["dir"], "frozen.yaml").read_text()
    slurm_user.refused("resume", run["id"], "cluster=slurm", "resources.nodes=2")
    assert Path(run["dir"], "frozen.yaml").read_text() == before


def test_resuming_a_sweep_takes_up_the_failed_and_the_cancelled(slurm_user):
    script = "echo ${seed} >> ran; [ ${seed} = 1 ] || [ -e mended ]"
    runs = slurm_user.json("run", *HELD, "seed=1,2,3", "--", "sh", "-c", script)
    slurm_user("cancel", runs[2]["id"])
    slurm_user.shell("scontrol", "release", f"{runs[0]['job_id']},{runs[1]['job_id']}")
    slurm_user("wait", "held", code=1)
    states = [run["state"] for run in slurm_user.json("status", "held")]
    assert states == ["completed", "failed", "cancelled"]
    slurm_user.write("mended", "")
    slurm_user("resume", "held", "cluster.sbatch.hold=false", "--wait")
    assert sorted((slurm_user.home / "ran").read_text().split()) == ["1", "2", "2", "3"]


def test_a_damaged_run_does_not_hold_up_the_rest_of_its_sweep(slurm_user):
    runs = slurm_user.json("run", *HELD, "name='a=b'", "seed=1,2,3", *TRUE)
    Path(runs[0]["dir"], "run.json").write_text("{")
    Path(runs[1]["dir"], "submissions/1/submission.json").write_text("{")
    assert slurm_user("cancel", "a=b").stderr.count("skipping") == 2
    assert slurm_user.status(runs[2])["state"] == "cancelled"
    assert [run["id"] for run in slurm_user.json("resume", "a=b")] == [runs[2]["id"]]
