import shutil
import sys

import pytest

from hpcseq.launch.snapshot import Snapshot
from hpcseq.runs.root import Root
from hpcseq.runs.snapshots import StoredSnapshot, move_strays


def store(project, root):
    snapshot, root = Snapshot.of(project), Root((project / root).resolve())
    snapshot.store(root)
    return StoredSnapshot.open(root.snapshot_dir(snapshot.code.snapshot))


@pytest.mark.parametrize("root", ["runs", "out/a/runs", "pkg/runs", "scratch/runs", "scratch", "."])
def test_a_root_can_be_copied_by_a_program_that_follows_links(user, root):
    project = user.write("project/pkg/train.py", "").parents[1]
    (project / "scratch").symlink_to(user.write("elsewhere/notes.txt", "").parent)
    user.write("project/out/a/data.txt", "data")
    store(project, "another_root")
    stored = store(project, root)
    store(project, "another_root")
    shutil.copytree(project / root, user.home / "copy")
    assert (stored.dir / "out/a/data.txt").read_text() == "data"
    assert stored.strays() == []


def test_the_users_own_files_in_the_root_are_reached_from_the_snapshot(user):
    user.write("runs/pretrained/weights.pt", "old")
    user.write("runs/train-0123456789/run.json", "{}")
    stored = store(user.home, "runs")
    assert [path.name for path in (stored.dir / "runs").iterdir()] == ["pretrained"]
    assert (stored.dir / "runs/pretrained/weights.pt").read_text() == "old"
    (stored.dir / "runs/scores.txt").write_text("new")
    move_strays(stored, stored.strays())
    assert (user.root / "scores.txt").read_text() == "new"


def test_links_that_loop_or_dangle_are_removed_when_the_code_is_submitted_again(user):
    results = user.write("results/old.txt", "").parent
    stored = store(user.home, "runs")
    (stored.dir / "runs").rmdir()
    (stored.dir / "runs").symlink_to(user.root)  # as version 0.1 did
    shutil.rmtree(results)
    store(user.home, "runs")
    assert not (stored.dir / "runs").is_symlink()
    (stored.dir / "results").mkdir()


WRITES_BESIDE_ITSELF = """
import sys, time
from pathlib import Path
while not Path("go").exists():
    time.sleep(0.05)
out = Path(__file__).parent / "results"
out.mkdir(exist_ok=True)
(out / sys.argv[1]).write_text("weights")
"""


def test_the_last_run_of_a_snapshot_moves_results_to_the_project_and_each_says_where(user):
    user.write("train.py", WRITES_BESIDE_ITSELF)
    command = ["--", sys.executable, "train.py"]
    first = user.start("name=first", *command, "a.pt")
    last = user.start("name=last", "after=first", *command, "b.pt")
    user.write("go", "")
    [folder] = user.root.glob(".code/*")
    assert f"moved results to {user.home}" in user.wait(last)["warnings"][0]
    assert f"results in {folder}, to be moved" in user.status(first)["warnings"][0]
    for results in (user.home / "results", folder / "results"):
        assert sorted(file.name for file in results.iterdir()) == ["a.pt", "b.pt"]


def test_pytest_runs_a_test_file_that_comes_from_the_snapshot(user):
    user.write("test_own.py", "def test_own(): assert '.code' in __file__")
    user.run("--", sys.executable, "-m", "pytest", "test_own.py")
