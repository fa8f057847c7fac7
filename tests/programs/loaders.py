"""A loader of each start method, a SIGTERM to all their processes, and then the loaders' own."""

import signal
import subprocess
import time
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader

import hpcseq


def signal_all_children():
    """From outside, as Slurm does."""
    pids = [str(child.pid) for child in psutil.Process().children(recursive=True)]
    subprocess.run(["sh", "-c", 'kill -TERM "$@"', "sh", *pids], check=True)


def blocks_sigterm(pid):
    """A new Python does so in its first few milliseconds."""
    with Path(f"/proc/{pid}/status").open() as status:
        blocked = next(line.split()[1] for line in status if line.startswith("SigBlk"))
    return int(blocked, 16) >> (signal.SIGTERM - 1) & 1


if __name__ == "__main__":
    loop = hpcseq.Loop()
    methods = ["fork", "forkserver", "spawn"]
    loaders = [DataLoader(range(9), num_workers=1, multiprocessing_context=m) for m in methods]
    iterators = list(map(iter, loaders))
    workers = [each._workers[0] for each in iterators]
    while not all(blocks_sigterm(worker.pid) for worker in workers):
        time.sleep(0.01)
    signal_all_children()  # while the new programs still import torch
    first = [next(each).item() for each in iterators]
    signal_all_children()
    print("read", first, [sum(next(each).item() for _ in range(7)) for each in iterators])

    workers.append(torch.multiprocessing.get_context("forkserver").Process(target=signal.pause))
    workers[-1].start()
    for worker in workers:
        worker.terminate()
        worker.join()
    print("ended with", [worker.exitcode for worker in workers])
