import errno
import io

import pytest

from hpcseq.runs import files
from hpcseq.runs.folder import Claim, RunFolder, Superseded
from hpcseq.runs.records import Decision, Submission


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path)


@pytest.mark.parametrize("has_saved", [False, True])
def test_an_attempt_cannot_rewrite_its_record_once_the_next_has_begun(run, has_saved):
    old = run.begin_attempt(1, 1, "old")
    if has_saved:
        run.save_attempt(old)
    run.begin_attempt(2, 1, "new")
    old.decision = Decision("fail", "too late")
    with pytest.raises(Superseded):
        run.save_attempt(old)
    assert run.attempt(1).decision is None


def test_a_fence_removes_the_staging_folder_of_an_earlier_fence_that_was_cut_short(run):
    run.begin_attempt(1, 1, "old")
    staging = run.staging_dir(1)
    moved = staging.rename(staging.with_name(".staging.0"))
    run.begin_attempt(2, 1, "new")
    assert not moved.exists()


class Stale(io.BytesIO):
    def read(self):
        raise OSError(errno.ESTALE, "Stale file handle")


@pytest.mark.parametrize("first", [Stale, lambda: io.BytesIO(b'{"num')], ids=["nfs", "fuse"])
def test_a_record_that_is_replaced_while_it_is_read_is_read_again(run, monkeypatch, first):
    attempt, opened = run.begin_attempt(1, 1, "a"), [first()]
    real = files.open_to_read
    monkeypatch.setattr(files, "open_to_read", lambda path: opened.pop() if opened else real(path))
    assert run.attempt(1) == attempt


def test_a_job_keeps_its_run_if_its_submission_is_read_cut_short(tmp_path, monkeypatch):
    opened = [io.BytesIO(files.as_json(Submission(1, False, "ours", 0, {}))), io.BytesIO(b'{"num')]
    monkeypatch.setattr(files, "open_to_read", lambda path: opened.pop())
    assert not RunFolder(tmp_path, Claim(1, "ours")).is_lost()


def test_looking_for_a_file_creates_nothing(tmp_path):
    assert not files.exists(tmp_path / "absent/too")
    assert not files.exists(tmp_path / "absent")
    assert list(tmp_path.iterdir()) == []
