"""A run gets its next allocation whatever the site's settings."""

import os
import signal

import pytest

from tests.harness import program, until

TWO_ATTEMPTS = ["cluster=slurm", "restart.in_place=0", *program("bare", "pause:attempt=1")]
PREEMPT = ["sbatch", "-p", "high", "-N", "3", "--exclusive", "--wrap", "true"]


def crash(user, run, attempt=1):
    status = user.paused(run, attempt)
    os.kill(status["ranks"][-1]["pid"], signal.SIGSEGV)
    return status


def test_where_a_requeue_is_refused_a_new_job_takes_over_the_run_and_its_child(slurm_user):
    user, words = slurm_user, ["cluster=slurm", "cluster.sbatch.requeue=false", "seed=1,2"]
    user.write("site.sh", "")
    words += ["restart.in_place=0", "cluster.setup=['. ./site.sh']", *program("bare", "pause")]
    run, sibling = user.json("run", "-m", *words)
    child = user.start("cluster=slurm", f"after={run['id']}", "--", "true")
    first, second = crash(user, run, 1), crash(user, run, 2)
    third = user.paused(run, 3)
    assert len({each["job_id"] for each in (first, second, third)}) == 3
    assert user.json("status", first["job_id"])[0]["job_id"] == third["job_id"]
    assert user.status(child)["state"] == "queued"
    user.release(run, 3)
    assert user.wait(child)["attempt"] == 1
    user.release(sibling)
    assert user.wait(sibling)["job_id"] == sibling["job_id"]


def test_parents_that_move_at_once_keep_their_child(slurm_user):
    user, words = slurm_user, ["-m", "name=parents", "cluster.sbatch.requeue=false", "seed=1,2,3"]
    parents = user.json("run", *words, *TWO_ATTEMPTS)
    child = user.start("cluster=slurm", "after=parents", "--", "true")
    for status in [user.paused(parent) for parent in parents]:
        os.kill(status["ranks"][0]["pid"], signal.SIGSEGV)
    assert user.wait(child)["attempt"] == 1


def test_the_restart_budget_spans_the_jobs(slurm_user):
    policy = ["restart.in_place=0", "restart.max_without_progress=2"]
    words = ["cluster=slurm", "cluster.sbatch.no-requeue=true", *policy, *program("bare", "null")]
    run = slurm_user.start(*words)
    until(lambda: slurm_user.status(run)["state"] == "failed")
    assert slurm_user.why(run, "decision") == [("requeue",), ("fail",)]


def test_a_run_fails_and_says_so_if_a_new_job_is_refused_too(slurm_user):
    slurm_user.wrap("sbatch", '[ ! -e "$TEST_USER/no" ] || { echo denied >&2; exit 1; }; real "$@"')
    run = slurm_user.start("cluster.sbatch.requeue=false", *TWO_ATTEMPTS)
    slurm_user.write("no", "")
    crash(slurm_user, run)
    until(lambda: slurm_user.status(run)["state"] == "failed")
    assert "nor took a new one (denied)" in slurm_user.why(run)[0]["reason"]
    assert slurm_user.status(run)["job_id"] == run["job_id"]


@pytest.mark.parametrize(
    "settings",
    [
        ["PartitionName=site Nodes=ALL PriorityTier=1 PreemptMode=CANCEL"],
        [
            "PartitionName=site Nodes=ALL PriorityTier=1 GraceTime=600",
            "SlurmctldParameters=preempt_send_user_signal",
        ],
    ],
    ids=["by cancelling", "by the job's own signal"],
)
def test_a_run_comes_back_from_other_kinds_of_preemption(on_own_cluster, settings):
    user = on_own_cluster(*settings)
    run = user.start("cluster.partition=site", *TWO_ATTEMPTS)
    user.paused(run)
    user.shell(*PREEMPT)
    assert user.wait(run)["attempt"] == 2
    assert user.why(run, "cause") == [("preempted",)]


def test_a_successor_is_submitted_though_the_ranks_outlast_their_job(slurm_user):
    script = """
    [ "$HPCSEQ_ATTEMPT" = 1 ] || exit 0
    trap '' TERM
    touch "$HPCSEQ_RUN_DIR/paused-1"
    sleep 1000
    """
    run = slurm_user.start(
        "cluster=slurm", "cluster.sbatch.requeue=false", "--", "sh", "-c", script
    )
    slurm_user.paused(run)
    slurm_user.shell(*PREEMPT)
    assert slurm_user.wait(run)["job_id"] != run["job_id"]
    assert slurm_user.why(run, "cause") == [("preempted",)]


def test_a_run_that_was_suspended_for_another_completes_in_its_first_attempt(on_own_cluster):
    site = "PartitionName=site Nodes=ALL PriorityTier=1 PreemptMode=SUSPEND"
    user = on_own_cluster(site, "PreemptMode=SUSPEND,GANG")
    run = user.start("cluster.partition=site", *TWO_ATTEMPTS)
    user.paused(run)
    other = user.shell("sbatch", "--parsable", *PREEMPT[1:-1], "sleep 1000")
    until(lambda: user.shell("squeue", "-h", "-j", run["job_id"], "-o", "%T") == "SUSPENDED")
    user.shell("scancel", other)
    user.release(run)
    assert user.wait(run)["attempt"] == 1
