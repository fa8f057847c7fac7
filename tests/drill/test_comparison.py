"""Two runs' weights are the same if their tensors are, in whatever files a library put them."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hpcseq.drill import tensor_files
from hpcseq.drill.comparison import compare
from hpcseq.runs.block_sums import HashingFile
from hpcseq.runs.checkpoints import LOOP_FILE, OBJECTS_FILE, RankIndex
from hpcseq.runs.folder import RunFolder
from hpcseq.worker.checkpoint import per_rank, shards, state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def weights():
    return {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(2, 3)}


def write_loop(tensors, folder, epoch=0):
    torch.save({"model": tensors}, folder / OBJECTS_FILE)
    torch.save({"ranks": [{"position": {"epoch": epoch, "taken": 0}}]}, folder / LOOP_FILE)


def write_shards(tensors, folder):
    write_loop({name: each.to("meta") for name, each in tensors.items()}, folder)
    shards.write(tensors, folder, None, HashingFile)


def write_second_rank(tensors, folder):
    write_loop(weights() | {"b": torch.zeros(1)}, folder)
    state.write_rank({"model": per_rank.without(tensors, [])}, folder, 1)
    RankIndex(2, {"model": [0, 1]}).write(folder)


def write_lightning(tensors, folder):
    best = {"best_k_models": {str(folder): torch.zeros(1)}}
    rest = {"pytorch-lightning_version": "2", "callbacks": best, "loops": torch.rand(1)}
    torch.save({"state_dict": tensors, **rest}, folder / "lightning.ckpt")


def write_hugging_face(tensors, folder):
    compact = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(compact, folder / "model.safetensors", {"in": str(folder)})
    torch.save({"output_dir": folder}, folder / "training_args.bin")


def write_legacy(tensors, folder):
    torch.save(tensors, folder / "model.pth", _use_new_zipfile_serialization=False)


WRITERS = [
    write_loop,
    write_shards,
    write_second_rank,
    write_lightning,
    write_hugging_face,
    write_legacy,
]
OTHERS = {
    "one value": lambda a, b: {"a": a, "b": b.index_put((torch.tensor(1),) * 2, torch.tensor(2.0))},
    "swapped": lambda a, b: {"a": b, "b": a},
    "another shape": lambda a, b: {"a": a.view(3, 2), "b": b},
    "another type": lambda a, b: {"a": a.view(torch.int32), "b": b},
    "one missing": lambda a, b: {"a": a},
}


@pytest.fixture
def runs(tmp_path):
    runs = [RunFolder(tmp_path / name) for name in ("first", "second")]
    for run in runs:
        run.checkpoints.path(5).mkdir(parents=True)
    return runs


def compared(runs, write, *contents):
    for run, content in zip(runs, contents, strict=True):
        write(content, run.checkpoints.path(5))
    found = compare(*runs)
    return found.weights_compared, found.weights_diverge_at


@pytest.mark.parametrize("write", WRITERS)
def test_the_same_tensors_are_identical_however_they_were_stored(runs, write):
    a, b = weights().values()
    views = {"b": torch.ones(1).expand_as(b), "a": torch.cat([b, a], 1).T.contiguous().T[:, 3:]}
    assert compared(runs, write, weights(), views) == (1, None)


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
@pytest.mark.parametrize("write", WRITERS)
def test_other_tensors_differ(runs, write, other):
    assert compared(runs, write, weights(), other(**weights())) == (1, 5)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: np.full(3, n),
        lambda n: torch.tensor(n, dtype=torch.bfloat16),
        lambda n: torch.tensor([0.0, n]).to(torch.float8_e4m3fn),
        lambda n: torch.tensor([0, n], dtype=torch.uint16),
        lambda n: torch.tensor([0, n]).to_sparse(),
        lambda n: torch.nn.ParameterList([torch.full([2], float(n))]),
    ],
)
def test_every_kind_of_value_in_a_loops_checkpoint_counts(runs, make):
    assert compared(runs, write_loop, make(1), make(1)) == (1, None)
    assert compared(runs, write_loop, make(1), make(2)) == (1, 5)
    assert isinstance(tensor_files.load(runs[0].checkpoints.path(5) / OBJECTS_FILE), dict)


def test_a_checkpoint_before_an_epochs_end_is_not_compared_with_one_after(runs):
    assert compared(runs, lambda n, folder: write_loop(n, folder, epoch=n), 1, 2) == (0, None)


def test_a_programs_own_files_are_compared_in_any_folder(runs):
    for number, run in enumerate(runs):
        for folder in ("final", f"checkpoint-{number}", "logs/version_0"):
            (run.dir / folder).mkdir(parents=True)
            torch.save(torch.tensor(number), run.dir / folder / "model.pt")
        torch.save(weights(), run.dir / "same.pt")
        torch.save({"seconds": number}, run.dir / "no-tensors.pt")
        (run.dir / "raw.bin").write_bytes(bytes([number]))
    torch.save(weights(), runs[0].dir / "missing.pt")
    found = compare(*runs)
    assert found.differing_files == ["final/model.pt", "missing.pt", "raw.bin"]
    assert found.weights_compared == 4


@pytest.mark.parametrize(
    ("is_hugging_face", "step", "name", "diverges"),
    [
        (True, 8, "loss", False),  # the mean of steps 6 to 8, and not of 5 to 8
        (True, 12, "train_loss", False),
        (True, 12, "train_runtime", False),
        (True, 12, "loss", True),
        (True, 8, "grad_norm", True),
        (False, 8, "loss", True),
    ],
)
def test_hugging_faces_timings_and_cut_means_are_no_difference(
    runs, is_hugging_face, step, name, diverges
):
    for number, run in enumerate(runs):
        rows = {each: {"step": each, "loss": 1} for each in (4, 8, 12)}
        rows[step][name] = number
        run.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows.values()))
    runs[1].begin_attempt(1, 1, "resumes from step 5")
    if is_hugging_face:
        (runs[1].checkpoints.path(5) / "trainer_state.json").touch()
    assert compare(*runs).metrics_diverge_at == (step if diverges else None)


def test_reading_a_file_runs_nothing_that_it_names(tmp_path):
    class Mkdir:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save([Mkdir(), torch.ones(1)], tmp_path / "model.pt")
    assert list(tensor_files.leaves(tensor_files.load(tmp_path / "model.pt"))) == ["[1]"]
    assert not (tmp_path / "made").exists()
