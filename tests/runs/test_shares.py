import pytest

from hpcseq.runs import shares


@pytest.mark.parametrize(
    ("blocks", "helpers", "expected"),
    [
        ({"a": 5, "b": 1}, None, [{"a": (0, 3)}, {"a": (3, 5), "b": (0, 1)}]),
        ({"a": 4, "ranks/1.pt": 9}, None, [{"a": (0, 2)}, {"a": (2, 4), "ranks/1.pt": (0, 9)}]),
        (
            {"s/__1_0.distcp": 1, "s/__0_0.distcp": 3},
            None,
            [{"s/__0_0.distcp": (0, 3)}, {"s/__1_0.distcp": (0, 1)}],
        ),
        # Saved by another number of ranks:
        ({"__0_0.distcp": 2}, None, [{"__0_0.distcp": (0, 1)}, {"__0_0.distcp": (1, 2)}]),
        ({"ranks/2.pt": 2}, None, [{"ranks/2.pt": (0, 1)}, {"ranks/2.pt": (1, 2)}]),
        ({"a": 4, "rng_state_1.pth": 1}, [0], [{"a": (0, 4)}, {"rng_state_1.pth": (0, 1)}]),
    ],
)
def test_a_rank_gets_its_own_files_and_an_even_share_of_the_rest(blocks, helpers, expected):
    ranges = {name: range(count) for name, count in blocks.items()}
    found = [shares.of_rank(ranges, rank, 2, helpers) for rank in (0, 1)]
    assert [{name: (b.start, b.stop) for name, b in share} for share in found] == expected
