"""Measures recovery for each size, kind of parallelism and storage, and judges the targets."""

import itertools
import mmap
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import goodput
import storage
import trial
from launchers import Job, Workload
from restarts import PHASES, own_s, spread

SIZES_MB = {"small": 0, "20MB": 20, "200MB": 200, "2GB": 2000}


class Cell(NamedTuple):
    size: str
    parallel: str
    storage: str

    def __str__(self):
        return ", ".join(self)


class Target(NamedTuple):
    ratio: str  # of hpcseq's time to the next step to torchrun's
    may_lose_steps: bool = True


TARGETS = {
    Cell("small", "ddp", "local"): Target("1/15"),
    Cell("2GB", "ddp", "local"): Target("3/4", may_lose_steps=False),
    Cell("2GB", "ddp", "slow"): Target("1/2", may_lose_steps=False),
    Cell("2GB", "fsdp", "local"): Target("3/4", may_lose_steps=False),
    Cell("2GB", "fsdp", "slow"): Target("1/2", may_lose_steps=False),
}


def run(args):
    began = time.time()
    cells = [Cell(*each) for each in itertools.product(args.size, args.parallel, args.storage)]
    cells = [cell for cell in cells if cell.size != "small" or cell in TARGETS]
    cells.sort(key=lambda cell: cell not in TARGETS)  # in case the run is cut short
    if not cells:
        sys.exit("the small model runs only with --parallel ddp and --storage local")
    if any(cell.storage == "slow" for cell in cells):
        storage.allow_mounts()
        _describe_slow_storage(args)
    print("Times are in seconds, as a median with its range.")
    print("down: from the kill to the end of the first step, less the faster launcher's usual step")
    print(f"goodput: derived, for a fault after every {args.fault_every:g} s of training")
    for size in args.size:
        if SIZES_MB[size]:
            new_s, used_s = _copy_times(SIZES_MB[size])
            print(
                f"floor: copying {size} takes {new_s:.3f} into new memory, {used_s:.3f} into used"
            )
    launchers, verdicts = list(args.only), []
    draw = random.Random(args.seed)
    for cell in cells:
        print(f"\n{cell}", flush=True)
        kills = _kills((args.kills or 3) * args.rounds, draw)
        trials = {launcher: trial.Trial([], [], []) for launcher in args.only}
        for number in range(args.rounds):
            for launcher in launchers:
                found = _measure(launcher, cell, kills[number :: args.rounds], args)
                for all_rounds, this_round in zip(trials[launcher], found, strict=True):
                    all_rounds += this_round
            launchers.reverse()
        verdicts += _report(cell, trials, args.fault_every)
    print(f"\nAfter {time.time() - began:.0f} s:", *verdicts, sep="\n")


def _describe_slow_storage(args):
    """Print its settings, and what writing a file and then reading it really achieve."""
    size_mb = args.bandwidth / 2
    content = bytes(int(size_mb * 1e6))
    with (
        tempfile.TemporaryDirectory() as folder,
        storage.slow(Path(folder), args.bandwidth, args.latency) as place,
        (place.dir / "file").open("wb", buffering=0) as file,
    ):
        began = time.perf_counter()
        file.write(content)
        os.fsync(file.fileno())
        written = time.perf_counter()
        (place.dir / "file").read_bytes()
        read = time.perf_counter()
    print(
        f"slow: {args.bandwidth:g} MB/s each way and {args.latency:g} ms a request; a file was "
        f"written at {size_mb / (written - began):.0f} and read at {size_mb / (read - written):.0f}"
    )


def _kills(count, draw):
    """Return victims that take turns, and moments that are spread evenly over a step."""
    shares = [(number + draw.random()) / count for number in range(count)]
    draw.shuffle(shares)
    return list(zip(itertools.cycle([1, 0]), shares))


def _copy_times(size_mb):
    """Return how long one core takes to copy so much into new memory, and then once more."""
    size, times = size_mb * 10**6, []
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    with mmap.mmap(-1, size, flags | mmap.MAP_POPULATE) as source, mmap.mmap(-1, size, flags) as to:
        for _ in range(2):
            began = time.perf_counter()
            to[:] = source
            times.append(time.perf_counter() - began)
    return times


def _measure(launcher, cell, kills, args):
    workload = Workload(SIZES_MB[cell.size], cell.parallel, "idle", args.device)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if cell.storage == "slow":
            mounted = storage.slow(folder, args.bandwidth, args.latency)
        else:
            mounted = nullcontext(storage.local(folder))
        with mounted as place, Job(launcher, workload, folder, place) as job:
            found = trial.run(job, kills)
            lasted_s = time.time() - job.launched
            note = ""
            if place.server:
                note = f"; the file server took {sum(place.server.cpu_times()[:2]):.1f} of CPU"
    ends = " ".join(f"{fault.restart.to_end_s:.2f}" for fault in found.faults)
    print(f"  {launcher} ran for {lasted_s:.0f}{note}; first steps ended after {ends}", flush=True)
    return found


def _report(cell, trials, fault_every_s):
    """Print the cell's figures, and return its line for the summary, if it has both launchers."""
    step_s = min(own_s(found.usual) for found in trials.values())
    columns = {
        name: _figures(name, found, cell, step_s, fault_every_s) for name, found in trials.items()
    }
    print(f"  {'':38}" + "".join(f"{name:26}" for name in columns).rstrip())
    for row in next(iter(columns.values())):
        print(f"  {row:38}" + "".join(f"{each[row]:26}" for each in columns.values()).rstrip())
    if not {"hpcseq", "torchrun"} <= trials.keys():
        return []
    ours, theirs = ([f.restart for f in trials[name].faults] for name in ("hpcseq", "torchrun"))
    our_s, their_s = (statistics.median(r.to_end_s for r in each) for each in (ours, theirs))
    ratio, lost = (our_s - step_s) / (their_s - step_s), sum(restart.lost for restart in ours)
    verdict = (
        f"{cell}: down {ratio:.3f} x torchrun ({our_s / their_s:.3f} x with the whole first step), "
        f"{lost} steps lost"
    )
    if target := TARGETS.get(cell):
        is_fast = ratio <= Fraction(target.ratio)
        verdict += f"; at most {target.ratio}: {'met' if is_fast else 'MISSED'}"
        if not target.may_lose_steps:
            verdict += f"; none lost: {'MISSED' if lost else 'met'}"
    print(f"  {verdict}", flush=True)
    return [verdict]


def _figures(launcher, found, cell, fastest_step_s, fault_every_s):
    restarts = [fault.restart for fault in found.faults]
    figures = {"down": spread([restart.down_s(fastest_step_s) for restart in restarts])}
    phases = zip(*(restart.phases for restart in restarts), strict=True)
    figures |= {f"  {name}": spread(times) for name, times in zip(PHASES, phases, strict=True)}
    if launcher != "hpcseq":  # its survivors save nothing, and it does not say when it noticed
        figures[f"  {PHASES[0]}"] = "in the teardown"
    figures["a usual step"] = spread([step.own_s for step in found.usual], 3)
    figures["between two steps"] = spread([step.whole_s - step.own_s for step in found.usual], 3)
    figures["delay of the steps after the first"] = spread([f.later_s for f in found.faults])
    figures["from the kill until durable"] = spread([f.durable_s for f in found.faults])
    if cell.storage == "slow":
        figures["MB read from the server"] = spread([f.read_mb for f in found.faults], 0)
    figures["steps lost, soon after a save"] = " ".join(str(each.lost) for each in restarts)
    saves = map(statistics.mean, zip(*found.saves, strict=True))
    figures["a save: stall, cost, until durable"] = "{:.3f}, {:.3f}, {:.2f}".format(*saves)
    derived = goodput.derive(launcher, found, fault_every_s)
    figures["derived: interval between saves"] = f"{derived.interval_s:.1f}"
    figures["derived: steps lost at a fault"] = f"{derived.lost:.1f}"
    figures["derived: goodput"] = f"{derived.goodput:.3f}"
    share = fastest_step_s / own_s(found.usual)
    figures["  in the faster launcher's steps"] = f"{derived.goodput * share:.3f}"
    return figures
