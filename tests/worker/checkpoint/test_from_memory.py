import pytest

from hpcseq.worker.checkpoint.from_memory import transfers


@pytest.mark.parametrize(
    ("has", "lacks", "expected"),
    [
        ([0], [], []),
        ([1], [0], [(1, 0)]),
        ([0, 2, 4], [6], [(0, 6)]),
        ([3], [0, 1, 2, 4, 5, 6], [(3, 0), (3, 1), (0, 2), (3, 4), (0, 5), (1, 6)]),
    ],
)
def test_each_node_gets_one_copy_and_passes_it_on(has, lacks, expected):
    assert list(transfers(has, lacks)) == expected
