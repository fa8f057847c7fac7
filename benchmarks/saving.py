"""Measure what a checkpoint of 2 GB costs two ranks, against a bare write of its bytes with fsync.

python benchmarks/saving.py [FOLDER]      on the file system to measure; the current one by default

A save is timed from its request to its commit, and then comes the verification that a resume makes,
from the page cache. In a bare write, each rank writes its half from memory to a file of its own.
The two alternate. At the end a resume from a cold cache counts the bytes that come from the disk.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import hpcseq
from hpcseq.worker import context
from hpcseq.worker.checkpoint import loading, verifying
from hpcseq.worker.step_controller import StepController

RANKS, TENSORS, TARGET = 2, 100, 1.2
MIN_ROUNDS, MAX_ROUNDS, SECONDS_PER_CASE = 3, 7, 45


def build(case, size):
    """Return a model of `size` bytes, and the half of its bytes that this rank writes bare."""
    rank, count = dist.get_rank(), size // 4 // TENSORS
    if case == "replicated":
        torch.manual_seed(0)
        tensors = [torch.rand(count) for _ in range(TENSORS)]
        return torch.nn.ParameterList(tensors), tensors[rank::RANKS]
    mesh, local = (
        init_device_mesh("cpu", (RANKS,)),
        [torch.rand(count // RANKS) for _ in range(TENSORS)],
    )
    return torch.nn.ParameterList(DTensor.from_local(t, mesh, [Shard(0)]) for t in local), local


def now():
    """Return the time at which all ranks have got here."""
    dist.barrier()
    return time.perf_counter()


def bare_s(tensors, path):
    began = now()
    with path.open("wb") as file:
        for each in tensors:
            file.write(each.numpy().data)
        file.flush()
        os.fsync(file.fileno())
    took_s = now() - began
    path.unlink()
    return took_s


def settle(run):
    """Remove the checkpoints, and have the disk done with all removals before the next timing."""
    if dist.get_rank() == 0:
        shutil.rmtree(run.checkpoints.dir, ignore_errors=True)
        os.sync()


def read_at_resume(run, model, peers):
    """Return the bytes that all ranks read from the disk, for each byte of the checkpoint."""
    files = [path for path in run.checkpoints.dir.rglob("*") if path.is_file()]
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dist.barrier()
    before = psutil.Process().io_counters().read_bytes
    loading.load({"model": model}, run.checkpoints.path(verifying.newest_valid(run, peers)), peers)
    read = sum(peers.all_gather(psutil.Process().io_counters().read_bytes - before))
    return read / sum(path.stat().st_size for path in files)


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def measure(case, size):
    hpcseq.join()
    (model, half), run = build(case, size), context.run()
    loop, rounds, deadline = hpcseq.Loop(model=model), [], time.monotonic() + SECONDS_PER_CASE
    controller, steps = StepController.current, loop.steps(MAX_ROUNDS + 2)
    peers = controller.peers
    next(steps), next(steps)  # the end of the first step reserves the memory for the copy
    while len(rounds) < MAX_ROUNDS:
        if len(rounds) >= MIN_ROUNDS and peers.any(time.monotonic() > deadline):
            break
        settle(run)
        bare = bare_s(half, run.dir / f"bare-{peers.rank}")
        settle(run)
        began = now()
        loop.save()
        next(steps)
        stalled = now()
        assert controller.confirm_save()
        saved = now()
        assert verifying.newest_valid(run, peers) == loop.step - 1
        rounds.append((bare, stalled - began, saved - began, now() - saved))
    read = read_at_resume(run, model, peers)
    if peers.rank == 0:
        bare, stall, save, verify = zip(*rounds, strict=True)
        ratios = [(s + v) / b for b, _, s, v in rounds]
        verdict = "met" if statistics.median(ratios) <= TARGET else "MISSED"
        target = f"; at most {TARGET}: {verdict}" if case == "sharded" else ""
        print(f"{case}, {size / 1e9:g} GB, median and range of {len(rounds)} rounds")
        print(f"  bare write with fsync  {spread(bare)} s")
        print(f"  save                   {spread(save)} s")
        print(f"  training stalls        {spread(stall)} s, and {stall[0]:.2f} s at the first save")
        print(f"  verify                 {spread(verify)} s")
        print(f"  save and verify / bare {spread(ratios)}{target}")
        counted = f"{read:.2f}" if read else "not counted by this file system"
        print(f"  bytes read at a resume for each byte of the checkpoint: {counted}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", default=".")
    parser.add_argument("--mb", type=int, default=2000, help="the size of the state")
    parser.add_argument("--case", help=argparse.SUPPRESS)  # given to the ranks
    options = parser.parse_args()
    if options.case:
        measure(options.case, options.mb * 10**6)
        return
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    for case in ("sharded", "replicated"):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            env = os.environ | {
                "HPCSEQ_RUN_DIR": str(Path(folder).resolve()),
                "OMP_NUM_THREADS": "1",
            }
            ranks = [f"--nproc-per-node={RANKS}", __file__, f"--case={case}", f"--mb={options.mb}"]
            subprocess.run([sys.executable, *torchrun, *ranks], env=env, check=True)


if __name__ == "__main__":
    main()
