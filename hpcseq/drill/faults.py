"""Injecting faults into a live run, with real signals."""

import signal
from typing import NamedTuple

from hpcseq.monitor.status import Status


class Fault(NamedTuple):
    name: str
    signum: signal.Signals
    hits_keeper: bool = False


KILL = Fault("kill", signal.SIGKILL)
STOP = Fault("stop", signal.SIGSTOP)
PREEMPTION = Fault("preemption", signal.SIGTERM, hits_keeper=True)


def inject(fault: Fault, status: Status, rank: int) -> bool:
    """Signal a rank of the open attempt, or its keeper. Return whether that process was there."""
    attempt = status.attempt
    if status.state != "running" or not attempt or not attempt.ranks or attempt.decision:
        return False
    target = attempt.ranks[rank]
    if target.pid is None:
        return False
    pid = target.keeper_pid if fault.hits_keeper else target.pid
    return status.backend.signal_process(status.job_id, target.host, pid, fault.signum)
