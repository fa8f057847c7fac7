import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from hpcseq.config.trainer import Data
from hpcseq.errors import UsageError
from hpcseq.seq import corpus, multi30k
from hpcseq.seq.cache import Cache

REAL = Path(__file__).parents[3] / "shared" / "data" / "multi30k"
KEYS = {"corpus": "multi30k", "pairs": ["en-de"], "valid": "val", "test": "test_2016_flickr"}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder of stand-ins for Multi30k's files, which downloads come from."""
    folder = tmp_path / "served"
    folder.mkdir()
    for name in multi30k.SHA256:
        content = gzip.compress(f"a line of {name}\n".encode())
        (folder / name).write_bytes(content)
        monkeypatch.setitem(multi30k.SHA256, name, hashlib.sha256(content).hexdigest())
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(multi30k, "URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield folder
        server.shutdown()


def test_only_the_pairs_files_are_downloaded_and_only_once(served, tmp_path):
    corpus.prepare(Data(**KEYS), Cache(tmp_path))
    for path in served.iterdir():
        path.unlink()
    corpus.prepare(Data(**KEYS), Cache(tmp_path))
    assert len(list((tmp_path / "multi30k").iterdir())) == 6
    [valid] = corpus.Corpus(Data(**KEYS), Cache(tmp_path)).valid
    assert list(valid.target.text) == ["a line of val.de.gz"]


def test_a_damaged_copy_is_downloaded_again(served, tmp_path):
    corpus.prepare(Data(**KEYS), Cache(tmp_path))
    (tmp_path / "multi30k" / "train.en.gz").write_bytes(b"damaged")
    corpus.prepare(Data(**KEYS), Cache(tmp_path))
    [train] = corpus.Corpus(Data(**KEYS), Cache(tmp_path)).train
    assert list(train.source.text) == ["a line of train.en.gz"]


def test_a_download_with_the_wrong_checksum_is_not_kept(served, tmp_path):
    (served / "train.en.gz").write_bytes(gzip.compress(b"other text\n"))
    with pytest.raises(UsageError, match=r"train\.en\.gz arrived with the wrong checksum"):
        corpus.prepare(Data(**KEYS), Cache(tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()


def test_a_failed_download_suggests_a_local_copy(served, tmp_path):
    (served / "train.en.gz").unlink()
    with pytest.raises(UsageError, match=r"cannot download .*404.*set data\.dir"):
        corpus.prepare(Data(**KEYS), Cache(tmp_path))


def test_a_language_that_multi30k_lacks_is_refused_before_any_download(served, tmp_path):
    with pytest.raises(UsageError, match=r"no train\.es\.gz"):
        corpus.prepare(Data(**KEYS | {"pairs": ["en-es"]}), Cache(tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()


@pytest.mark.skipif(not REAL.is_dir(), reason="needs Multi30k in ../shared/data/multi30k")
def test_the_real_corpus_matches_the_checksums_and_its_published_sizes(tmp_path):
    for name, expected in multi30k.SHA256.items():
        assert hashlib.sha256((REAL / name).read_bytes()).hexdigest() == expected
    loaded = corpus.Corpus(Data(dir=str(REAL), **KEYS), Cache(tmp_path))
    assert [len(each) for each in loaded.train + loaded.valid] == [29_000, 1014]
