import json
import os
import pickle
import sys

import pytest

import hpcseq
from tests.harness import program, until


@pytest.fixture(autouse=True)
def as_the_user(user, monkeypatch):
    monkeypatch.chdir(user.home)
    for name in ("HPCSEQ_ROOT", "TEST_USER"):
        monkeypatch.setenv(name, user.env[name])
    yield
    del os.environ["TEST_USER"]


def test_a_sweep_returns_runs_with_their_states_and_metrics(user):
    log = """echo '{"step": 1, "loss": ${args.x}}' > "$HPCSEQ_RUN_DIR/metrics.jsonl\""""
    runs = hpcseq.submit("args.x=1,2", command=["sh", "-c", f"{log}; [ ${{args.x}} = 1 ]"])
    assert [run.wait() for run in runs] == [run.state for run in runs] == ["completed", "failed"]
    assert [run.metrics for run in runs] == [{"loss": 1}, {"loss": 2}]
    assert {run.id for run in runs} == {run["id"] for run in user.json("status")}


def test_a_run_can_be_waited_for_with_a_limit_and_cancelled():
    [run] = hpcseq.submit(command=program("bare", "pause")[1:])
    until(lambda: run.state == "running")
    with pytest.raises(TimeoutError):
        run.wait(timeout_s=0)
    hpcseq.Run(run.dir).cancel()
    assert run.wait() == "cancelled"


def test_a_run_is_pickled_as_its_folder_alone():
    [run] = hpcseq.submit(command=["true"])
    pickled = pickle.dumps(run, protocol=0)
    assert b"RunFolder" not in pickled
    assert pickle.loads(pickled).wait() == run.state == "completed"


# The audit hook also sees a change that is undone before `submit` returns.
IN_THREADS = """
import json, os, sys, threading
from concurrent.futures import ThreadPoolExecutor
import hpcseq

changes, barrier, stderr = [], threading.Barrier(4), sys.stderr
def audit(event, args):
    if event in ("os.putenv", "os.unsetenv", "os.chdir") or sys.stderr is not stderr:
        changes.append(event)
sys.addaudithook(audit)

def sweep(name):
    barrier.wait()
    log = 'echo ${args.letter} ${seed} "$OWN" > "$HPCSEQ_RUN_DIR/seen"'
    keys = [f"cluster={sys.argv[1]}", f"name={name}", f"cluster.env.OWN={name}", "seed=1,2"]
    runs = hpcseq.submit(*keys, "experiment=own", command=["sh", "-c", log], config_dir=name)
    return [(run.id, run.wait(), run.state, (run.dir / "seen").read_text()) for run in runs]

with ThreadPoolExecutor(4) as pool:
    sweeps = list(pool.map(sweep, "abca"))
print(json.dumps([sweeps, changes]))
"""


@pytest.mark.parametrize("cluster", ["local", "slurm"])
def test_threads_submit_their_own_sweeps_and_change_nothing_of_the_process(request, cluster):
    user = request.getfixturevalue("slurm_user" if cluster == "slurm" else "user")
    user.env |= {"SBATCH_TIMELIMIT": "1", "SLURM_NTASKS": "9"}  # sbatch must not see these
    for name in "abc":
        text = f"# @package _global_\nargs: {{letter: {name.upper()}}}\n"
        user.write(f"{name}/experiment/own.yaml", text)
    sweeps, changes = json.loads(user.shell(sys.executable, "-c", IN_THREADS, cluster))
    assert changes == []
    for name, runs in zip("abca", sweeps, strict=True):
        seen = [f"{name.upper()} {seed} {name}\n" for seed in (1, 2)]
        assert [run[1:] for run in runs] == [["completed", "completed", text] for text in seen]
    assert sweeps[0] == sweeps[3]
    assert [len(list(run.glob("submissions/*"))) for run in user.root.glob("?-*")] == [1] * 6


def test_a_mistake_raises_the_commands_own_message():
    with pytest.raises(hpcseq.UsageError, match=r"did you mean train\.steps"):
        hpcseq.submit("train.stpes=1")


def test_submitting_imports_no_torch_and_a_rank_no_hydra(user):
    check = "import sys, hpcseq; hpcseq.{}; print({!r} in sys.modules)"
    assert user.shell(sys.executable, "-c", check.format("submit", "torch")) == "False"
    assert user.shell(sys.executable, "-c", check.format("Loop", "hydra")) == "False"
