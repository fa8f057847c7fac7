"""Takes one job through undisturbed steps, a save and some kills, with no waiting in between."""

import math
import statistics
import time
from typing import NamedTuple

from restarts import Restart, Step, delay_s, own_s, restart_after, steps_of

USUAL_STEPS, USUAL_S = 3, 1.2  # the least that is timed; a fork server waits up to 1 s to begin
ORDER_S = 0.3  # for an order to be there before either rank looks for it


class Save(NamedTuple):
    stall_s: float  # by which its own step was longer
    cost_s: float  # by which all steps were longer until it was durable
    durable_s: float  # from the end of its step


class Fault(NamedTuple):
    restart: Restart
    is_from_periodic: bool  # it went back to a checkpoint that was there before the kill
    later_s: float  # by which the steps after the first were longer, until it was durable
    durable_s: float  # from the kill until the step that it resumed from was on the storage
    read_mb: float  # from the slow file system, until then


class Trial(NamedTuple):
    usual: list[Step]
    saves: list[Save]
    faults: list[Fault]


def run(job, kills):
    """Make the kills, each given as a rank and the share of a step after which it dies."""
    usual = _time_usual_steps(job)
    saves, faults = [_save(job, usual)], []
    for rank, share in kills:
        # After two attempts that saved nothing, hpcseq suspects a crash loop, and pauses.
        resumed = [fault.restart.resumed for fault in faults[-2:]]
        if job.launcher == "hpcseq" and resumed == [max(job.saved_at)] * 2:
            _save(job, usual)
        faults.append(_kill(job, rank, share, usual))
    return Trial(usual, saves, faults)


def _time_usual_steps(job):
    """Time some steps, once the fork servers have made their imports."""
    job.await_steps(2)  # DDP rebuilds its buckets in the second
    servers, since, spent_s = job.fork_servers(), job.last("began").time, 0

    def has_enough():
        nonlocal since, spent_s
        before_s, spent_s = spent_s, sum(sum(server.cpu_times()[:2]) for server in servers)
        if before_s and spent_s > before_s:
            since = time.time()
        steps = steps_of(job, since)
        return len(steps) >= USUAL_STEPS and sum(step.whole_s for step in steps) >= USUAL_S

    job.wait_until(has_enough)
    return steps_of(job, since)


def _save(job, usual):
    current = job.last("began")
    number = current.step + math.ceil(ORDER_S / own_s(usual))
    job.order_save(number)
    durable = job.await_checkpoint(number)
    # A whole step must follow, or a restart from this checkpoint would seem to lose none.
    job.wait_until(lambda: job.last("began").time > durable and job.last("began").step > number + 1)
    steps = [step for step in steps_of(job, current.time) if step.number >= number]
    usual_gap_s = statistics.median(step.whole_s - step.own_s for step in usual)
    stall_s = max(0, steps[0].whole_s - steps[0].own_s - usual_gap_s)
    durable_s = durable - (steps[0].began + steps[0].own_s)
    return Save(stall_s, stall_s + delay_s(steps[1:], usual), durable_s)


def _kill(job, rank, share, usual):
    step_s = statistics.median(step.whole_s for step in usual)
    time.sleep((job.last("began").time + share * step_s - time.time()) % step_s)
    job.storage.forget_reads()
    read_before = job.storage.counters.read
    kill = job.kill(rank)
    job.await_steps(2, since=kill)
    restart = restart_after(job, kill)
    durable = job.await_checkpoint(restart.resumed)
    job.wait_until(lambda: job.last("began").time > durable)
    return Fault(
        restart,
        is_from_periodic=durable < kill,
        later_s=delay_s(steps_of(job, kill + sum(restart.phases[:2]))[1:], usual),
        durable_s=max(0, durable - kill),
        read_mb=(job.storage.counters.read - read_before) / 1e6,
    )
