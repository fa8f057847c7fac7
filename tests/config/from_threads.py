"""Compose configs, store snapshots and prepare corpora from several threads, and check each."""

import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra

from hpcseq.config import sweep
from hpcseq.config.compose import Composer
from hpcseq.launch.snapshot import Snapshots
from hpcseq.runs.root import Root
from hpcseq.runs.snapshots import StoredSnapshot
from hpcseq.seq import corpus
from hpcseq.seq.cache import Cache

THREADS = 4
barrier = threading.Barrier(THREADS)


def compose(number):
    overrides = ["experiment=mine", f"seed={number},10{number}", "args.copy=${args.folder}"]
    barrier.wait()
    found = sweep.requests(overrides, ["true"], Composer(Path(f"conf{number}")), multirun=True)
    assert [each.config.seed for each in found] == [number, 100 + number]
    assert all(each.config.args == {"folder": number, "copy": number} for each in found)
    return found[0]


def store_snapshot(request):
    snapshots, root = Snapshots(), Root.of(request.config)
    code = snapshots.code_of(request)
    barrier.wait()
    snapshots.store(code, root)
    assert StoredSnapshot.open(root.snapshot_dir(code.snapshot)).strays() == []
    return code


def prepare(request):
    data, cache = request.config.data, Cache.under(request.config.root)
    barrier.wait()
    corpus.prepare(data, cache)
    assert len(corpus.Corpus(data, cache).vocabulary) == data.vocab_size


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), Path.cwd(), sys.path[:], sys.stderr, warnings.filters[:], handlers


for number in range(THREADS):
    file = Path(f"conf{number}/experiment/mine.yaml")
    file.parent.mkdir(parents=True)
    file.write_text(f"args: {{folder: {number}}}\ndata: {{vocab_size: {50 + number % 2}}}")
os.environ.pop("HPCSEQ_ROOT", None)
before, usual_interval = process_state(), sys.getswitchinterval()
with ThreadPoolExecutor(THREADS) as pool:
    sys.setswitchinterval(1e-5)  # so that the threads interleave finely
    requests = list(pool.map(compose, range(THREADS)))
    assert len(set(pool.map(store_snapshot, requests))) == 1
    sys.setswitchinterval(usual_interval)
    list(pool.map(prepare, requests))
assert process_state() == before
assert not GlobalHydra.instance().is_initialized()
