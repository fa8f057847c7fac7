"""Measure what a killed rank costs one script under hpcseq, torchrun and NVIDIA's ft_launcher.

    python benchmarks/recovery [--kills 5] [--seed 0] [--device cuda] [--plot docs/recovery.svg]

ft_launcher takes part if it is on the PATH.
"""

import argparse
import itertools
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from launchers import LAUNCHERS, Job
from plot import draw

MEAN_GAP_S = 20


class Outcome(NamedTuple):
    downtimes: list[float]  # from a kill to the start of the first step after it
    step_s: float  # the median time of a step
    lost: list[int]  # for each kill, the steps that had to be run again
    goodput: float  # the time in kept steps over the time that passed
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


def trial(launcher, load, plan, folder, device):
    with Job(launcher, load, 10**6, folder, device=device) as job:
        began, kills = job.await_step(2).time, []
        for moment, rank in plan[:-1]:
            time.sleep(max(0, began + moment - time.time()))
            if kills:  # a launcher that is still down gets the kill as soon as it is back
                job.await_new_ranks(kills[-1][1])
            kills.append((time.time(), job.pids()))
            os.kill(job.last_step_of(rank).pid, signal.SIGKILL)
        time.sleep(max(0, began + plan[-1][0] - time.time()))
        job.await_new_ranks(kills[-1][1])
        steps = [step for step in job.steps() if step.rank == 0 and step.time >= began]
    step_s = statistics.median(b.time - a.time for a, b in itertools.pairwise(steps))
    downtimes, lost = [], []
    for moment, pids in kills:
        first = next(step for step in steps if step.pid not in pids)
        downtimes.append(first.time - step_s - moment)
        lost.append(steps[steps.index(first) - 1].number + 1 - first.number)
    kept_s = (steps[-1].number - steps[0].number) * step_s
    curve = [(step.time - began, step.number * step_s) for step in steps]
    return Outcome(downtimes, step_s, lost, kept_s / (steps[-1].time - began), curve)


def spread(values, digits):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--load", nargs="+", choices=["idle", "busy"], default=["idle", "busy"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=LAUNCHERS, default=LAUNCHERS)
    parser.add_argument("--plot", type=Path, help="draw the first load's runs into this SVG file")
    args = parser.parse_args()
    plan = schedule(args.kills, args.seed)
    for load in args.load:
        outcomes = {}
        for launcher in args.only:
            with tempfile.TemporaryDirectory() as folder:
                found = outcomes[launcher] = trial(launcher, load, plan, Path(folder), args.device)
            print(
                f"{load}, {launcher}: down for {spread(found.downtimes, 2)} s, "
                f"{spread(found.lost, 0)} steps lost, goodput {found.goodput:.3f}; "
                f"a step takes {found.step_s:.3f} s",
                flush=True,
            )
        if args.plot and load == args.load[0]:
            args.plot.write_text(draw(outcomes, [moment for moment, _ in plan[:-1]]))


main()
