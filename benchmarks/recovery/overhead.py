"""Measure what hpcseq costs while nothing fails: the launch's time, and a keeper's CPU and memory.

python benchmarks/recovery/overhead.py
"""

import itertools
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import storage
from launchers import Job, Workload
from lifetime import exit_when_interrupted

ROUNDS, WARM_UP_STEPS, REST_S = 6, 40, 20


@contextmanager
def small_job(launcher):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Job(launcher, Workload(), folder, storage.local(folder)) as job:
            yield job


def launch_s(launcher):
    """Return the seconds from the launch to the end of the first step."""
    with small_job(launcher) as job:
        job.await_steps(1)
    return next(mark.time for mark in job.marks if mark.event == "ended") - job.launched


def upkeep():
    with small_job("hpcseq") as job:
        job.await_steps(WARM_UP_STEPS)
        keepers = [rank.parent() for rank in job.ranks()]
        before = [sum(keeper.cpu_times()[:2]) for keeper in keepers]
        time.sleep(REST_S)
        for number, (keeper, spent) in enumerate(zip(keepers, before, strict=True)):
            share = (sum(keeper.cpu_times()[:2]) - spent) / REST_S
            print(
                f"keeper {number}: {keeper.memory_info().rss / 1e6:.1f} MB, {share:.2%} of a core"
            )
        memory = job.fork_servers()[1].memory_full_info()
        print(
            f"fork server: {memory.uss / 1e6:.0f} MB of its own, {memory.rss / 1e6:.0f} MB resident"
        )


def main():
    exit_when_interrupted()
    launches = {"hpcseq": [], "torchrun": []}
    for _, name in itertools.product(range(ROUNDS), launches):
        launches[name].append(launch_s(name))
    ours, theirs = map(statistics.median, launches.values())
    print(f"launch to first step: {ours:.2f} s, torchrun {theirs:.2f} s, {ours / theirs:.2f} x")
    upkeep()


if __name__ == "__main__":
    main()
