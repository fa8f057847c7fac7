"""Measure how long a checkpoint of 1 GB stalls training, against `torch.save` with fsync.

python benchmarks/saving.py [FOLDER]      on the file system to measure; the current one by default
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import hpcseq
from hpcseq.runs.folder import RunFolder

ROUNDS = 5


def plain_s(model, path):
    began = time.perf_counter()
    with path.open("wb") as file:
        torch.save(model.state_dict(), file)
        file.flush()
        os.fsync(file.fileno())
    took_s = time.perf_counter() - began
    path.unlink()
    return took_s


def stalls_s(model, run):
    """Yield how long each save held up the loop. The sleeps stand in for training."""
    loop, left_at = hpcseq.Loop(model=model), None
    for step in loop.steps(ROUNDS + 2):
        if left_at:
            yield time.perf_counter() - left_at
            while run.checkpoints.last_step() < step - 1:
                time.sleep(0.1)
        if step > 1:
            time.sleep(3)
            loop.save()
            left_at = time.perf_counter()


def main():
    model = torch.nn.ParameterList(torch.randn(10**9 // 400) for _ in range(100))
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as folder:
        os.environ["HPCSEQ_RUN_DIR"] = folder
        plain = statistics.median(plain_s(model, Path(folder, "plain")) for _ in range(ROUNDS))
        first, *later = stalls_s(model, RunFolder(Path(folder)))
    print(f"torch.save and fsync: {plain:.2f} s")
    for name, stall in [("first save", first), ("later saves", statistics.median(later))]:
        print(f"{name}: stalled for {stall:.2f} s, {stall / plain:.2f} of that")


if __name__ == "__main__":
    main()
