"""What released versions stored still opens. Nothing under tests/stored/N is ever rewritten."""

import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from hpcseq.config import sweep
from hpcseq.config.compose import Composer
from hpcseq.drill import tensor_files
from hpcseq.runs.folder import RunFolder
from tests.harness import REPOSITORY, curve

STORED = REPOSITORY / "tests/stored"
FORMATS = sorted(path.name for path in STORED.glob("[0-9]*"))


@pytest.fixture
def stored(user):
    """A user with a whole run of the first release. The format of a run has not changed since."""
    shutil.copytree(STORED / "1", user.home, dirs_exist_ok=True)
    return user


@pytest.fixture
def release_queue(slurm_user):
    """Call it with a name to queue that job of release 0.1.0 again, and get its ended run.

    Scripts and pickles hold absolute paths, all under one folder. It is replaced by one whose path
    is as long, so that pickles stay valid.
    """
    then = b"/tmp/hpcseq-released"
    with tempfile.TemporaryDirectory(prefix="hpcseq-", dir="/tmp") as now:
        assert len(now) == len(then)
        shutil.copytree(STORED / "1/queued", now, dirs_exist_ok=True)
        for file in filter(Path.is_file, Path(now).rglob("*")):
            file.write_bytes(file.read_bytes().replace(then, os.fsencode(now)))
        Path(now, "env").symlink_to(sys.prefix)
        slurm_user.env["HPCSEQ_ROOT"] = f"{now}/runs"

        def queue(name):
            scripts = Path(now).glob("runs/.jobs/*/*_submission.sh")
            [script] = [each for each in scripts if f"--job-name={name}\n" in each.read_text()]
            job = slurm_user.shell("sbatch", "--parsable", "--hold", script)
            handover = script.parent / "handover/handover.json"
            handover.write_text(json.dumps(json.loads(handover.read_text()) | {"job": job}))
            slurm_user.shell("scontrol", "release", job)
            return slurm_user.wait({"id": name})

        yield queue
        slurm_user.assert_nothing_is_left()


def losses(rows):
    return [row["loss"] for row in rows]


def test_a_stored_run_opens_and_resumes_its_curve(stored):
    [run] = stored.json("status")
    assert (run["name"], run["state"], run["attempt"]) == ("stored", "cancelled", 2)
    assert stored.why(run, "cause", "signal") == [("signal", "SIGKILL"), ("cancelled", None)]
    assert "resuming from step" in stored("logs", "stored").stdout
    stored("report", "-o", "report.html")
    [resumed] = stored.json("resume", "stored")
    assert f"resuming from step {run['step']}\n" in stored("logs", "stored").stdout
    expected = json.loads((stored.home / "losses.json").read_text())
    assert losses(curve(resumed)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("version", FORMATS)
def test_a_stored_checkpoint_of_the_worker_api_resumes_exactly(user, version):
    shutil.copytree(STORED / version / "counter", user.home / "counter")

    def train(folder):
        user.env["HPCSEQ_RUN_DIR"] = folder
        return user.shell(sys.executable, STORED / "counter.py", "3")

    assert train("counter") == "hpcseq: resuming from step 4"
    train("whole")
    resumed, whole = (losses(curve({"dir": user.home / each})) for each in ("counter", "whole"))
    assert resumed == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("version", FORMATS)
def test_a_stored_sharded_checkpoint_resumes(user, version):
    shutil.copytree(STORED / version / "sharded", user.home / "sharded")
    user.env["HPCSEQ_RUN_DIR"] = "sharded"
    said = user.shell(sys.executable, STORED / "sharded.py", "6")  # two ranks saved it
    assert "hpcseq: resuming from step 3" in said
    expected = json.loads((STORED / "1/sharded-losses.json").read_text())
    assert losses(curve({"dir": user.home / "sharded"})) == pytest.approx(expected, rel=1e-4)


def test_a_drill_reads_the_checkpoints_of_every_format():
    for index in ("counter/checkpoints/*/objects.pt", "sharded/checkpoints/*/shards/.metadata"):
        paths = [next((STORED / version).glob(index)) for version in FORMATS]
        first, *later = (tensor_files.leaves(tensor_files.load(path)).keys() for path in paths)
        assert len(first) > 1 and all(each == first for each in later)


def test_a_job_that_was_queued_before_an_upgrade_completes(slurm_user, release_queue):
    upgraded = slurm_user.write("site/hpcseq-9.dist-info/METADATA", "Name: hpcseq\nVersion: 9\n")
    slurm_user.env["PYTHONPATH"] = str(upgraded.parents[1])
    run = release_queue("queued")
    logs = [slurm_user("logs", run["id"], "--rank", rank).stdout for rank in (0, 1)]
    assert [log.splitlines()[-1] for log in logs] == ["0 2 2 yes", "1 2 2 yes"]
    assert "hpcseq is 9 here but was 0.1.0 at submission" in logs[0]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the pickle holds bytecode of 3.11")
def test_a_hydra_job_that_was_queued_before_an_upgrade_returns_its_value(release_queue):
    [result] = Path(release_queue("app")["dir"]).glob("hydra-result-*.pkl")
    assert pickle.loads(result.read_bytes()).return_value == 42


def test_a_running_keeper_of_the_first_release_can_submit_a_successor(slurm_user):
    """It imports one module late, with SIGTERM blocked and in the user's folder."""
    old_keeper = """
import json, signal, sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

for name, folder in json.loads(sys.argv[1]).items():
    sys.modules[name] = ModuleType(name)
    sys.modules[name].__path__ = [folder]
before = set(sys.modules)
from hpcseq.supervise import slurm_jobs
assert [name for name in set(sys.modules) - before if "hpcseq" in name] == [slurm_jobs.__name__]

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
batch = SimpleNamespace(dir=Path(sys.argv[2]))
options = {"job-name": "next", "nodes": 1, "ntasks-per-node": 1, "cpus-per-task": 1, "time": 5}
try:
    slurm_jobs.submit(None, options | {"partition": "nowhere"}, batch, size=1)
except OSError as error:
    assert "invalid partition" in str(error), error
    print(slurm_jobs.submit(None, options | {"hold": True}, batch, size=1).job)
"""
    run = slurm_user.start("cluster=slurm", "cluster.sbatch.hold=true", "--", "true")
    [batch] = slurm_user.root.glob(".jobs/*")
    shutil.rmtree(batch / "handover")
    slurm_user.write("json.py", "raise SystemExit('the user has a module of this name')")
    loaded = ("hpcseq", "hpcseq.supervise")
    packages = {name: str(REPOSITORY / name.replace(".", "/")) for name in loaded}
    job = slurm_user.shell(sys.executable, "-Ic", old_keeper, json.dumps(packages), batch)
    (slurm_user.home / "json.py").unlink()
    assert slurm_user.status(run)["job_id"] == job != run["job_id"]
    assert slurm_user.shell("squeue", "-h", "-j", job, "-o", "%j %Z") == f"next {slurm_user.home}"


def test_a_stored_checkpoint_is_verified_forked_and_cleaned(stored):
    [run] = stored.json("status")
    checkpoints = RunFolder(Path(run["dir"])).checkpoints
    newest = checkpoints.last_step()
    assert checkpoints.damage(newest) is None
    [fork] = stored.json("fork", "stored", "name=child")
    assert fork["state"] == "completed"
    assert f"resuming from step {newest}\n" in stored("logs", "child").stdout
    stored("clean", "--all", "--yes")
    assert checkpoints.damage(newest) is None
    assert not list(checkpoints.dir.glob("*.added"))
    file = checkpoints.path(newest) / "loop.pt"
    file.write_bytes(file.read_bytes()[::-1])
    assert checkpoints.damage(newest) == "loop.pt does not match its checksum"


def test_a_newer_run_is_refused_by_name(stored):
    [file] = stored.root.glob("*/run.json")
    file.write_text('{"format": 99, "all": "else has changed"}')
    for command in ("why", "logs", "resume", "cancel", "translate"):
        assert "has format 99" in stored.refused(command, file.parent.name)
    assert "has format 99" in stored("status").stderr


def test_a_newer_checkpoint_is_refused_by_name_and_left_alone(stored):
    newest = max(stored.root.glob("*/checkpoints/*"))
    (newest / "manifest.json").write_text('{"format": 99}')
    (newest / "format.txt").write_text("99")
    for command in ("translate", "resume"):
        assert "has format 99" in stored.refused(command, "stored")
    assert "has format 99" in stored.refused("clean", "--all", "--yes")
    assert newest.is_dir()


@pytest.mark.parametrize(
    ("overrides", "command", "run_id"),
    [
        ([], [], "run-2a919ea8bf"),
        (["experiment=multi30k", "seed=3"], [], "multi30k-22b386570a"),
        (["args.lr=1e-3"], ["python", "train.py"], "run-15b2460e5f"),
    ],
)
def test_a_request_keeps_its_id(tmp_path, monkeypatch, overrides, command, run_id):
    """Or the command that made a run would start another, and not find it."""
    monkeypatch.chdir(tmp_path)
    assert sweep.one_request([*overrides, "root=runs"], command, Composer()).id == run_id


@pytest.mark.parametrize(
    ("overrides", "command", "ids"),
    [
        (["resources.cpus_per_proc=1,2"], [], ["run-2a919ea8bf", "run-b9b66b787d"]),
        (["resources=default,gpu"], [], ["run-2a919ea8bf", "run-ab87a51365"]),
        (["cluster=local,slurm"], [], ["run-46153ad032", "run-2a919ea8bf"]),
        (["resources.gpus_per_node=1,2"], [], ["run-f3467b1564", "run-fe705ddf12"]),
        (
            ["args.workers=${resources.cpus_per_proc}", "seed=1,2"],
            [],
            ["run-c0e1f0cdeb", "run-12e2ea5466"],
        ),
        (
            ["seed=1,2"],
            ["train", "${resources.cpus_per_proc}"],
            ["run-f345b3d059", "run-0a6e1b8a73"],
        ),
    ],
)
def test_a_sweep_keeps_its_ids(tmp_path, monkeypatch, overrides, command, ids):
    """Swept keys count, and 0.1.0 had another default for resources.cpus_per_proc."""
    monkeypatch.chdir(tmp_path)
    requests = sweep.requests([*overrides, "root=runs"], command, Composer(), multirun=True)
    assert [request.id for request in requests] == ids
