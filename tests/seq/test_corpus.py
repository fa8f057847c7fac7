import gzip
import subprocess
import sys

import numpy as np
import pytest

from hpcseq.config.trainer import Data
from hpcseq.errors import UsageError
from hpcseq.seq import corpus
from hpcseq.seq.cache import Cache
from hpcseq.seq.files import read_lines

LINES = ["Zwei Männer gehen.", "", "Ein Hund läuft."]
TEXT = "Zwei Männer gehen.\n\nEin Hund läuft.\n"


@pytest.fixture
def folder(tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.en").write_text(f"{split} one\n{split} two\n")
        (tmp_path / f"{split}.de.gz").write_bytes(gzip.compress(b"eins\nzwei\n"))
    return tmp_path


def parallel(folder, **keys):
    return Data(**{"corpus": "parallel", "dir": str(folder), "pairs": ["en-de"], **keys})


def sentences(loaded):
    [train], rows = loaded.train, np.arange(2)
    sides = (side.padded(rows).tolist() for side in (train.source, train.target))
    return list(zip(*(map(loaded.vocabulary.decode, side) for side in sides), strict=True))


def refusal(data, folder):
    with pytest.raises(UsageError) as caught:
        corpus.prepare(data, Cache(folder))
    assert "\n" not in str(caught.value)
    return str(caught.value)


SAVED_AS = {
    "plain": TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "bom-inside": TEXT.replace("Ein", "\ufeffEin").encode(),
    "utf-16-le": f"\ufeff{TEXT}".encode("utf-16-le"),
    "utf-16-be": f"\ufeff{TEXT}".encode("utf-16-be"),
    "no-last-newline": TEXT.rstrip().encode(),
    "gzip": gzip.compress(TEXT.encode(), mtime=0),
    **{ascii(stray): TEXT.replace(" ", stray).encode() for stray in "\r\t\f\x85\u2028\u2029"},
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_lines_stay_aligned_however_the_file_was_saved(tmp_path, form):
    (tmp_path / "text").write_bytes(SAVED_AS[form])
    assert list(read_lines(tmp_path / "text")) == LINES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\ntwo\nMänner\n".encode("latin-1"), "line 3, is not UTF-8"),
        (b"\xef\xbb\xbfone\n\xe4\n", "line 2, is not UTF-8"),
        ("one\n".encode("utf-16-le"), "line 1, is not UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2, is not UTF-16"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "damaged gzip"),
        (b"one\n" + b"word " * 300_000, "line 2, has over a million characters"),
    ],
    ids=range(6),
)
def test_an_unreadable_file_is_refused_by_name(folder, content, message):
    (folder / "valid.en").write_bytes(content)
    said = refusal(parallel(folder), folder)
    assert said.startswith(str(folder / "valid.en"))
    assert message in said


def test_the_pair_says_which_side_is_the_source(folder):
    loaded = corpus.Corpus(parallel(folder, pairs=["de-en"], test="valid"), Cache(folder))
    assert sentences(loaded) == [("eins", "train one"), ("zwei", "train two")]
    assert list(loaded.test_texts["de", "en"][1]) == ["valid one", "valid two"]


def test_a_pair_may_have_files_of_its_own(folder):
    (folder / "train.de-en.en").write_text("its own\nlines\n")
    assert sentences(corpus.Corpus(parallel(folder), Cache(folder)))[0] == ("its own", "eins")


def test_monolingual_texts_need_not_be_aligned(folder):
    (folder / "train.en").write_text("one\ntwo\nthree\n")
    loaded = corpus.Corpus(parallel(folder, monolingual=True), Cache(folder))
    assert {str(each.pair): len(each) for each in loaded.train} == {"en-en": 3, "de-de": 2}


def test_dropped_pairs_are_counted_by_reason_and_too_many_are_refused(folder, capsys):
    (folder / "train.en").write_text("a\n" * 17 + "\n" + "a " * 99 + "\na\n")
    (folder / "train.de").write_text("b\n" * 19 + " \n")
    counts = "2 are left out as empty and 1 as longer than data.max_length=50"
    assert f"{counts} pieces, which is over 10%" in refusal(parallel(folder, max_length=50), folder)
    corpus.prepare(parallel(folder, max_length=50, max_dropped=0.2), Cache(folder))
    assert capsys.readouterr().err.count(counts) == 1


def test_text_is_tokenised_once_for_its_content_and_then_not_read(folder, monkeypatch):
    corpus.prepare(parallel(folder), Cache(folder))
    made = sorted(folder.glob("pieces/*"))
    (folder / "train.en").write_bytes(b"\xef\xbb\xbftrain one\r\ntrain two")
    corpus.prepare(parallel(folder), Cache(folder))
    assert sorted(folder.glob("pieces/*")) == made
    monkeypatch.setattr("hpcseq.seq.text.read_lines", None)
    assert len(sentences(corpus.Corpus(parallel(folder), Cache(folder)))) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dir": None}, "data.dir is not set"),
        ({"dir": "/no/such/folder"}, "/no/such/folder is not a folder"),
        ({"valid": "dev"}, "dev.en[.gz]; check data.dir, data.pairs and data.valid"),
        ({"pairs": ["en-fr"]}, "train.fr[.gz]"),
        ({"pairs": []}, "data.pairs is not set"),
        ({"corpus": "generated"}, "add data=parallel"),
        ({"vocab_size": 8}, "set it to 15 or more"),
    ],
)
def test_bad_data_keys_are_refused_with_the_fix(folder, keys, message):
    assert message in refusal(parallel(folder, **keys), folder)


def test_sides_of_different_lengths_are_refused_with_both_counts(folder):
    (folder / "test.en").write_text("one\ntwo\nthree\n")
    expected = f"{folder}/test.en has 3 lines but {folder}/test.de.gz has 2"
    assert expected in refusal(parallel(folder), folder)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [("", "", "train.en is empty"), ("one\n\n", " \nzwei\n", "2 are left out as empty")],
)
def test_a_split_with_no_whole_pair_is_refused(folder, source, target, message):
    (folder / "train.en").write_text(source)
    (folder / "train.de").write_text(target)
    assert message in refusal(parallel(folder, max_dropped=1), folder)


def test_preparing_needs_no_torch(tmp_path):
    script = (
        "import sys; from hpcseq.config.trainer import Data; from hpcseq.seq import cache, corpus; "
        "corpus.prepare(Data(), cache.Cache.under('.')); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


def test_a_checkpoint_of_other_text_is_refused(folder):
    saved = corpus.Corpus(parallel(folder), Cache(folder)).state_dict()
    corpus.Corpus(parallel(folder), Cache(folder / "elsewhere")).load_state_dict(saved)
    (folder / "train.en").write_text("train two\ntrain one\n")
    with pytest.raises(UsageError, match="training text has changed"):
        corpus.Corpus(parallel(folder), Cache(folder)).load_state_dict(saved)
