import json
import shutil
from pathlib import Path

import pytest

from hpcseq.ipc import messages
from hpcseq.runs.events import EventLog
from hpcseq.runs.folder import RunFolder
from tests.harness import python

CRASHES_ONCE = """
import os, signal
if os.environ["HPCSEQ_ATTEMPT"] == "1":
    os.kill(os.getpid(), signal.SIGSEGV)
"""


def read(run, attempt):
    return [json.loads(line) for line in run.events_file(attempt).read_text().splitlines()]


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path / "run")
    run.dir.mkdir()
    run.begin_attempt(1, 1, "job")
    return run


def test_the_first_attempt_gets_what_came_before_it_and_each_later_one_its_own(run):
    log = EventLog(run)
    log.add("early")
    log.begin_attempt(1, "job")
    run.begin_attempt(2, 1, "job")
    log.begin_attempt(2, "job")
    log.add("late", attempt=1)
    log.flush()
    assert [line["event"] for line in read(run, 1)] == ["early", "began", "late"]
    assert [line["event"] for line in read(run, 2)] == ["began"]


def test_a_line_is_short_and_holds_no_secret(run):
    log = EventLog(run)
    log.begin_attempt(1, "job")
    log.add_message("report", messages.Hello("s3cret", 0, "\udcff" + "x" * 5000, 7), rank=0)
    log.flush()
    line = read(run, 1)[-1]
    assert (line["type"], line["rank"], line["host"]) == ("Hello", 0, "?" + "x" * 199)
    assert "s3cret" not in run.events_file(1).read_text()


def test_a_deleted_run_is_not_brought_back(run):
    log = EventLog(run)
    shutil.rmtree(run.dir)
    log.begin_attempt(1, "job")
    log.flush()
    assert not run.dir.exists()


def test_a_crash_is_logged_from_the_first_report_to_the_decision(user):
    run = RunFolder(Path(user.run(*python(CRASHES_ONCE))["dir"]))
    user.assert_nothing_is_left()  # the last lines may follow the record
    first, second = read(run, 1), read(run, 2)
    assert [line["type"] for line in first if line["event"] == "report"][:4] == [
        *("Hello", "Checked", "Started", "Ended")
    ]
    assert [line["stage"] for line in first if line["event"] == "stage"] == [
        *("checking", "starting", "recording_start", "running"),
        *("awaiting_culprit", "saving", "killing", "concluding", "ended"),
    ]
    [crash], [end] = ([e for e in lines if e["event"] == "closed"] for lines in (first, second))
    assert (crash["failure"]["signal"], crash["decision"]["action"]) == ("SIGSEGV", "restart")
    assert ("failure" in end, end["decision"]["action"]) == (False, "complete")
    times = [line["time"] for line in first + second]
    assert times == sorted(times)
