"""Measure the time and memory of preparing Multi30k, and a corpus ten times its size.

python benchmarks/preparing.py MULTI30K_FOLDER
"""

import gzip
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PREPARE = """
import pathlib, sys, time
from hpcseq.config.trainer import Data
from hpcseq.seq import cache, corpus
began, data = time.perf_counter(), Data("parallel", sys.argv[1], ["en-de"], valid="val", test="val")
corpus.prepare(data, cache.Cache.under(sys.argv[1]))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(time.perf_counter() - began, int(peak.split()[1]) / 1024)
"""


def measure(source, times):
    """Prepare so many copies of the corpus, and return the seconds and the peak memory in MB.

    Each copy has its words in another order.
    """
    with tempfile.TemporaryDirectory() as folder:
        for language in ("en", "de"):
            shutil.copy(source / f"val.{language}.gz", folder)
            lines = gzip.decompress((source / f"train.{language}.gz").read_bytes()).splitlines()
            rows = [line.split() for line in lines] * times
            shuffled = (b" ".join(random.sample(row, len(row))) for row in rows)
            Path(folder, f"train.{language}").write_bytes(b"\n".join(shuffled))
        return map(float, subprocess.check_output([sys.executable, "-c", PREPARE, folder]).split())


random.seed(0)
(one_s, one_mb), (ten_s, ten_mb) = (measure(Path(sys.argv[1]).resolve(), n) for n in (1, 10))
print(f"Multi30k: {one_s:.1f} s, {one_mb:.0f} MB")
print(
    f"ten times: {ten_s:.1f} s ({ten_s / one_s:.1f} x), {ten_mb:.0f} MB ({ten_mb / one_mb:.2f} x)"
)
