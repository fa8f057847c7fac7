import pytest

from hpcseq.runs.checkpoints import Checkpoints


def save(checkpoints, step, staging):
    checkpoints.draft(step, staging).mkdir()
    (checkpoints.draft(step, staging) / "state").write_bytes(bytes(1000))
    checkpoints.commit(step, staging)


@pytest.fixture
def staging(tmp_path):
    (tmp_path / "staging").mkdir()
    return tmp_path / "staging"


@pytest.fixture
def checkpoints(tmp_path, staging):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    for step in (1, 2, 3, 4):
        save(checkpoints, step, staging)
    return checkpoints


def test_the_newest_and_the_best_are_kept(checkpoints, staging):
    checkpoints.prune(keep=2, best=1, staging=staging)
    assert checkpoints.steps() == [1, 3, 4]
    assert list(staging.iterdir()) == []


@pytest.mark.parametrize("name", ["state", "manifest.json"])
@pytest.mark.parametrize("harm", ["truncate", "flip", "delete"])
def test_a_damaged_checkpoint_is_passed_over_and_can_be_written_anew(
    checkpoints, staging, capsys, name, harm
):
    path = checkpoints.path(4) / name
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content[:50] if harm == "truncate" else content)
    if harm == "delete":
        path.unlink()
    assert checkpoints.prepare_resume(staging) == 3
    assert "warning: skipping" in capsys.readouterr().err
    save(checkpoints, 4, staging)
    assert checkpoints.prepare_resume(staging) == 4


def test_no_flipped_bit_of_a_manifest_goes_unnoticed(checkpoints, staging):
    manifest = checkpoints.path(4) / "manifest.json"
    sound = manifest.read_bytes()
    for bit in range(8 * len(sound)):
        flipped = bytearray(sound)
        flipped[bit // 8] ^= 1 << bit % 8
        manifest.write_bytes(flipped)
        if flipped.split() != sound.split():
            assert checkpoints.damage(4), flipped
