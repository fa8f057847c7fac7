"""Measure the host memory that a resume needs, against the size of the state.

python benchmarks/resuming.py [FOLDER]    on the file system to measure; the current one by default

It counts anonymous memory. The page cache is shared by a node's ranks, and the kernel reclaims it.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import hpcseq

LAYERS, WIDTH = 20, 2048
STATE_BYTES = 3 * LAYERS * WIDTH * WIDTH * 4  # the weights, and Adam's two moments


class Elsewhere:
    """Reads its tensors and keeps none in host memory, as an object on a GPU does."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        for tensor in torch.utils._pytree.tree_leaves(state):
            if isinstance(tensor, torch.Tensor):
                tensor.sum()


def rank(task):
    model = optimizer = Elsewhere()
    torch.optim.Adam([torch.zeros(1)]).state_dict()  # its imports are no part of the state
    print(flush=True)
    sys.stdin.readline()
    if task != "elsewhere":
        model = torch.nn.ParameterList(torch.randn(WIDTH, WIDTH) for _ in range(LAYERS))
        optimizer = torch.optim.Adam(model.parameters())
    loop = hpcseq.Loop(model=model, optimizer=optimizer)
    if task == "save":
        for _ in loop.steps(1):
            sum(each.sum() for each in model).backward()
            optimizer.step()


def anonymous_bytes(pid):
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) << 10 if found else 0


def peak_bytes(task, folder):
    """Run a rank, and return how far its memory rose after its libraries were imported."""
    with subprocess.Popen(
        [sys.executable, __file__, "--rank", task],
        env=os.environ | {"HPCSEQ_RUN_DIR": folder},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.readline()
        before = peak = anonymous_bytes(process.pid)
        process.stdin.close()
        while process.poll() is None:
            peak = max(peak, anonymous_bytes(process.pid))
            time.sleep(0.002)
    assert process.returncode == 0
    return peak - before


def main():
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as folder:
        peak_bytes("save", folder)
        for task, label in [("host", "in host memory"), ("elsewhere", "outside host memory")]:
            peak = peak_bytes(task, folder)
            print(f"a state {label}: {peak / 1e6:.0f} MB, {peak / STATE_BYTES:.2f} of its size")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        rank(sys.argv[2])
    else:
        main()
