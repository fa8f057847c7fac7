import re
import subprocess
import sys

import pytest

from hpcseq.backends.slurm import sbatch
from hpcseq.display.report import contents
from hpcseq.errors import UsageError
from hydra_plugins.hpcseq_launcher import _overrides
from hydra_plugins.hpcseq_launcher._config import as_config, with_launcher_keys
from hydra_plugins.hpcseq_launcher.launcher import LauncherConfig
from tests.harness import until

APP = """
import os, hydra, helper

@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    if config.x == "raise" and os.environ["RANK"] == "1":
        raise KeyError("of rank 1")
    if config.x == "crash":
        os.abort()
    with open(f"seen-{config.x}-{os.environ['RANK']}", "w") as file:
        print(config.y, helper.VERSION, os.environ["WORLD_SIZE"], file=file)

main()
"""
HPCSEQ = [
    sys.executable,
    "app.py",
    "-m",
    "hydra/launcher=hpcseq",
    "hydra.launcher.tasks_per_node=2",
]


def write_app(user, version):
    user.write("app.py", APP)
    user.write("helper.py", f"VERSION = {version!r}\n")
    user.write("config.yaml", f"x: 0\ny: {version}\n")


def test_queued_jobs_keep_their_config_and_code_and_outlive_the_command(slurm_user):
    write_app(slurm_user, "old")
    words = [*HPCSEQ, "x=1,2", "+hydra.launcher.additional_parameters.hold=true"]
    with subprocess.Popen(words, cwd=slurm_user.home, env=slurm_user.env) as command:
        until(lambda: sum(bool(run["job_id"]) for run in slurm_user.json("status")) == 2)
        command.kill()
    write_app(slurm_user, "new")
    array = slurm_user.json("status")[0]["job_id"].partition("_")[0]
    slurm_user.shell("scontrol", "release", array)
    slurm_user("wait", "app")
    assert [path.read_text() for path in slurm_user.home.glob("seen-*")] == ["old old 2\n"] * 4


def test_failed_jobs_lose_no_other_and_the_first_ones_exception_comes_back(user):
    write_app(user, "old")
    local = ["hydra.launcher.cluster=local", "hydra.launcher.restart.max_without_progress=1"]
    words = [*HPCSEQ, *local, "x=raise,crash,fine"]
    done = subprocess.run(words, cwd=user.home, env=user.env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "KeyError: 'of rank 1'" in done.stderr
    assert "killed by SIGABRT" in done.stdout
    assert [run["state"] for run in user.json("status")] == ["failed", "failed", "completed"]


def test_an_unknown_partition_gets_one_line(slurm_user):
    write_app(slurm_user, "old")
    words = [*HPCSEQ, "hydra.launcher.partition=hihg"]
    done = subprocess.run(words, cwd=slurm_user.home, env=slurm_user.env, capture_output=True)
    assert done.stderr.startswith(b"hpcseq: Slurm has no partition 'hihg'; did you mean high?")


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"timeout_min": 90, "mem_gb": 16, "nodes": 2}, {"time": 90, "mem": "16384M", "nodes": 2}),
        ({"gpus_per_task": 2, "tasks_per_node": 4}, {"gpus-per-node": 8, "ntasks-per-node": 4}),
        ({"gres": "gpu:a100:4", "cpus_per_gpu": 3}, {"gres": "gpu:a100:4", "cpus-per-task": 12}),
        (
            {"additional_parameters": {"gres": "gpu:2080ti:4"}, "cpus_per_gpu": 1},
            {"cpus-per-task": 4},
        ),
        ({"mem_per_cpu": "2G", "exclude": "n1"}, {"mem-per-cpu": "2G", "exclude": "n1"}),
        ({"additional_parameters": {"mail_type": "END"}}, {"mail-type": "END"}),
        ({"timeout_min": 2, "signal_delay_s": 120}, {"time": 2}),
        ({"partition": ["a", "b"], "min_time": "10m"}, {"partition": "a,b", "time-min": 10}),
        ({"nodes": 2, "spare_nodes": 1}, {"nodes": 3, "no-kill": True}),
    ],
)
def test_the_submitit_launchers_keys_keep_their_meaning(keys, options):
    asked = sbatch.options(as_config(LauncherConfig(cluster="slurm", name="app", **keys)))
    assert {option: asked[option] for option in options} == options


@pytest.mark.parametrize(
    ("further", "options"),
    [
        ({"time": "1-12:00:00"}, {"time": 2160}),
        ({"time": 90}, {"time": 90}),
        ({"time": "UNLIMITED"}, {"time": 0}),
        ({"mem_per_cpu": "2G"}, {"mem-per-cpu": "2G", "mem": None}),
        ({"mem": "1G"}, {"mem": "1024M"}),
        ({"gpus_per_task": "a100:2", "ntasks-per-node": 2}, {"gpus-per-node": "a100:4"}),
        ({"gpus-per-task": 1, "cpus_per_gpu": 6}, {"gpus-per-node": 1, "cpus-per-task": 6}),
        ({"gpus_per_task": "a100:1", "gres": "gpu:a100:1"}, {"gpus-per-node": None}),
        ({"nodes": 2, "ntasks": 6, "cpus_per_task": 3}, {"ntasks-per-node": 3, "cpus-per-task": 3}),
        ({"output": "a.log", "requeue": False}, {"output": None, "no-requeue": True}),
    ],
)
def test_additional_parameters_win_over_the_other_keys(further, options):
    keys = LauncherConfig(cluster="slurm", name="app", mem_gb=8, additional_parameters=further)
    asked = sbatch.options(as_config(keys))
    assert {option: asked.get(option) for option in options} == options


@pytest.mark.parametrize(
    ("asked", "name", "seconds"),
    [("SIGUSR1@90", "SIGUSR1", 90), ("12", "SIGUSR2", 60), ("B:USR1@300", "SIGTERM", 300)],
)
def test_sbatchs_signal_becomes_the_stop_signal(asked, name, seconds):
    config = as_config(LauncherConfig(cluster="slurm", additional_parameters={"signal": asked}))
    assert (config.restart.stop_signum.name, config.warn_before_s) == (name, seconds)


@pytest.mark.parametrize(
    "further", [{"time": "soon"}, {"nodes": "2-4"}, {"nodes": 2, "ntasks": 3}, {"signal": "@"}]
)
def test_an_option_that_cannot_be_followed_is_refused_by_its_key(further):
    with pytest.raises(UsageError, match="additional_parameters"):
        as_config(LauncherConfig(cluster="slurm", additional_parameters=further))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pack": 0}, "hydra.launcher.pack"),
        ({"min_time": "5h"}, "hydra.launcher.min_time=5h .* hydra.launcher.timeout_min=60"),
    ],
)
def test_a_refusal_names_the_launchers_own_keys(keys, message):
    with pytest.raises(UsageError) as refusal:
        as_config(LauncherConfig(cluster="slurm", **keys))
    assert re.search(message, with_launcher_keys(str(refusal.value)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hydra.launcher.wait=false", "hydra/sweeper=optuna"], "OptunaSweeper needs the jobs'"),
        (["hydra.launcher.restart.args=['resume=true']"], "Could not override 'resume'"),
        (["hydra.launcher.restart.args=['--resume']"], "write '--resume' as KEY=VALUE"),
        (["x=${hpcseq.dri}"], "did you mean dir?"),
        (["hydra/launcher=untyped", "+hydra.launcher.node=2"], "did you mean nodes?"),
    ],
)
def test_a_mistake_gets_one_line_and_no_run(user, words, message):
    write_app(user, "old")
    user.write("hydra/launcher/untyped.yaml", f"_target_: {LauncherConfig._target_}\ntime: 5\n")
    words = [*HPCSEQ[:-1], "++hydra.launcher.cluster=local", *words]
    done = subprocess.run(words, cwd=user.home, env=user.env, capture_output=True, text=True)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[0]
    assert not user.root.exists()


def test_a_run_is_shown_by_the_apps_own_overrides():
    lines = [
        "lr=1e-3",
        "+db@main=pg",
        "++a.b=[1,x]",
        "~c",
        "d={e:'f g'}",
        "h=inf",
        "hydra.verbose=1",
    ]
    keys = {"lr": 0.001, "db@main": "pg", "a.b": [1, "x"], "c": None, "d.e": "f g", "h": "inf"}
    assert _overrides.as_keys(lines) == keys


def test_the_report_leaves_out_overrides_that_name_a_secret():
    keys = dict.fromkeys(["comet.api_key", "db.password", "HF_TOKEN", "eos_token", "sort_key"])
    assert list(contents._public(keys)) == ["eos_token", "sort_key"]
