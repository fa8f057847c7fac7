"""Derives goodput at a given fault rate from the measured costs of a save and of a restart."""

import math
from statistics import mean, median
from typing import NamedTuple

from restarts import own_s

from hpcseq.worker.checkpoint.saver import _MIN_INTERVAL_S, _STALL_FACTOR, _WRITE_FACTOR


class Derived(NamedTuple):
    interval_s: float  # between saves
    lost: float  # steps at an average fault, with the part of the one under way
    goodput: float  # the share of the time that goes into steps that are kept


def derive(launcher, trial, fault_every_s):
    """Return what a long run would get, with a fault after every `fault_every_s` of training."""
    step_s = median(step.whole_s for step in trial.usual)
    stall_s, cost_s, durable_s = map(mean, zip(*trial.saves, strict=True))
    if launcher == "hpcseq":  # checkpoint.every=auto
        interval_s = max(_MIN_INTERVAL_S, _STALL_FACTOR * stall_s, _WRITE_FACTOR * durable_s)
    else:  # Young's, unless the storage cannot keep up with it
        interval_s = max(math.sqrt(2 * cost_s * fault_every_s), durable_s, step_s)
    # A restart from a periodic checkpoint loses half an interval, and the time that it takes to
    # write one. Any other loses the half step that was under way.
    lost_s = mean(
        interval_s / 2 + durable_s
        if fault.is_from_periodic
        else (fault.restart.lost + 0.5) * step_s
        for fault in trial.faults
    )
    down_s = mean(fault.restart.to_end_s - step_s + fault.later_s for fault in trial.faults)
    elapsed_s = fault_every_s * (1 + cost_s / interval_s) + down_s
    kept_s = max(0, fault_every_s - lost_s) * own_s(trial.usual) / step_s
    return Derived(interval_s, lost_s / step_s, kept_s / elapsed_s)
