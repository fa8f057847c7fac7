"""Inject seeded random faults into training runs, and demand the weights of an undisturbed one.

    python benchmarks/soak [--hosts] [--loop] [--spare] [--faults 200] [--seed 0] [OVERRIDE...]

The seed fixes each fault's kind, victim and moment. New runs start until all faults are used.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import losses
import psutil
import write_behind
from sites import separate_hosts, this_machine
from storm import Storm

from hpcseq.drill.comparison import compare
from hpcseq.runs.folder import RunFolder

CONFIG = ["checkpoint.every=3", "restart.max_without_progress=20"]
TRAINER = ["train.steps=200", "train.log_every=1", "train.valid_every=50"]
LOOP = ["--", sys.executable, str(Path(__file__).with_name("train.py").resolve())]
# A state that restarts from memory, and saves so rare that they seldom overtake the write behind.
SPARE, BALLAST_MB = ["resources.spare_nodes=1", "checkpoint.every=20"], "48"
EXPECTED_WARNINGS = ("bad_exit", "spare_nodes", "step_lost")  # `losses` judges the last
POLL_S = 0.1


def train(site, name, words, watch=lambda _: None):
    command = site.hpcseq("run", "--wait", f"name={name}", *site.config, *CONFIG, *words)
    output = site.root.with_name(f"{name}.log")
    with output.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as waiting:
        try:
            while waiting.poll() is None:
                site.tend()
                for folder in site.root.glob(f"{name}-*"):
                    watch(RunFolder(folder))
                time.sleep(POLL_S)
        except BaseException:
            subprocess.run(site.hpcseq("cancel", name))
            raise
    if waiting.returncode:
        sys.exit(output.read_text())
    [folder] = site.root.glob(f"{name}-*")
    return RunFolder(folder)


def leftovers(root):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("HPCSEQ_ROOT") == str(root):
                found.append(process)
    # A step whose srun was cut off takes up to 90 s to give up.
    return [process.cmdline() for process in psutil.wait_procs(found, timeout=120)[1]]


def soak(site, words, count, seed, with_spare):
    undisturbed = train(site, "undisturbed", words)
    storm = Storm(site, count, seed, undisturbed.checkpoints.last_step(), with_spare)
    runs, causes, replaced, lost = 0, Counter(), 0, 0
    while storm.left:
        runs += 1
        run = train(site, f"disturbed{runs}", words, storm.watch)
        causes.update(attempt.failure.cause for attempt in run.attempts() if attempt.failure)
        replaced += sum(len(attempt.decision.replaced) for attempt in run.attempts())
        found = compare(undisturbed, run)
        if found.diverges or not found.weights_compared:
            sys.exit(f"{run.dir} diverged: {found}")
        if warnings := [each for each in run.warnings.read() if each.kind not in EXPECTED_WARNINGS]:
            sys.exit(f"{run.dir} has warnings: {warnings}")
        if complaints := list(losses.complaints(run)):
            sys.exit(f"{run.dir}: {'; '.join(complaints)}")
        lost += len(losses.told(run))
        if left := leftovers(site.root):
            sys.exit(f"{run.dir} left processes behind: {left}")
        print(f"run {runs}: identical; {storm.left} faults to go", flush=True)
    print(f"dealt: {dict(sorted(storm.dealt.items()))}\ncauses: {dict(sorted(causes.items()))}")
    if with_spare:
        tries = storm.dealt[write_behind.FAULT]
        print(f"nodes replaced by the spare: {replaced}")
        print(f"power losses that cut a write behind short: {storm.writes_cut_short} of {tries}")
        print(f"steps lost with every copy in memory, and told: {lost}")
        if not (replaced and storm.writes_cut_short):
            sys.exit("the soak did not meet both; give it more --faults, or another --seed")
    print(f"{count} faults in {runs} runs: identical weights and curves, no process left")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--hosts", action="store_true", help="on the hosts of slurm/cluster")
    parser.add_argument("--loop", action="store_true", help="a Loop program, not the trainer")
    parser.add_argument("--spare", action="store_true", help="a spare node and a large state")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    words = [*args.overrides, *LOOP] if args.loop else [*TRAINER, *args.overrides]
    if args.spare:
        if not (args.hosts and args.loop):
            parser.error("--spare needs --hosts and --loop")
        words = [*SPARE, *words, BALLAST_MB]
    with separate_hosts() if args.hosts else this_machine() as site:
        soak(site, words, args.faults, args.seed, args.spare)


if __name__ == "__main__":
    main()
