"""The restart policy: a pure function from a run's history to a decision.

An error that may come from outside the program is judged by trying: again in place, and if the same
error returns, on other nodes. If it follows the run there, the run fails.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from hpcseq.config import units
from hpcseq.config.schema import FATAL_CAUSES, Restart
from hpcseq.diagnosis import gpu_memory
from hpcseq.diagnosis.origin import fingerprint
from hpcseq.runs.records import INTERRUPTIONS, Attempt, Decision, Failure

MIXED_FAILURES_FACTOR = 3  # times max_without_progress, when the failures differ
MAX_REPEATED_S = 2 * 3600  # of unsaved work, over all the tries that one error gets
_MAX_DELAY_S = 60
# Before each try in place. A service or a file server needs time to come back.
_PAUSES_S, _NO_PAUSE_S = (3, 30), (0,)
_HOST_CAUSES = ("signal", "hang", "device", "network", "node_lost")
_HOST_SIGNALS = ("SIGILL", "SIGBUS")  # a CPU's instructions; a node's /dev/shm or mount
_GPU_TAKEN = ("gpu_memory", "gpu_held", "gpu_busy")


class Spares(NamedTuple):
    """The nodes of an allocation that has spares, as they are at the end of an attempt."""

    ready: Sequence[str]  # the spares, the best first
    hosts: Sequence[str]  # that have the ranks. The first runs the coordinator, and must stay.
    lost: Sequence[str] = ()  # those of them that lack a keeper


def decide(
    history: Sequence[Attempt],
    policy: Restart,
    bad_nodes: Collection[str] = (),
    can_move: bool = True,
    pack: int = 1,
    spares: Spares | None = None,
) -> Decision:
    """Decide what follows the last of a submission's attempts.

    A decision with the code `other_nodes` or `more_memory` needs another kind of allocation. If
    the cluster has none, ask again with `can_move=False`. `pack` is `cluster.pack`.
    """
    # What a run met beside others uses up none of its tries, and blames no host.
    history = [*map(_excused, history[:-1]), history[-1]]
    if pack > 1 and policy.enabled and _may_be_crowded_out(history):
        decision = Decision("requeue", "to try it with no other run beside it", code="alone")
    else:
        decision = _by_cause(history, policy, bad_nodes, can_move)
    if spares and decision.action in ("restart", "requeue"):
        decision = _with_spares(history, decision, spares, bad_nodes)
    if decision.action != "requeue":
        return decision
    if history[-1].cannot_save:
        return Decision("fail", "it cannot save, so a new allocation would lose its work again")
    hosts = [*decision.exclude, *suspects(history), *bad_nodes]
    return replace(decision, exclude=list(dict.fromkeys(hosts)))


def cancelling() -> Decision:
    """Return the decision that follows a cancel."""
    return Decision("cancel", "a cancelled run is never requeued")


def leaving_bad_node(host: str) -> Decision:
    """Return the decision for a run that has failed on a node where others fail too."""
    reason = f"runs fail on {host} and get on elsewhere"
    return Decision("requeue", reason, exclude=[host], code="other_nodes")


def is_guess(failure: Failure, policy: Restart) -> bool:
    """Return whether only the hope that it came from outside would restart this failure."""
    if failure.code == "rank_still_working":
        return True
    is_fatal = failure.cause in FATAL_CAUSES and failure.cause not in policy.on
    return is_fatal and failure.code != "nothing_to_resume"


def _with_spares(
    history: Sequence[Attempt], decision: Decision, spares: Spares, bad_nodes: Collection[str]
) -> Decision:
    """Return a restart on spares, if they can replace every node that is lost or to be left."""
    failure = history[-1].failure
    if not failure or failure.cause in INTERRUPTIONS or decision.mem_mb:
        return decision
    convicted = list(decision.exclude)
    is_suspect = failure.host in (*suspects(history), *bad_nodes)
    if decision.action == "requeue" and failure.host and is_suspect:
        convicted.append(failure.host)
    leaving = [host for host in spares.hosts if host in (*spares.lost, *convicted)]
    if not leaving or spares.hosts[0] in leaving or len(leaving) > len(spares.ready):
        return decision
    replaced = dict(zip(leaving, spares.ready, strict=False))
    reason = ", ".join(f"the spare {new} replaces {old}" for old, new in replaced.items())
    if convicted and failure.cause != "node_lost":
        reason += f" ({decision.reason})"
    return Decision("restart", reason, decision.delay_s, code=decision.code, replaced=replaced)


def _may_be_crowded_out(history: Sequence[Attempt]) -> bool:
    """Return whether a packed run may have failed only for what the runs beside it took.

    The kernel kills the largest process of a job, and a GPU refuses whoever asks last.
    """
    last, failure = history[-1], history[-1].failure
    if not failure or any(map(_was_followed_alone, history[:-1])):
        return False
    if failure.is_out_of_host_memory:
        return failure.code != "over_mem_limit"
    is_gpu_full = failure.code in _GPU_TAKEN or gpu_memory.may_have_run_out(failure.message)
    return is_gpu_full and last.gpus > 0 and not gpu_memory.is_too_large(failure.message)


def _was_followed_alone(attempt: Attempt) -> bool:
    return attempt.decision is not None and attempt.decision.code == "alone"


def _excused(attempt: Attempt) -> Attempt:
    return replace(attempt, failure=None) if _was_followed_alone(attempt) else attempt


def _by_cause(
    history: Sequence[Attempt], policy: Restart, bad_nodes: Collection[str], can_move: bool
) -> Decision:
    failure = history[-1].failure
    if failure is None:
        return Decision("complete", "every rank finished")
    if failure.is_pruned:
        return Decision("cancel", "early stopping leaves its resources to better runs")
    if failure.cause == "cancelled":
        return cancelling()
    if not policy.enabled:
        return Decision("fail", "restart=never allows no second attempt")

    if failure.cause == "diverged":
        decision = _after_divergence(history, failure, policy, can_move)
    elif failure.is_out_of_host_memory and policy.max_mem_mb:
        decision = _with_more_memory(history[-1], policy, policy.max_mem_mb, can_move)
    else:
        decision = _by_trying(history, failure, policy, bad_nodes, can_move)
    if decision and decision.action == "fail":
        return decision
    is_new_try = decision is not None and decision.code == "more_memory"
    if reason := _reason_to_give_up(history, policy, counts_alike=not is_new_try):
        return Decision("fail", reason)
    return decision or _within_budget(history, failure, policy)


# Each of these three returns None if it leaves the decision to the budget of restarts.


def _after_divergence(
    history: Sequence[Attempt], failure: Failure, policy: Restart, can_move: bool
) -> Decision | None:
    if policy.on_nan != "rollback":
        return Decision("fail", f"restart.on_nan={policy.on_nan} allows no replay")
    ends = (attempt.failure for attempt in history[:-1])
    earlier = [found for found in ends if found and found.cause == "diverged"]
    if not earlier:
        decision = _within_budget(history, failure, policy)
        return replace(decision, reason="to replay from the last finite checkpoint")
    if earlier[-1].step == failure.step:
        reason = f"the replay diverged at step {failure.step} too, so the cause is in the model"
        return Decision("fail", reason)
    if failure.host and can_move and not _has_moved(history):
        reason = f"it diverged at step {earlier[-1].step} before, so the hardware may be at fault"
        return Decision("requeue", reason, exclude=[failure.host], code="other_nodes")
    return None


def _with_more_memory(
    last: Attempt, policy: Restart, most_mb: int, can_move: bool
) -> Decision | None:
    mem_mb = min(most_mb, 2 * (last.mem_mb or most_mb))
    if mem_mb <= (last.mem_mb or 0):
        reason = f"restart.max_mem={policy.max_mem} allows no more memory"
    elif not can_move:
        reason = f"it cannot get {units.size_text(mem_mb)} of memory here"
    else:
        reason = f"with {units.size_text(mem_mb)} of memory a node"
        return Decision("requeue", reason, mem_mb=mem_mb, code="more_memory")
    return None if "out_of_memory" in policy.on else Decision("fail", reason)


def _by_trying(
    history: Sequence[Attempt],
    failure: Failure,
    policy: Restart,
    bad_nodes: Collection[str],
    can_move: bool,
) -> Decision | None:
    if failure.cause in INTERRUPTIONS:
        return None
    tries, is_a_guess = _with_same_error(history, failure), is_guess(failure, policy)
    host = failure.host if can_move and not _has_moved(tries) else None  # that it may leave
    is_mistake = failure.cause in FATAL_CAUSES and failure.origin == "program"
    if is_a_guess and is_mistake and host not in bad_nodes:
        return Decision("fail", "another try would end the same way")
    # A rank that waits for a stuck GPU looks busy too, so its first restart is that of any hang.
    is_weighed = is_a_guess and (failure.cause != "hang" or len(tries) > 1)
    if is_weighed and sum(each.unsaved_s for each in [*tries[1:], tries[-1]]) > MAX_REPEATED_S:
        hours = tries[-1].unsaved_s / 3600
        return Decision(
            "fail", f"another try would repeat {hours:.1f} h of unsaved work on a guess"
        )
    if host and host in bad_nodes:
        return leaving_bad_node(host)
    if not (is_a_guess or _points_to_its_host(failure)):
        return None

    pauses_s = _PAUSES_S if failure.origin == "outside" else _NO_PAUSE_S
    has_returned = len(tries) > len(pauses_s)
    if host and (has_returned or _restarts_used(history) >= policy.in_place):
        reason = f"to try other nodes, after {_what_was_tried(tries)}"
        return Decision("requeue", reason, exclude=_hosts(reversed(tries)), code="other_nodes")
    if not is_a_guess:
        return None
    if _has_moved(tries):
        return Decision("fail", f"the error followed the run: {_what_was_tried(tries)}")
    if has_returned:
        return Decision("fail", f"{_what_was_tried(tries)}, and there is no other node to try")
    decision = _within_budget(history, failure, policy)
    return replace(decision, delay_s=max(decision.delay_s, pauses_s[len(tries) - 1]))


def _with_same_error(history: Sequence[Attempt], failure: Failure) -> list[Attempt]:
    """Return the attempts that ended with this error since the last progress, oldest first."""
    same = fingerprint(failure)
    return [a for a in _since_progress(history) if a.failure and fingerprint(a.failure) == same]


def _since_progress(history: Sequence[Attempt]) -> Sequence[Attempt]:
    """Return the attempts that ended after the last progress. The first may have made it."""
    return history[max((i for i, each in enumerate(history) if each.progressed), default=0) :]


def _has_moved(attempts: Sequence[Attempt]) -> bool:
    """Return whether one of the attempts before the last was followed by a try on other nodes."""
    return any(each.decision and each.decision.code == "other_nodes" for each in attempts[:-1])


def _points_to_its_host(failure: Failure) -> bool:
    if failure.broken_host:  # it needs no second look
        return False
    return failure.cause in ("device", "network") or failure.signal in _HOST_SIGNALS


def _hosts(attempts: Iterable[Attempt]) -> list[str]:
    return list(dict.fromkeys(a.failure.host for a in attempts if a.failure and a.failure.host))


def _what_was_tried(tries: Sequence[Attempt]) -> str:
    count = "1 attempt" if len(tries) == 1 else f"{len(tries)} attempts"
    where = f" on {' and '.join(_hosts(tries))}" if _hosts(tries) else ""
    return f"{count}{where} ended this way"


def _within_budget(history: Sequence[Attempt], failure: Failure, policy: Restart) -> Decision:
    """Restart in place while `restart.in_place` allows it and the node can serve. Else requeue."""
    if failure.cause in INTERRUPTIONS:
        return Decision("requeue", "to continue in a new allocation")
    stalled, used = len(_stalled(history)), _restarts_used(history)
    delay_s = min(_MAX_DELAY_S, 2 ** (stalled - 2)) if stalled > 1 else 0
    if failure.cause == "node_lost":
        reason = "the job cannot continue without that node"
    elif failure.broken_host:
        reason = f"the hardware of {failure.host} is at fault"
    elif used >= policy.in_place:
        reason = f"restart.in_place={policy.in_place} allows no more restarts in place"
    else:
        reason = f"in place, {used + 1} of {policy.in_place}"
        if failure.code == "nothing_to_resume":
            reason += ", without restart.args, since the program has saved nothing yet"
        return Decision("restart", reason, delay_s)
    return Decision("requeue", reason, delay_s)


def _restarts_used(history: Sequence[Attempt]) -> int:
    """Return how many restarts these nodes have had since the run last made progress."""

    def was_on_these_nodes(attempt: Attempt) -> bool:
        was_replaced = attempt.decision and attempt.decision.replaced
        return attempt.allocation == history[-1].allocation and not was_replaced

    return len(list(takewhile(was_on_these_nodes, reversed(_since_progress(history)[:-1]))))


def _stalled(history: Sequence[Attempt]) -> list[Failure]:
    """Return the failures of the latest attempts that made no progress, the latest first."""
    attempts = takewhile(lambda attempt: not attempt.progressed, reversed(history))
    return [attempt.failure for attempt in attempts if attempt.failure]


def _reason_to_give_up(
    history: Sequence[Attempt], policy: Restart, counts_alike: bool
) -> str | None:
    most_mixed = MIXED_FAILURES_FACTOR * policy.max_without_progress
    # Without checkpoints of hpcseq's, progress is only presumed: it may fail at its end every time.
    guesses = sum(is_guess(a.failure, policy) for a in history if a.failure and not a.from_step)
    if guesses > most_mixed:
        return f"{guesses} attempts have ended with an error"
    if not (stalled := _stalled(history)):
        return None
    last = stalled[0]
    alike = [found for found in stalled if (found.cause, found.signal) == (last.cause, last.signal)]
    # To be preempted again and again is bad luck, and no fault of the run's.
    if counts_alike and len(alike) >= policy.max_without_progress and last.cause != "preempted":
        attempts = "attempt" if len(alike) == 1 else "attempts"
        reason = f"no progress in {len(alike)} {attempts} that ended this way"
        if len(hosts := _hosts(history[-len(stalled) :])) > 1:
            reason += f", on {' and '.join(hosts)}"
        same_step = len(alike) > 1 and {found.step for found in alike} == {last.step}
        if not same_step or last.cause in ("time_limit", "node_lost"):
            return reason
        where = "" if last.step is None else f", all at step {last.step}"
        return f"{reason}{where}: the failure is deterministic"
    if len(stalled) >= most_mixed:
        return f"{len(stalled)} attempts in a row made no progress"
    return None


def suspects(history: Sequence[Attempt]) -> list[str]:
    """Return the hosts to exclude: those blamed twice, or once for their hardware or silence.

    A host that the run has left to try others stays excluded. Those that took part in the most
    failures come first, since the partition may be too small to exclude them all.
    """
    blamed: Counter[str] = Counter()
    involved: Counter[str | None] = Counter()
    for attempt in history:
        failure = attempt.failure
        if not (failure and failure.host):
            continue
        was_left = attempt.decision and attempt.decision.code == "other_nodes"
        if was_left or failure.cause in _HOST_CAUSES or failure.origin != "program":
            blamed[failure.host] += 2 if was_left or failure.broken_host or failure.peer else 1
            # A host that went on with a spare was not the one that was cut off.
            peer = None if attempt.decision and attempt.decision.replaced else failure.peer
            blamed.update([peer] if peer else [])
            involved.update([failure.host, peer])
    found = [host for host, count in blamed.most_common() if count >= 2]
    return sorted(found, key=lambda host: -involved[host])
