import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcseq.config.trainer import Pair
from hpcseq.seq.bitext import Bitext
from hpcseq.seq.cache import Cache
from hpcseq.seq.schedule import Schedule, Stream, micro_batches
from hpcseq.seq.text import Sentences, Text
from hpcseq.seq.vocabulary import Vocabulary, learn

ONE_WORD = Vocabulary(learn(["a"], 100))


def bitext(folder, lengths, name="de"):
    """Of pairs with so many pieces before their ends. 25 is the most that is kept."""
    cache, sides = Cache(Path(folder)), []
    for language, side in zip(("en", name), zip(*lengths, strict=True), strict=True):
        path = Path(folder, f"{name}.{language}")
        path.write_text("".join("a " * length + "\n" for length in side))
        sides.append(Sentences(Text.at(path, None), ONE_WORD, cache))
    return Bitext(Pair("en", name), *sides, 25, cache)


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.integers(0, 30)] * 2), min_size=1, max_size=50), st.integers(1, 200))
def test_each_epoch_holds_every_usable_pair_once_within_the_token_limit(lengths, tokens):
    with tempfile.TemporaryDirectory() as folder, patch("hpcseq.seq.bitext._CHUNK_ROWS", 7):
        stream = Stream(bitext(folder, lengths), tokens)
    usable = [row for row, pair in enumerate(lengths) if min(pair) > 0 and max(pair) <= 25]
    for first in (0, len(stream)):
        epoch = [stream.at(first + offset).rows for offset in range(len(stream))]
        assert sorted(row for rows in epoch for row in rows) == usable
        for rows in epoch:
            assert (
                len(rows) == 1 or len(rows) * max(max(lengths[row]) + 1 for row in rows) <= tokens
            )


def test_a_batch_depends_on_the_seed_and_the_step_alone(tmp_path):
    text = [bitext(tmp_path, [(4, 4)] * 100)]

    def rows(seed, steps):
        schedule = Schedule(text, 50, 1, seed)
        return [frozenset(schedule.at(step)[0].rows) for step in steps]

    history = rows(1, range(1, 26))
    assert rows(1, [25, 3]) == [history[24], history[2]]
    assert set(history[:10]) != set(history[10:20])
    assert rows(2, [25]) != [history[24]]


@pytest.mark.parametrize(("temperature", "share"), [(1, 0.1), (2, 0.25), (1000, 0.5)])
def test_the_temperature_evens_out_the_pairs_and_each_is_read_through(tmp_path, temperature, share):
    texts = [bitext(tmp_path, [(4, 4)] * 90), bitext(tmp_path, [(4, 4)] * 10, "fr")]
    schedule = Schedule(texts, 10, temperature, 0)
    drawn = [each for step in range(1, 1001) for each in schedule.at(step)]
    rare = Counter(each.rows[0] for each in drawn if each.bitext is texts[1])
    assert rare.total() / len(drawn) == pytest.approx(share, abs=0.005)
    assert len(rare) == 10
    assert max(rare.values()) - min(rare.values()) <= 1


@pytest.mark.parametrize("count", [1, 2, 3, 50])
def test_the_parts_of_a_step_hold_each_sentence_once(tmp_path, count):
    texts = [bitext(tmp_path, [(4, 4)] * 20), bitext(tmp_path, [(9, 9)] * 20, "fr")]
    drawn = Schedule(texts, 100, 1, 0).at(1)
    cut = [
        each.rows for part in range(count) for each in micro_batches(drawn, part, part + 1, count)
    ]
    assert np.concatenate(cut).tolist() == np.concatenate([each.rows for each in drawn]).tolist()
