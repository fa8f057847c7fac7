import pytest

from hpcseq.runs import block_sums
from hpcseq.runs.block_sums import BLOCK_BYTES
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


def test_a_file_that_its_writer_has_hashed_is_not_read_again(checkpoints, staging):
    (draft := checkpoints.draft(5, staging)).mkdir()
    with block_sums.HashingFile(draft / "state") as file:
        file.write(b"as written")
    (draft / "state").write_bytes(b"as damaged")
    (draft / "other").write_bytes(b"not hashed")
    checkpoints.commit(5, staging, sums={"state": file.sums})
    assert checkpoints.damage(5) == "state does not match its checksum"
    (checkpoints.path(5) / "state").write_bytes(b"as written")
    assert checkpoints.damage(5) is None
    (checkpoints.path(5) / "other").write_bytes(b"Not hashed")
    assert checkpoints.damage(5) == "other does not match its checksum"


def test_a_file_that_is_shorter_than_its_writer_says_is_not_published(checkpoints, staging):
    (draft := checkpoints.draft(5, staging)).mkdir()
    (draft / "state").write_bytes(b"half")
    with pytest.raises(OSError, match="state has 4 of the 5 bytes"):
        checkpoints.commit(5, staging, sums={"state": block_sums.of_bytes(b"whole")})
    assert not checkpoints.has(5)


@pytest.mark.parametrize("size", [0, 5, BLOCK_BYTES])
def test_a_file_that_has_grown_is_damaged(checkpoints, staging, size):
    (draft := checkpoints.draft(5, staging)).mkdir()
    (draft / "state").write_bytes(bytes(size))
    checkpoints.commit(5, staging)
    assert checkpoints.damage(5) is None
    (checkpoints.path(5) / "state").write_bytes(bytes(size + 1))
    assert checkpoints.damage(5)


def test_a_manifest_in_which_one_name_has_turned_into_another_is_damaged(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    (draft := checkpoints.draft(1, tmp_path)).mkdir()
    for name in ("__0_0", "__1_0"):
        (draft / name).write_text(name)
    checkpoints.commit(1, tmp_path)
    listed = checkpoints.path(1) / "manifest.json"
    listed.write_text(listed.read_text().replace("__0_0", "__1_0"))
    assert checkpoints.damage(1)
