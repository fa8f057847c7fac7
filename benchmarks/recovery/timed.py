"""Measures goodput directly: the small model trains while ranks are killed on a schedule."""

import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import storage
from launchers import Job, Workload
from plot import draw
from restarts import own_s, restart_after, spread, steps_of

MEAN_GAP_S = 20
WARM_UP_S = 5  # in which the fork servers import their libraries
EVERY = 5  # steps: Young's interval for a save that costs 6 ms and a fault every 20 s


class Outcome(NamedTuple):
    downtimes: list[float]
    step_s: float  # the mean time of the training itself in an undisturbed step
    lost: list[int]  # for each kill, the steps that had to be run again
    goodput: float
    curve: list[tuple[float, int]]  # seconds passed, and seconds of training kept


def schedule(kills, seed):
    """Return each kill's time, in seconds from the first step, and its victim's rank.

    The last entry is no kill, but the end of the trial.
    """
    draw = random.Random(seed)
    gaps = [draw.uniform(0.7, 1.3) for _ in range(kills)]
    gaps[-1] = 0.05  # two faults in quick succession
    gaps = [gap * MEAN_GAP_S * kills / sum(gaps) for gap in gaps]
    times = itertools.accumulate([gaps[0] / 2, *gaps[1:], gaps[0] / 2])
    return [(moment, draw.randrange(2)) for moment in times]


def trial(launcher, workload, plan, folder):
    with Job(launcher, workload, folder, storage.local(folder), EVERY) as job:
        job.await_steps(2)
        first, kills = job.last("began"), []
        for moment, rank in plan[:-1]:
            time.sleep(max(0, first.time + moment - time.time()))
            kills.append(job.kill(rank))
            # A launcher that is still down gets the next kill as soon as it is back.
            job.await_steps(1, since=kills[-1])
        time.sleep(max(0, first.time + plan[-1][0] - time.time()))
        last = job.await_next_step()
    restarts = [restart_after(job, kill) for kill in kills]
    firsts = {restart.resumed + 1 for restart in restarts}
    usual = [step for step in steps_of(job, first.time + WARM_UP_S) if step.number not in firsts]
    # Not the median: where the speed of the cores varies, the mean is above it with no fault.
    step_s = statistics.mean(step.own_s for step in usual)
    began = (m for m in job.marks if (m.event, m.rank) == ("began", 0) and m.time >= first.time)
    curve = [(mark.time - first.time, (mark.step - first.step) * step_s) for mark in began]
    goodput = (last.step - first.step) * step_s / (last.time - first.time)
    downtimes = [restart.down_s(own_s(usual)) for restart in restarts]
    return Outcome(downtimes, step_s, [restart.lost for restart in restarts], goodput, curve)


def run(args):
    plan = schedule(args.kills or 5, args.seed)
    loads = args.load or ["idle", "busy"]
    for load in loads:
        outcomes, workload = {}, Workload(load=load, device=args.device)
        for launcher in args.only:
            with tempfile.TemporaryDirectory() as folder:
                found = outcomes[launcher] = trial(launcher, workload, plan, Path(folder))
            print(
                f"{load}, {launcher}: down for {spread(found.downtimes)} s, "
                f"{spread(found.lost, 0)} steps lost, goodput {found.goodput:.3f}; "
                f"a step takes {found.step_s:.3f} s",
                flush=True,
            )
        if args.plot and load == loads[0]:
            args.plot.write_text(draw(outcomes, [moment for moment, _ in plan[:-1]]))
