"""Spare nodes on separate hosts, and what Slurm makes of a job that has outlived a node."""

import re
from pathlib import Path

import pytest

from hpcseq.runs.folder import RunFolder
from tests.cluster.hosts import TWO_NODES, hosts_of, own_program, until
from tests.cluster.test_outages import IMPATIENT, busy_while, set_down
from tests.harness import program

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("slurm", ["installed", "26.05"])]

WITH_A_SPARE = [*TWO_NODES, "resources.spare_nodes=1", IMPATIENT]
PREEMPT = ["sbatch", "-p", "high", "-w", "n1", "--exclusive", "-o", "/dev/null", "--wrap", "true"]


def replace_n2(user, fault, *words):
    run = user.start(*WITH_A_SPARE, *words)
    assert hosts_of(user.paused(run)) == ["n1", "n2"]
    fault()
    until(lambda: hosts_of(user.status(run)) == ["n1", "n3"])
    return run


def test_a_run_outlives_a_power_loss_and_is_then_preempted_like_any_other(on_hosts, slurm):
    user = on_hosts(slurm=slurm)
    run = replace_n2(user, lambda: user.cluster("power-off", "n2"), *busy_while("attempt < '3'"))
    until(lambda: user.job(run, "NodeList") == "n[1,3]")  # Slurm has noticed too
    user.shell(*PREEMPT)
    until(lambda: len(user.why(run)) == 2)
    user.cluster("power-on", "n2")
    assert user.wait(run)["attempt"] == 3
    assert user.why(run, "cause", "decision") == [
        ("node_lost", "restart"),
        ("preempted", "requeue"),
    ]
    assert (user.job(run, "RestartCnt"), user.job(run, "NumNodes")) == ("1", "3")


def test_a_node_that_slurm_sets_down_is_replaced_and_scancel_still_cancels(on_hosts, slurm):
    user = on_hosts(slurm=slurm)
    run = replace_n2(user, lambda: set_down(user, "n2"), *busy_while("True"))
    user.shell("scancel", run["job_id"])
    user.await_empty_queue()
    assert (user.status(run)["state"], user.job(run, "State")) == ("cancelled", "CANCELLED")
    assert user.why(run, "decision") == [("restart",), ("cancel",)]


@pytest.mark.parametrize("slurm_notices", [False, True])
def test_a_replaced_node_that_comes_back_stays_out(on_hosts, slurm, slurm_notices):
    user = on_hosts("SlurmdTimeout=600", slurm=slurm)
    run = replace_n2(user, lambda: user.cluster("cut", "n2"), *program("placed"))
    if slurm_notices:
        set_down(user, "n2")
    user.cluster("heal", "n2")
    until(lambda: "placed.py" not in user.shell("ps", "-e", "-ww", "-o", "args", host="n2"))
    user.release(run, attempt=2)
    assert (user.wait(run)["attempt"], hosts_of(user.status(run))) == (2, ["n1", "n3"])
    until(lambda: user.job(run, "State") == "COMPLETED")


def test_a_node_that_reboots_before_slurm_has_noticed_does_not_end_the_step(on_hosts, slurm):
    user = on_hosts("SlurmdTimeout=600", slurm=slurm)
    run = replace_n2(user, lambda: user.cluster("power-off", "n2"), *program("placed"))

    def registered_at():
        return re.search(r"SlurmdStartTime=\S+", user.shell("scontrol", "show", "node", "n2"))[0]

    before = registered_at()
    user.cluster("reboot", "n2")
    until(lambda: registered_at() != before)
    assert "srun" not in user.shell("ps", "-e", "-o", "comm", host="n1")
    user.release(run, attempt=2)
    assert (user.wait(run)["attempt"], user.job(run, "RestartCnt")) == (2, "0")
    until(lambda: user.job(run, "State") == "COMPLETED")


def test_a_job_ends_before_slurm_has_noticed_its_dead_node(on_hosts, slurm):
    user = on_hosts("SlurmdTimeout=600", slurm=slurm)
    run = replace_n2(user, lambda: user.cluster("power-off", "n2"), *busy_while("attempt == '1'"))
    assert user.wait(run)["attempt"] == 2
    until(lambda: user.job(run, "State") in ("COMPLETING", "COMPLETED"))


def test_a_run_outlives_a_node_whose_slurmstepd_is_killed(on_hosts, slurm):
    user = on_hosts(slurm=slurm)

    def crash():
        keeper = user.shell(
            "ps", "-o", "ppid=", "-p", str(user.json("status")[0]["ranks"][1]["pid"]), host="n2"
        )
        stepd = user.shell("ps", "-o", "ppid=", "-p", keeper, host="n2")
        user.shell("sh", "-c", f"kill -KILL {stepd} {keeper}", host="n2")

    run = replace_n2(user, crash, *program("placed"))
    user.release(run, attempt=2)
    assert (user.wait(run)["attempt"], user.job(run, "RestartCnt")) == (2, "0")


@pytest.mark.parametrize("may_requeue", [True, False])
def test_after_the_batch_hosts_loss_the_run_gets_a_new_allocation(on_hosts, slurm, may_requeue):
    user = on_hosts(slurm=slurm)
    words = [*WITH_A_SPARE, f"cluster.sbatch.requeue={may_requeue}"]
    run = user.paused(user.start(*words, *busy_while("attempt == '1'")))
    user.cluster("power-off", "n1")
    until(lambda: user.job(run, "State") == ("PENDING" if may_requeue else "CANCELLED"))
    user.cluster("power-on", "n1")
    assert user.wait(run)["attempt"] == 2
    assert user.why(run, "cause", "host", "decision") == [("node_lost", "n1", "requeue")]
    assert user.job(user.status(run), "NumNodes") == "3"


def test_any_keeper_that_is_left_requeues_a_job_without_its_batch_host(on_hosts, slurm):
    user = on_hosts(slurm=slurm)
    words = [*WITH_A_SPARE, "resources.procs_per_node=2"]
    run = user.start(*words, *busy_while("attempt == '1'"))
    keeper = RunFolder(Path(user.paused(run)["dir"])).attempt(1).ranks[2].keeper_pid
    user.cluster("power-off", "n3")
    user.cluster("power-off", "n1")
    user.shell("sh", "-c", f"kill -KILL {keeper}", host="n2")
    until(lambda: user.job(run, "State") == "PENDING")
    user("cancel", run["id"])


@pytest.mark.parametrize("is_cut", [True, False])
def test_the_last_step_waits_for_a_cut_off_keeper_but_not_for_a_dead_one(on_hosts, slurm, is_cut):
    user = on_hosts(slurm=slurm)
    never = ["checkpoint.every=1000000", "checkpoint.deadline=1h"]
    run = user.paused(user.start(*WITH_A_SPARE, *never, *own_program("drawing")))
    folder = RunFolder(Path(run["dir"]))
    if is_cut:
        user.cluster("cut", "n1", "n2")
    else:
        user.shell("sh", "-c", f"kill -KILL {folder.attempt(1).ranks[1].keeper_pid}", host="n2")
    assert hosts_of(user.wait(run)) == ["n1", "n3"]
    assert bool(folder.attempt(2).from_step) == is_cut


def test_a_batch_host_that_reboots_before_slurm_has_noticed_requeues_the_run(on_hosts, slurm):
    user = on_hosts("SlurmdTimeout=600", "BatchStartTimeout=1", slurm=slurm)
    run = user.paused(user.start(*WITH_A_SPARE, *busy_while("attempt == '1'")))
    user.cluster("power-off", "n1")
    until(lambda: user.job(run, "TimeUsed") > "0:25")  # Slurm gives a script so long to appear
    user.cluster("reboot", "n1")
    assert user.wait(run)["attempt"] == 2
    assert user.why(run, "cause", "host", "decision") == [("node_lost", "n1", "requeue")]
