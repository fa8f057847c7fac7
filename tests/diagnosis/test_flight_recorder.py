"""Reading torch's dumps without torch, and the variables that get them written."""

import os
import pickle
from pathlib import Path

import msgspec
import pytest

from hpcseq.diagnosis.flight_recorder import progress
from hpcseq.ipc.flight_recorder import dump_file
from hpcseq.ipc.rank_end import GroupProgress
from hpcseq.runs.folder import RunFolder
from hpcseq.supervise.keeper import nccl


def entry(number, state, retired=False, group="0", name="nccl:all_reduce", is_p2p=False):
    return {
        "process_group": (group, "default_pg"),
        "collective_seq_id": number,
        "profiling_name": name,
        "state": state,
        "retired": retired,
        "is_p2p": is_p2p,
        "frames": [{"name": "step", "filename": "train.py", "line": 3}],
    }


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        file = dump_file(RunFolder(tmp_path), 1, "nccl", 3)
        file.parent.mkdir(parents=True)
        file.write_bytes(content)
        return progress(RunFolder(tmp_path), 1, 3)

    return write_and_read


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([entry(1, "completed", True), entry(2, "completed")], (2,)),
        ([entry(1, "scheduled", True)], (1,)),  # gloo's never say "completed"
        ([entry(1, "completed"), entry(2, "started"), entry(3, "scheduled")], (3, "all_reduce", 2)),
        ([entry(1, "scheduled"), entry(1, "completed", name="nccl:coalesced")], (1,)),
        (
            [entry(4, "completed"), entry(4, "scheduled", name="nccl:recv 0<-1", is_p2p=True)],
            (4, "recv 0<-1", 0),
        ),
    ],
)
def test_a_dump_is_summed_up_for_each_group(read, entries, expected):
    assert read(pickle.dumps({"entries": entries})) == [GroupProgress("nccl group 0", *expected)]


def test_a_summary_stays_small_and_keeps_what_is_unfinished(read):
    entries = [entry(1, "completed", group=f"{n}" * 999) for n in range(1999)]
    found = read(pickle.dumps({"entries": [*entries, entry(1, "started", group="last")]}))
    assert found[0] == GroupProgress("nccl group last", 1, "all_reduce", 1)
    assert len(msgspec.json.encode(found)) < 4096


@pytest.mark.parametrize(
    "content", [b"", pickle.dumps({"entries": [entry(1, "started")]})[:-9], pickle.dumps([1])]
)
def test_a_damaged_dump_counts_as_none(read, content):
    assert read(content) == []


def test_a_dump_runs_no_code(read, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert read(pickle.dumps({"entries": [Call()]})) == []
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("deadline_s", [1, 120, 3600])
def test_torch_lets_a_survivor_live_until_its_deadline_and_aborts_nothing(deadline_s):
    values = nccl.defaults(deadline_s, Path("trace-"), {})
    watchdog_s = 4 * int(values["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]) / 1000
    assert deadline_s + 60 < watchdog_s < int(values["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"])
    assert values["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"


@pytest.mark.parametrize(
    ("own", "left_out"),
    [
        ("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"),
        ("NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
        ("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", "TORCH_FR_DUMP_TEMP_FILE"),
    ],
)
def test_a_users_setting_stands_under_either_of_its_names(own, left_out):
    usual = nccl.defaults(120, Path("trace-"), {})
    assert usual.keys() - nccl.defaults(120, Path("trace-"), {own: "1"}).keys() == {left_out}
