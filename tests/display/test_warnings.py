from pathlib import Path

import pytest

from hpcseq.runs.folder import RunFolder
from tests.harness import User

DIES_ONCE = ["--", "sh", "-c", '[ "$HPCSEQ_ATTEMPT" = 2 ] || kill -9 $$']


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("warned"))
    for found in user.json("run", "-m", "name=a,b", *DIES_ONCE):
        warnings = RunFolder(Path(found["dir"])).warnings
        warnings.add(1, "cannot_save", "the disk was full")
        warnings.add(1, "not_exact", "an older reason")
        warnings.add(2, "not_exact", "a loader \x1b[2J has no state")
    return user


def test_a_run_shows_the_latest_warning_of_a_kind_and_no_failed_save_of_the_past(user):
    [run] = user.json("status", "a")
    assert run["warnings"] == ["not exact: a loader \x1b[2J has no state"]


@pytest.mark.parametrize("command", ["status", "why"])
def test_a_warning_is_printed_as_text(user, command):
    shown = user(command, "a").stdout
    assert "not exact: a loader" in shown
    assert "\x1b" not in shown


def test_a_sweep_has_one_line_for_each_kind(user):
    [line] = [line for line in user("status").stdout.splitlines() if line.startswith("warning")]
    assert " and 1 more: not exact" in line
