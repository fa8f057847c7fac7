import subprocess
import sys

import pytest

from hpcseq.backends.slurm import sbatch
from hydra_plugins.hpcseq_launcher._config import as_config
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
    ],
)
def test_the_submitit_launchers_keys_keep_their_meaning(keys, options):
    asked = sbatch.options(as_config(LauncherConfig(cluster="slurm", name="app", **keys)))
    assert {option: asked[option] for option in options} == options
