import signal
import sys
from pathlib import Path

import pytest
import yaml

from tests.harness import program, python, until


def slurm_state(user, job_id):
    return user.shell("squeue", "-h", "-t", "all", "-j", job_id, "-O", "State,RestartCnt").split()


def has_left_as(user, job_id, state):
    return until(lambda: slurm_state(user, job_id)[0] == state) and slurm_state(user, job_id)[1]


def test_a_sweep_is_one_array_and_a_requeue_touches_one_task(slurm_user):
    sweep = ["-m", "name=six", "cluster=slurm", "restart.in_place=0", "seed=1,2,3", "args.x=a,b"]
    script = '[ "${seed}${args.x}$HPCSEQ_ATTEMPT" != 3b1 ] || kill -SEGV $$'
    runs = slurm_user.json("run", *sweep, "--", "sh", "-c", script)
    array = runs[0]["job_id"].partition("_")[0]
    assert [run["job_id"] for run in runs] == [f"{array}_{index}" for index in range(6)]
    slurm_user("wait", "six")
    assert [run["attempt"] for run in slurm_user.json("status", array)].count(1) == 5
    restarts = [has_left_as(slurm_user, run["job_id"], "COMPLETED") for run in runs]
    assert restarts == ["0", "0", "0", "0", "0", "1"]


@pytest.mark.parametrize("canceller", ["scancel", "hpcseq"])
def test_a_cancelled_job_stays_cancelled(slurm_user, canceller):
    run = slurm_user.start("cluster=slurm", "resources.nodes=2", *program("bare", "pause"))
    slurm_user.paused(run)
    if canceller == "scancel":
        slurm_user.shell("scancel", run["job_id"])
    else:
        slurm_user("cancel", run["job_id"])
    assert slurm_user.wait(run, code=1)["state"] == "cancelled"
    assert has_left_as(slurm_user, run["job_id"], "CANCELLED") == "0"
    assert slurm_user.why(run, "cause", "decision") == [("cancelled", "cancel")]


def test_a_job_cancelled_in_the_queue_is_cancelled_and_can_be_resumed(slurm_user):
    run = slurm_user.start("cluster=slurm", "cluster.sbatch.hold=true", *program("bare"))
    assert "queued (JobHeldUser)" in slurm_user("status").stdout
    slurm_user.shell("scancel", run["job_id"])
    assert slurm_user.status(run)["state"] == "cancelled"
    [resumed] = slurm_user.json("resume", run["id"], "cluster=slurm", "--wait")
    assert resumed["job_id"] != run["job_id"]
    assert slurm_user.json("status", run["job_id"]) == [resumed]


def test_a_preempted_program_that_exits_cleanly_is_requeued_and_not_completed(slurm_user):
    script = """
    [ "$HPCSEQ_ATTEMPT" = 1 ] || exit 0
    trap 'exit 0' TERM
    touch "$HPCSEQ_RUN_DIR/paused-1"
    while :; do sleep 0.1; done
    """
    run = slurm_user.start("cluster=slurm", "--", "sh", "-c", script)
    slurm_user.paused(run)
    slurm_user.shell("sbatch", "-p", "high", "-N", "3", "--exclusive", "--wrap", "true")
    assert slurm_user.wait(run)["attempt"] == 2
    assert slurm_user.why(run, "cause") == [("preempted",)]


def test_editing_conf_while_a_job_waits_changes_nothing(slurm_user):
    site = "partition: high\nsetup: [export SITE=before]\nsbatch: {hold: true}\n"
    slurm_user.write("conf/cluster/site.yaml", site)
    slurm_user.write("conf/experiment/mine.yaml", "# @package _global_\nargs: {lr: 1e-3}\n")
    command = ["--", "sh", "-c", 'echo $SITE $SLURM_JOB_PARTITION; cp "$HPCSEQ_CONFIG" seen.yaml']
    run = slurm_user.start("cluster=site", "experiment=mine", *command)
    slurm_user.write("conf/cluster/site.yaml", "partition: low\nsetup: [export SITE=after]\n")
    slurm_user.write("conf/experiment/mine.yaml", "# @package _global_\nargs: {lr: 5}\n")
    slurm_user.shell("scontrol", "release", run["job_id"])
    slurm_user.wait(run)
    assert slurm_user("logs", run["id"]).stdout == "before high\n"
    assert yaml.safe_load((slurm_user.home / "seen.yaml").read_text())["args"] == {"lr": 0.001}


def test_the_config_beats_the_submitters_environment(slurm_user):
    slurm_user.env |= {
        "SBATCH_PARTITION": "low",
        "SBATCH_TIMELIMIT": "5",
        "SLURM_ARRAY_JOB_ID": "9",
    }
    words = ["cluster=slurm", "cluster.partition=high", "resources.time=2h"]
    run = slurm_user.run(*words, "--", "sh", "-c", '[ -z "$SLURM_ARRAY_JOB_ID" ]')
    asked = slurm_user.shell("squeue", "-h", "-t", "all", "-j", run["job_id"], "-o", "%P %l")
    assert asked == "high 2:00:00"


def test_a_dropped_connection_during_sbatch_leaves_no_job_unrecorded(slurm_user):
    slurm_user.wrap("sbatch", 'real "$@" || exit; [ "$1" = --test-only ] || kill -HUP $PPID')
    slurm_user("run", "cluster=slurm", "--", "true", code=-signal.SIGHUP)
    [run] = slurm_user.json("status")
    assert slurm_user.wait(run)["job_id"]


def test_a_job_can_submit_another_of_a_different_shape(slurm_user):
    inner = f"{sys.executable} -m hpcseq run --wait name=inner cluster=slurm resources.nodes=2"
    check = """[ "$SLURM_NTASKS:$SLURM_ARRAY_JOB_ID:$WORLD_SIZE" = 2::2 ]"""
    outer = ["-m", "seed=1,2", "cluster=slurm", "resources.mem=1G", "resources.cpus_per_proc=2"]
    slurm_user("run", "--wait", *outer, "--", *inner.split(), "--", "sh", "-c", check)
    assert [run["state"] for run in slurm_user.json("status", "inner")] == ["completed"]


def test_a_failed_run_fails_its_job(slurm_user):
    run = slurm_user.run("cluster=slurm", *program("bare", "error"), code=1)
    assert has_left_as(slurm_user, run["job_id"], "FAILED") == "0"


def test_awkward_text_stays_text(slurm_user):
    slurm_user.env["HPCSEQ_ROOT"] = str(slurm_user.home / "my 'runs' $HOME")
    words = ["a b", "it's", '"$(touch hacked)"', "%j", "${HOME}", "x,y", "größe", ""]
    name = "name='../a b;$(touch hacked)%j'"
    run = slurm_user.run("cluster=slurm", name, *python("import sys; print(sys.argv[1:])"), *words)
    assert slurm_user("logs", run["id"]).stdout == f"{words}\n"
    assert Path(run["dir"]).parent == Path(slurm_user.env["HPCSEQ_ROOT"])
    assert not (slurm_user.home / "hacked").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.partition=hihg"], "no partition 'hihg'; did you mean high?"),
        (["-m", "cluster.partition=low,gpu"], "no partition 'gpu'; choose from high, low"),
        (["resources.nodes=9"], "Requested node configuration is not available"),
        (["cluster.sbatch.nonsense=1"], "unrecognized option '--nonsense=1'"),
    ],
)
def test_what_slurm_would_refuse_is_refused_with_nothing_submitted(slurm_user, overrides, message):
    before = slurm_user.shell("squeue", "-h", "-t", "all", "-o", "%i")
    assert message in slurm_user.refused("run", "cluster=slurm", *overrides)
    assert set(slurm_user.shell("squeue", "-h", "-t", "all", "-o", "%i").split()) <= {
        *before.split()
    }
    assert not slurm_user.root.exists()


def test_threads_submit_at_once_and_leave_their_process_as_it_was(slurm_user):
    """Each sbatch waits for the others, so all are under way when the process is examined."""
    source = """
import os, sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import hpcseq

def submit(partition, seed):
    held = ["cluster=slurm", "cluster.sbatch.hold=true", f"seed={seed}"]
    named = [f"cluster.partition={partition}"] if partition else []
    return hpcseq.submit(*held, *named, command=["true"])

before = dict(os.environ), sys.stderr, os.getcwd()
with ThreadPoolExecutor(5) as pool:
    results = pool.map(submit, ["low", "low", "low", None, None], [1, 1, 2, 3, 4])
    while len(list(Path("entered").iterdir())) < 4:
        time.sleep(0.05)
    during = dict(os.environ), sys.stderr, os.getcwd()
    Path("go").touch()
    print(*(run.id for [run] in results))
assert before == during
"""
    (slurm_user.home / "entered").mkdir()
    meet = "touch entered/$$; until [ -e go ]; do sleep .05; done"
    slurm_user.wrap("sbatch", f'[ "$1" = --test-only ] || {{ {meet}; }}; real "$@"')
    slurm_user.env |= {"SBATCH_PARTITION": "high", "SLURM_ARRAY_JOB_ID": "9"}
    ids = slurm_user.shell(sys.executable, "-c", source).split()
    jobs = {run["id"]: run["job_id"] for run in slurm_user.json("status")}
    partitions = [slurm_user.shell("squeue", "-h", "-j", jobs[id], "-o", "%P") for id in ids]
    assert partitions == ["low", "low", "low", "high", "high"]
    assert len(jobs) == len(list((slurm_user.home / "entered").iterdir())) == 4
