"""What a survivor finds of a rank whose keeper is lost."""

import pytest

from hpcseq.ipc import rank_state


def test_a_lost_rank_counts_as_published_with_no_records(tmp_path):
    rank_state.publish_none(tmp_path, 3)
    assert (rank_state.published_ranks(tmp_path), rank_state.read(tmp_path, 3)) == ({3}, [])


@pytest.mark.parametrize("is_given_up_first", [False, True])
def test_the_records_of_a_cut_off_rank_prevail(tmp_path, is_given_up_first):
    rank_state.RankState(tmp_path / "page").add(b"record")
    if is_given_up_first:
        rank_state.publish_none(tmp_path, 3)
    rank_state.publish(tmp_path / "page", tmp_path, 3)
    rank_state.publish_none(tmp_path, 3)
    assert rank_state.read(tmp_path, 3) == [b"record"]
