"""Takes one job through undisturbed steps, a save and some kills, with no waiting in between."""

import math
import statistics
import time
from typing import NamedTuple

from restarts import Restart, restart_after, step_times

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
    step_times: list[float]
    saves: list[Save]
    faults: list[Fault]


def run(job, kills):
    """Make the kills, each given as a rank and the share of a step after which it dies."""
    usual = _time_usual_steps(job)
    step_s = statistics.median(usual)
    saves, faults = [_save(job, step_s)], []
    for rank, share in kills:
        # After two attempts that saved nothing, hpcseq suspects a crash loop, and pauses.
        resumed = [fault.restart.resumed for fault in faults[-2:]]
        if job.launcher == "hpcseq" and resumed == [max(job.saved_at)] * 2:
            _save(job, step_s)
        faults.append(_kill(job, rank, share, step_s))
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
        times = step_times(job, since, math.inf)
        return len(times) >= USUAL_STEPS and sum(times) >= USUAL_S

    job.wait_until(has_enough)
    return step_times(job, since, math.inf)


def _save(job, step_s):
    current = job.last("began")
    step = current.step + math.ceil(ORDER_S / step_s)
    job.order_save(step)
    durable = job.await_checkpoint(step)
    # A whole step must follow, or a restart from this checkpoint would seem to lose none.
    job.wait_until(lambda: job.last("began").time > durable and job.last("began").step > step + 1)
    until = job.last("began").time
    own = [m for m in job.marks if m.pid == current.pid and m.step == step]
    began, ended = (mark.time for mark in own)
    times = step_times(job, began, until)
    stall_s = began + times[0] - ended
    return Save(stall_s, max(stall_s, sum(times) - len(times) * step_s), durable - ended)


def _kill(job, rank, share, step_s):
    moment = job.last("began").time + share * step_s
    while moment < time.time():
        moment += step_s
    time.sleep(max(0, moment - time.time()))
    job.storage.forget_reads()
    read_before = job.storage.counters.read
    kill = job.kill(rank)
    job.await_steps(2, since=kill)
    durable = job.await_checkpoint(restart_after(job, kill).resumed)
    if durable > job.last("began").time:
        job.await_next_step()
    pid = job.last("began").pid
    second = [mark for mark in job.marks if (mark.pid, mark.event) == (pid, "began")][1]
    later = step_times(job, second.time, math.inf)
    return Fault(
        restart_after(job, kill),
        is_from_periodic=durable < kill,
        later_s=max(0, sum(later) - len(later) * step_s),
        durable_s=max(0, durable - kill),
        read_mb=(job.storage.counters.read - read_before) / 1e6,
    )
