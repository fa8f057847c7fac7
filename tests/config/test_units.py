import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcseq.config import units
from hpcseq.errors import UsageError


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("30s", 30),
        ("90m", 5400),
        (" 1H 30min ", 5400),
        ("1.5d", 129_600),
        ("90", 5400),
        ("12:00", 720),
        ("12:00:00", 43_200),
        ("2-6", 194_400),
        ("2-6:30", 196_200),
        ("2-6:30:15", 196_215),
    ],
)
def test_durations_are_read_as_people_and_slurm_write_them(text, seconds):
    assert units.seconds(text, "key") == seconds


@pytest.mark.parametrize("text", ["", "-5", "1.5", "1:2:3:4", "10ms", "inf"])
def test_other_text_is_no_duration(text):
    with pytest.raises(UsageError, match="not a duration"):
        units.seconds(text, "key")


@pytest.mark.parametrize(
    ("text", "megabytes"),
    [("500", 500), ("64G", 65_536), ("64 gb", 65_536), ("1.5TiB", 1_572_864), ("1K", 1)],
)
def test_sizes_are_read_as_slurm_counts_them(text, megabytes):
    assert units.megabytes(text, "key") == megabytes


@given(st.integers(0, 10**8))
def test_every_spelling_of_a_duration_reads_back(seconds):
    d, h, m, s = seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60, seconds % 60
    spellings = [f"{seconds}s", f"{d}d {h}H{m}min{s}s", f"{d}-{h:02}:{m:02}:{s:02}"]
    spellings += [f"{seconds // 3600}:{m:02}:{s:02}", f"{seconds // 60}:{s}"]
    assert {units.seconds(text, "key") for text in spellings} == {seconds}


@given(st.integers(0, 10**5), st.sampled_from(["", "b", "B", "iB"]), st.sampled_from(["", " "]))
def test_every_spelling_of_a_size_reads_back(size, ending, gap):
    sizes = [units.megabytes(f"{size}{gap}{unit}{ending}", "key") for unit in "MgT"]
    assert sizes == [size, size << 10, size << 20]


@given(st.text("0123456789-:. dhmsinkgtbe\u0663\u00b2\n", max_size=12) | st.text())
@pytest.mark.parametrize("read", [units.seconds, units.megabytes])
def test_any_text_is_an_amount_or_is_refused_by_its_key(read, text):
    try:
        assert 0 <= read(text, "key") < 1e30
    except UsageError as error:
        assert str(error).startswith("key=")
