import os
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


def test_a_mistake_raises_the_commands_own_message():
    with pytest.raises(hpcseq.UsageError, match=r"did you mean train\.steps"):
        hpcseq.submit("train.stpes=1")


def test_submitting_imports_no_torch_and_a_rank_no_hydra(user):
    check = "import sys, hpcseq; hpcseq.{}; print({!r} in sys.modules)"
    assert user.shell(sys.executable, "-c", check.format("submit", "torch")) == "False"
    assert user.shell(sys.executable, "-c", check.format("Loop", "hydra")) == "False"
