"""Measure what hpcseq costs while nothing fails: step and launch time, a keeper's CPU and memory.

python benchmarks/recovery/overhead.py
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from launchers import Job

ROUNDS, WARM_UP, STEPS, REST_S = 3, 40, 140, 20


def trial(launcher, load):
    """Return the seconds to the first step, and per step. Under torchrun there is no `Loop`."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(launcher, load, STEPS, Path(folder), bare=launcher == "torchrun")
        assert job.process.wait() == 0, job.log.read_text()
        times = [step.time for step in job.steps() if step.rank == 0]
    return times[0] - job.launched, (times[-1] - times[WARM_UP - 1]) / (STEPS - WARM_UP)


def upkeep():
    with tempfile.TemporaryDirectory() as folder, Job("hpcseq", "idle", 10**6, Path(folder)) as job:
        job.await_step(40)
        ranks = [psutil.Process(job.last_step_of(rank).pid) for rank in (0, 1)]
        keepers = [rank.parent() for rank in ranks]
        before = [sum(keeper.cpu_times()[:2]) for keeper in keepers]
        time.sleep(REST_S)
        for number, (keeper, spent) in enumerate(zip(keepers, before, strict=True)):
            share = (sum(keeper.cpu_times()[:2]) - spent) / REST_S
            print(
                f"keeper {number}: {keeper.memory_info().rss / 1e6:.1f} MB, {share:.2%} of a core"
            )
        [server] = (each for each in keepers[1].children() if each.name() == "hpcseq-forksrv")
        memory = server.memory_full_info()
        print(
            f"fork server: {memory.uss / 1e6:.0f} MB of its own, {memory.rss / 1e6:.0f} MB resident"
        )


def main():
    launches = {"hpcseq": [], "torchrun": []}
    for load in ("idle", "busy"):
        steps = {name: [] for name in launches}
        for _, name in itertools.product(range(ROUNDS), launches):
            launch_s, step_s = trial(name, load)
            launches[name].append(launch_s)
            steps[name].append(step_s)
        ours, bare = map(statistics.median, steps.values())
        print(f"{load} step: {ours * 1e3:.2f} ms, bare {bare * 1e3:.2f} ms, {ours / bare:.3f} x")
        print("  each round:", {name: [round(s * 1e3, 2) for s in steps[name]] for name in steps})
    ours, theirs = map(statistics.median, launches.values())
    print(f"launch to first step: {ours:.2f} s, torchrun {theirs:.2f} s, {ours / theirs:.2f} x")
    upkeep()


if __name__ == "__main__":
    main()
