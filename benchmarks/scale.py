"""One real coordinator, and a crowd of keepers' connections on loopback.

    python benchmarks/scale.py

The keepers share one process. They speak the real protocol, heartbeats included, and have no ranks.
"""

import asyncio
import gc
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil

from hpcseq.backends.local.allocation import LocalAllocation
from hpcseq.backends.protocol import Task
from hpcseq.config import sweep
from hpcseq.config.compose import Composer
from hpcseq.ipc import messages
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Submission
from hpcseq.supervise.clock import TICK_S
from hpcseq.supervise.coordinator.restart_loop import coordinate

ROUNDS, REST_S = 5, 2


def task_of(folder, size):
    return Task(RunFolder(folder / "run"), 1, LocalAllocation("scale"), 0, 1, 0, 0, 0, 1, size)


class Crowd:
    def __init__(self, size):
        self.size, self.links = size, {}
        self.heard = {
            kind: [] for kind in (messages.Start, messages.Save, messages.Kill, messages.Dismiss)
        }

    async def keep(self, rank, at):
        link = messages.Link(
            *await asyncio.open_connection(at.address, at.port), messages.KeeperOrder
        )
        link.send(messages.Hello(at.secret, rank, f"node{rank // 8}", 0))
        self.links[rank] = link
        beating = asyncio.create_task(self.beat(link))
        while order := await link.receive():
            self.heard.get(type(order), []).append(time.perf_counter())
            match order:
                case messages.Start():
                    link.send(messages.Checked([]))
                    link.send(messages.Started(0))
                case messages.Save():
                    link.send(messages.Saved())
                case messages.Kill() if rank:
                    link.send(messages.Ended(rank, "", -9, killed=True))
                case messages.Dismiss():
                    break
        beating.cancel()
        link.close()

    async def beat(self, link):
        while True:
            link.send(messages.Beat())
            await asyncio.sleep(TICK_S)

    async def all_hear(self, kind):
        while len(self.heard[kind]) < self.size:
            await asyncio.sleep(0.01)
        return self.heard[kind][self.size - 1]


async def measure(task, coordinator):
    rendezvous_file = task.run.rendezvous_file(task.submission, task.allocation.name)
    while not rendezvous_file.exists():
        await asyncio.sleep(0.01)
    at = msgspec.json.decode(rendezvous_file.read_bytes(), type=messages.Rendezvous)
    crowd, began = Crowd(task.task_count), time.perf_counter()
    keepers = asyncio.gather(*(crowd.keep(rank, at) for rank in range(crowd.size)))
    met_s = await crowd.all_hear(messages.Start) - began
    await asyncio.sleep(1)
    spent = sum(coordinator.cpu_times()[:2])
    await asyncio.sleep(REST_S)
    share = (sum(coordinator.cpu_times()[:2]) - spent) / REST_S
    megabytes, began = coordinator.memory_info().rss / 1e6, time.perf_counter()
    crowd.links[0].send(messages.Ended(0, "node0", 1))
    heard_s = await crowd.all_hear(messages.Save) - began
    ordered_s = await crowd.all_hear(messages.Kill) - began
    await keepers
    return met_s, heard_s, ordered_s, share, megabytes


def trial(size):
    with tempfile.TemporaryDirectory() as folder:
        task = task_of(Path(folder), size)
        [request] = sweep.requests([], ["true"], Composer(), multirun=False)
        task.run.claim(request, Submission(1, True, "scale", 0, {}), {})
        with subprocess.Popen([sys.executable, __file__, folder, str(size)]) as coordinator:
            return asyncio.run(measure(task, psutil.Process(coordinator.pid)))


def main():
    gc.disable()  # real keepers do not share a heap
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    small, large = (
        [statistics.median(each) for each in zip(*map(trial, [size] * ROUNDS), strict=True)]
        for size in (102, 1024)
    )
    names = ["meet (s)", "all hear of a failure (s)", "all are told to kill (s)"]
    names += ["coordinator at rest (cores)", "coordinator (MB)"]
    for name, few, many in zip(names, small, large, strict=True):
        print(f"{name}: 102 keepers {few:.3f}, 1,024 keepers {many:.3f}, {many / few:.1f} x")


if __name__ == "__main__":
    if sys.argv[1:]:
        own_task = task_of(Path(sys.argv[1]), int(sys.argv[2]))
        asyncio.run(coordinate(own_task, own_task.run.config()))
    else:
        main()
