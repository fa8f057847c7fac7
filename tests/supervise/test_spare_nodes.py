"""Spare nodes, on the sandbox. `tests/cluster/test_spare_nodes.py` has the faults of real hosts."""

import json
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from hpcseq.runs.folder import RunFolder
from tests.harness import REPOSITORY, SHORT, keeper_of, program, result, until

WITH_A_SPARE = ["cluster=slurm", "resources.nodes=2", "resources.spare_nodes=1"]
ECC_ERROR = "cluster.env.ERROR_TEXT=CUDA error: uncorrectable ECC error encountered"


def hosts_of(status):
    return [rank["host"] for rank in status["ranks"]]


def starts(run, attempt):
    lines = Path(run["dir"], "starts").read_text().splitlines()
    found = [start for start in map(json.loads, lines) if start["attempt"] == attempt]
    return sorted(found, key=lambda start: start["rank"])


def on_node(user, node):
    found = []
    for process in user.processes():
        with suppress(psutil.Error):
            if process.environ().get("SLURMD_NODENAME") == node:
                found.append(process)
    return found


def await_preloading(user, node, library, count=1):
    """Wait until so many fork servers on the node have mapped a library's extension module."""

    def has_it(process):
        with suppress(psutil.Error):
            return process.name() == "hpcseq-forksrv" and library in str(process.memory_maps())

    until(lambda: sum(bool(has_it(each)) for each in on_node(user, node)) == count)


def break_python_on(user, node, elsewhere=""):
    there = f"os.environ.get('SLURMD_NODENAME') == {node!r} and 'SLURM_STEP_ID' in os.environ"
    hook = f"import os\nif {there}: os._exit(1)\n{elsewhere}"
    user.env["PYTHONPATH"] = str(user.write("hook/sitecustomize.py", hook).parent)


def job(user, run, field):
    return user.shell("squeue", "-h", "-t", "all", "-j", run["job_id"], "-O", field)


def finish(user, run, attempt):
    status = user.paused(run, attempt)
    user.release(run, attempt)
    user.wait(run)
    return hosts_of(status)


def test_a_spare_waits_with_its_imports_done_and_takes_a_whole_nodes_place(slurm_user):
    user = slurm_user
    run = user.start(*WITH_A_SPARE, "resources.procs_per_node=2", *program("placed"))
    status = user.paused(run)
    assert hosts_of(status) == ["n1", "n1", "n2", "n2"]
    await_preloading(user, "n3", "_decimal", count=2)
    keeper_of(status, 3).kill()
    assert finish(user, run, attempt=2) == ["n1", "n1", "n3", "n3"]

    assert [start["SLURMD_NODENAME"] for start in starts(run, 1)] == ["n1", "n1", "n2", "n2"]
    names = ["SLURM_PROCID", "SLURM_NODEID", "SLURM_NTASKS", "WORLD_SIZE", "SLURM_JOB_NODELIST"]
    assert [starts(run, 2)[3][name] for name in names] == ["3", "1", "4", "4", "n1,n3"]
    assert all(start["was_preloaded"] for start in starts(run, 2))
    assert user.why(run, "cause", "host", "decision", "reason") == [
        ("node_lost", "n2", "restart", "the spare n3 replaces n2")
    ]
    assert "spare nodes: n3 took the place of n2; 0 of 1 left" in user("status").stdout
    until(lambda: job(user, run, "State") == "COMPLETED")
    assert job(user, run, "RestartCnt") == "0"


def test_a_spare_that_is_lost_while_idle_costs_no_attempt(slurm_user):
    user = slurm_user
    run = user.paused(user.start(*WITH_A_SPARE, *program("placed")))
    await_preloading(user, "n3", "_decimal")
    for process in on_node(user, "n3"):
        process.kill()
    [warning] = until(lambda: user.status(run)["warnings"])
    assert warning == "spare nodes: n3 lost a keeper while it waited; 0 of 1 left"
    assert finish(user, run, attempt=1) == ["n1", "n2"]


def test_a_spare_that_fails_its_checks_is_given_up(slurm_user):
    user = slurm_user
    prefix = user.write("enter", '#!/bin/sh\n[ $SLURMD_NODENAME != n3 ] || unset RANK\nexec "$@"')
    prefix.chmod(0o755)
    run = user.paused(user.start(*WITH_A_SPARE, f"cluster.prefix=[{prefix}]", *program("placed")))
    [warning] = until(lambda: user.status(run)["warnings"])
    assert warning.startswith("spare nodes: n3 failed its checks (cluster.prefix")
    assert finish(user, run, attempt=1) == ["n1", "n2"]


def test_spares_and_packing_are_refused_together(slurm_user):
    assert "needs a job for each run" in slurm_user.refused("run", *WITH_A_SPARE, "cluster.pack=2")


@pytest.mark.slow
def test_a_faulty_node_is_replaced_with_identical_weights(slurm_user, undisturbed):
    plan = program("trainer", "error:rank=1:step=10:attempt=1")
    run = slurm_user.run(*WITH_A_SPARE, *SHORT, ECC_ERROR, *plan)
    assert slurm_user.why(run, "cause", "host", "decision") == [("device", "n2", "restart")]
    assert hosts_of(run) == ["n1", "n3"]
    assert result(run) == undisturbed(2)


@pytest.mark.slow
def test_with_no_spare_left_the_run_is_requeued_and_a_suspect_becomes_its_spare(slurm_user):
    user = slurm_user
    run = user.start(*WITH_A_SPARE, ECC_ERROR, *program("placed", "error:rank=1:attempt=1"))
    keeper_of(user.paused(run, 2), 1).kill()
    # The cluster is too small to exclude n2.
    assert finish(user, run, attempt=3) == ["n1", "n3"]
    assert user.why(run, "host", "decision") == [("n2", "restart"), ("n3", "requeue")]
    assert (job(user, run, "RestartCnt"), job(user, run, "NumNodes")) == ("1", "3")
    assert user.status(run)["warnings"] == []


@pytest.mark.slow
def test_each_loss_takes_a_spare_and_a_requeue_excludes_the_faulty_node(on_own_cluster):
    user = on_own_cluster("--n4")
    plan = program("placed", "error:rank=1:attempt=1")
    run = user.start(
        "cluster=slurm", "resources.nodes=2", "resources.spare_nodes=2", ECC_ERROR, *plan
    )
    keeper_of(user.paused(run, 2), 1).kill()
    assert finish(user, run, attempt=3) == ["n1", "n4"]
    assert job(user, run, "RestartCnt") == "0"

    run = user.start(*WITH_A_SPARE, "name=other", ECC_ERROR, *plan)
    keeper_of(user.paused(run, 2), 1).kill()
    user.paused(run, 3)
    assert job(user, run, "NodeList") == "n[1,3-4]"
    finish(user, run, attempt=3)


@pytest.mark.slow
def test_a_stuck_spare_cannot_hold_a_job_whose_keeper_0_is_killed(slurm_user):
    user = slurm_user
    run = user.paused(user.start(*WITH_A_SPARE, *program("placed")))
    await_preloading(user, "n3", "_decimal")
    for process in on_node(user, "n3"):
        process.send_signal(signal.SIGSTOP)
    keeper_of(run, 0).kill()
    finish(user, run, attempt=2)
    assert user.why(run, "cause", "host", "decision") == [("node_lost", "n1", "requeue")]


@pytest.mark.slow
def test_a_spare_stands_in_for_a_node_whose_keepers_never_come(slurm_user):
    user = slurm_user
    break_python_on(user, "n2")
    run = user.run(*WITH_A_SPARE, "--", "true")
    assert hosts_of(run) == ["n1", "n3"]
    assert user.why(run, "host", "decision") == [("n2", "restart")]


@pytest.mark.slow
def test_a_run_does_not_wait_for_a_spare_that_never_comes(slurm_user):
    user = slurm_user
    break_python_on(user, "n3")
    run = user.run(*WITH_A_SPARE, "--", "true")
    assert (run["attempt"], hosts_of(run)) == (1, ["n1", "n2"])


@pytest.mark.slow
def test_a_spare_takes_over_from_a_node_whose_slurmstepd_dies(on_own_cluster):
    user = on_own_cluster()
    run = user.paused(user.start(*WITH_A_SPARE, *program("placed")))
    user.env["HPCSEQ_SANDBOX"] = str(Path(user.env["SLURM_CONF"]).parent)
    user.shell(REPOSITORY / "slurm/sandbox", "kill", "n2")
    until(lambda: job(user, run, "NodeList") == "n[1,3]")
    *_, last = RunFolder(Path(run["dir"])).attempts()
    assert finish(user, run, last.number) == ["n1", "n3"]
    until(lambda: job(user, run, "State") == "COMPLETED")


@pytest.mark.slow
def test_a_job_whose_keeper_0_never_runs_does_not_idle(slurm_user):
    user = slurm_user
    break_python_on(user, "n1", "from hpcseq.supervise import clock; clock.GATHERING_S = 1")
    run = user.start(*WITH_A_SPARE, "--", "true")
    until(lambda: job(user, run, "RestartCnt") != "0")
    user("cancel", run["id"])
    assert user.why(run, "cause", "decision")[0] == ("node_lost", "requeue")


@pytest.mark.slow
@pytest.mark.parametrize("is_replaced", [False, True])
def test_the_script_lasts_as_long_as_the_run_whatever_the_setup_does(slurm_user, is_replaced):
    user = slurm_user
    site = "set -Eeuo pipefail; trap 'exit 9' ERR; trap : USR1; trap '' USR2; readonly TMOUT=1"
    setup = user.write("site.sh", f"{site}; export TMPDIR=/missing")
    run = user.start(*WITH_A_SPARE, f"cluster.setup=[source {setup}]", *program("placed"))
    status = user.paused(run)
    if is_replaced:
        keeper_of(status, 1).kill()
        user.paused(run, 2)
        until(lambda: "srun" not in [each.name() for each in on_node(user, "n1")])
    user.shell("scancel", "--batch", "--signal=USR1", run["job_id"])
    until(lambda: job(user, run, "TimeUsed") > "0:45")  # TMOUT, and the wait for stragglers
    finish(user, run, attempt=1 + is_replaced)
    until(lambda: job(user, run, "State") == "COMPLETED")
    assert job(user, run, "RestartCnt") == "0"


@pytest.mark.slow
def test_the_doctor_checks_the_spares_too(slurm_user):
    lines = slurm_user("doctor", *WITH_A_SPARE).stdout.splitlines()
    assert [line.split()[0] for line in lines if "right sum" in line] == ["n1", "n2", "n3"]


def test_the_same_config_runs_locally_under_the_same_id(user):
    words = ["resources.nodes=2", "resources.procs_per_node=1", "--", "true"]
    run = user.run("resources.spare_nodes=1", *words)
    assert len(run["ranks"]) == 2
    assert user.run(*words)["id"] == run["id"]
