"""A checkpoint is held in memory only if every limit leaves room for it beside the ranks' peak."""

import pytest

from hpcseq.ipc.messages import Used
from hpcseq.supervise.keeper.usage.room import FreeMemory, Room

MB = 1 << 20
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


def system(root, available_mb, files=()):
    files = {"proc/self/cgroup": "0::/\n", **dict(files)}
    files["proc/meminfo"] = f"MemFree:  1 kB\nMemAvailable:   {available_mb << 10} kB\n"
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))
    return FreeMemory(root)


JOB_V2 = {
    "proc/self/cgroup": "0::/job/step/task\n",
    f"{V2}/job/step/task/memory.max": "max\n",
    f"{V2}/job/memory.max": 1000 * MB,
    f"{V2}/job/memory.current": 900 * MB,
    f"{V2}/job/memory.stat": f"file {700 * MB}\ninactive_file {200 * MB}\nactive_file {MB}\n",
}
JOB_V1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/job/step\n",
    f"{V1}/job/step/memory.limit_in_bytes": 9223372036854771712,
    f"{V1}/job/memory.limit_in_bytes": 1000 * MB,
    f"{V1}/job/memory.usage_in_bytes": 900 * MB,
    f"{V1}/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {50 * MB}\n",
}


@pytest.mark.parametrize(
    ("available_mb", "files", "free_mb"),
    [
        (5000, {}, 5000),
        (5000, JOB_V2, 301),
        (200, JOB_V2, 200),
        (5000, JOB_V2 | {f"{V2}/job/memory.high": 800 * MB}, 101),
        (5000, JOB_V1, 150),
        (5000, JOB_V1 | {f"{V1}/job/memory.usage_in_bytes": ""}, 0),
    ],
)
def test_the_tightest_limit_counts_and_page_cache_is_free(tmp_path, available_mb, files, free_mb):
    assert system(tmp_path, available_mb, files).read_mb() == free_mb


def largest_mb(room, peak_mb=0):
    return max(size for size in range(5000) if not size or room.has(size * MB, peak_mb))


def test_what_a_dead_rank_has_freed_is_kept_for_the_next_attempt(tmp_path):
    room = Room(None, system(tmp_path, 1000))
    room.begin_attempt(node_ranks=2)
    room.add(Used(1, 1, mem_mb=3000, peak_mb=3100))
    system(tmp_path, 4000)
    assert largest_mb(room) == 400
    room.begin_attempt(node_ranks=2)
    system(tmp_path, 9000)
    assert largest_mb(room) == 400


def test_a_spare_goes_by_the_peak_of_another_nodes_rank(tmp_path):
    room = Room(None, system(tmp_path, 9000))
    room.begin_attempt(node_ranks=2)
    assert largest_mb(room, peak_mb=4000) == 500


def test_a_limit_that_no_cgroup_enforces_counts_too(tmp_path):
    room = Room(7000, system(tmp_path, 90000))
    room.begin_attempt(node_ranks=2)
    room.add(Used(1, 1, mem_mb=1000, peak_mb=3000))
    assert largest_mb(room) == 500
