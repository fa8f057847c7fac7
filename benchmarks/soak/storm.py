"""Chooses which fault strikes a run and when, and injects it."""

import random
import signal
import time
from collections import Counter
from contextlib import suppress

import write_behind

from hpcseq.drill import faults
from hpcseq.drill.faults import Fault
from hpcseq.runs import metrics
from hpcseq.runs.checkpoints import OBJECTS_FILE

DAMAGE = Fault("damaged checkpoint", signal.SIGKILL)
SIGNALS = {
    fault.name: fault
    for fault in [
        faults.KILL,
        faults.STOP,
        faults.PREEMPTION,
        DAMAGE,
        Fault("segfault", signal.SIGSEGV),
        Fault("abort", signal.SIGABRT),
        Fault("terminate", signal.SIGTERM),
        Fault("lost keeper", signal.SIGKILL, hits_keeper=True),
    ]
}
MOMENTS = ["start-up", "stepping", "stepping", "saving", "restarting"]
# On either side of the 10 s after which keepers miss each other, and of Slurm's 20 s.
OUTAGES_S = [1, 3, 8, 12, 18, 30]


class Storm:
    def __init__(self, site, count, seed, steps, from_memory=False):
        self.site, self.steps = site, steps
        self.kinds = [*SIGNALS, *site.outages, *[write_behind.FAULT] * (4 if from_memory else 0)]
        self.writes_cut_short = 0
        self.left, self.dealt = count, Counter()
        self.draw = random.Random(seed)
        self.hits = Counter()  # by attempt, and by run once it is finishing
        self.plan()

    def plan(self):
        self.fault = self.draw.choice(self.kinds)
        self.moment, self.outage_s = self.draw.choice(MOMENTS), self.draw.choice(OUTAGES_S)
        self.victim, self.delay_s = self.draw.random(), self.draw.random()
        if self.fault == write_behind.FAULT:  # only then does a survivor have a step to keep
            self.moment = "stepping"

    def watch(self, run):
        attempt = run.last_attempt()
        if not self.left or not attempt or not attempt.ranks or attempt.decision:
            return
        # Each signal gets an attempt of its own, except one that strikes ranks already going down.
        key = (run, attempt.number)
        earlier_hits_allowed = 1 if self.moment == "restarting" else 0
        if self.hits[key] > earlier_hits_allowed:
            return
        # A run past its last step gets one fault more, whatever moment was planned, and may finish.
        is_finishing = run.checkpoints.last_step() == self.steps
        if self.hits[run] or not (is_finishing or self.is_due(run, attempt)):
            return
        if self.deal(run, attempt):
            self.dealt[self.fault] += 1
            if is_finishing:
                self.hits[run] += 1
            if self.fault not in self.site.outages:  # an attempt may well outlive an outage
                self.hits[key] += 1
            self.left -= 1
            self.plan()
            self.watch(run)

    def deal(self, run, attempt):
        """Inject the planned fault. Returns False if its victim is not there to hit."""
        ranks = attempt.ranks
        index = int(self.victim * len(ranks))
        victim, peer = ranks[index], ranks[index - 1]
        if self.fault in self.site.outages:
            with self.site.outages[self.fault](victim.host, peer.host):
                time.sleep(self.outage_s)
            return True
        fault = faults.KILL if self.fault == write_behind.FAULT else SIGNALS[self.fault]
        pid = victim.keeper_pid if fault.hits_keeper else victim.pid
        if victim.pid is None or not self.site.signal(victim.host, pid, fault.signum):
            return False
        if fault is DAMAGE:
            flip_a_bit(run)
        elif self.fault == write_behind.FAULT:
            was_cut = write_behind.strike(self.site, run, attempt.number, self.outage_s)
            self.writes_cut_short += was_cut
        return True

    def is_due(self, run, attempt):
        # Let the run make progress now and then, or it would spend its time backing off.
        is_stalling = attempt.number > 2 and not any(
            run.attempt(attempt.number - back).progressed for back in (1, 2)
        )
        if is_stalling and run.checkpoints.last_step() <= attempt.from_step:
            return False
        if self.moment == "restarting":
            return True
        if self.moment == "start-up":
            return time.time() - attempt.started > 2 * self.delay_s
        rows = [row for row in metrics.read(run.metrics_file) if row["time"] > attempt.started]
        if self.moment == "stepping":
            return bool(rows) and time.time() - rows[0]["time"] > self.delay_s / 2
        deadline = time.monotonic() + 1  # a save is too brief to catch by the usual polling
        with suppress(FileNotFoundError):
            while rows and time.monotonic() < deadline:
                if any(run.staging_dir(attempt.number).glob("0*")):
                    return True
                time.sleep(0.001)
        return False


def flip_a_bit(run):
    path = run.checkpoints.path(run.checkpoints.last_step()) / OBJECTS_FILE
    with suppress(FileNotFoundError), path.open("r+b") as file:
        middle = file.seek(path.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(middle)
        file.write(bytes([byte ^ 1]))
