"""`score`, `save` and `publish` work on rank 0 alone as they do on every rank."""

from itertools import permutations
from pathlib import Path

import pytest

from hpcseq.runs import files
from hpcseq.runs.checkpoints import Checkpoints
from hpcseq.worker.publishing import Publisher
from tests.harness import python

# Steps this short share a step sync, so none is due at any of these calls.
CALLS = """
import torch.distributed as dist, hpcseq

hpcseq.join()
rank, loop = dist.get_rank(), hpcseq.Loop()
for epoch in loop.epochs(2):
    if rank == 0 and epoch == 1:
        loop.score(3)
    for _ in loop.batches(range(100)):
        if rank == 0 and loop.step == 75:
            loop.score(4)
        if rank == 0 and loop.step == 77:
            loop.save()
        if loop.step == 131:
            loop.score(2 - rank)
        if loop.step == 133:
            loop.save()
        with loop.publish("latest") as path:
            path.write_text(f"{rank} {loop.step}")
if rank == 0:
    with loop.publish("alone") as path:
        path.write_text("0")
"""


def test_each_call_takes_effect_at_its_own_step(user):
    run = user.run("resources.procs_per_node=2", "checkpoint.keep=9", *python(CALLS))
    assert run["attempt"] == 1
    folder = Path(run["dir"])
    checkpoints = Checkpoints(folder / "checkpoints")
    best = {step: checkpoints.best_as_of(step) for step in checkpoints.steps()}
    assert best == {75: 75, 77: 75, 100: 100, 131: 131, 133: 131, 200: 131}
    assert [(folder / name).read_text() for name in ("latest", "alone")] == ["0 200", "0"]


@pytest.fixture
def publish(tmp_path):
    """Call it with a rank and the names of its files in a folder, or none for a plain file."""
    (staging := tmp_path / "staging").mkdir()

    def publish(rank, *names):
        publisher = Publisher(staging, rank)
        with publisher.draft("result") as draft:
            for path in [draft / name for name in names] or [draft]:
                path.parent.mkdir(exist_ok=True)
                path.write_text(str(rank))
            publisher.publish(draft, tmp_path / "result")

    return publish


@pytest.mark.parametrize("ranks", [*permutations(range(3)), (2,)])
def test_rank_0s_file_stays_in_any_order(tmp_path, publish, ranks):
    for rank in ranks:
        publish(rank)
    assert (tmp_path / "result").read_text() == str(min(ranks))


def test_rank_0s_file_stays_if_it_comes_just_before_anothers_rename(tmp_path, publish, monkeypatch):
    move = files.move

    def overtaken(source, target):
        if target == tmp_path / "result":
            monkeypatch.undo()
            publish(0)
        return move(source, target)

    monkeypatch.setattr(files, "move", overtaken)
    publish(1)
    assert (tmp_path / "result").read_text() == "0"


@pytest.mark.parametrize("ranks", [(0, 1), (1, 0)])
def test_a_folder_gets_the_files_of_all_ranks(tmp_path, publish, ranks):
    for rank in ranks:
        publish(rank, "index", f"shard-{rank}")
    found = {path.name: path.read_text() for path in (tmp_path / "result").iterdir()}
    assert found == {"index": "0", "shard-0": "0", "shard-1": "1"}
