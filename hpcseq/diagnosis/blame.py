"""From every rank's end to the one cause of an attempt's failure."""

import re
from collections.abc import Sequence

from hpcseq.diagnosis.alignment import align
from hpcseq.diagnosis.faults import failure, own_fault
from hpcseq.ipc.messages import Ended
from hpcseq.runs.records import Failure, StackGroup

_WAITS_FOR_PEERS = re.compile(
    r"torch/(distributed|nn/parallel|autograd|cuda)/|\.(item|cpu|tolist|synchronize)\(\)"
)
# Any line that touches a GPU may wait behind a collective, so only these are known not to.
_WAITS_ON_THE_HOST = re.compile(r"in _try_get_data\n|\bsleep\(.*\Z")
_TIMED_OUT = "caught collective operation timeout"
_MAX_GROUPS = 8


def blame(
    endings: Sequence[Ended], hang: str | None = None, on_gpus: bool = False
) -> Failure | None:
    """The first cause, given the ends in their order of arrival. None if every rank finished."""
    if all(ended.code == 0 for ended in endings) and not hang:
        return None
    faults = {ended.rank: fault for ended in endings if (fault := own_fault(ended))}
    fallen = [ended for ended in endings if ended.code and not ended.killed]
    victims = [ended for ended in fallen if ended.rank not in faults]
    found = next(iter(faults.values()), None) or _standstill(endings, victims, hang, on_gpus)
    found.victims = sorted(ended.rank for ended in victims)
    return found


def _standstill(
    endings: Sequence[Ended], victims: Sequence[Ended], hang: str | None, on_gpus: bool
) -> Failure:
    """No rank failed on its own: find the one that the others were waiting for."""
    standing = sorted((ended for ended in endings if ended.killed), key=lambda ended: ended.rank)
    groups = _grouped(standing)
    left = [ended for ended in endings if ended.code == 0]
    stopped = [ended for ended in standing if ended.stopped]
    recorded = align({ended.rank: ended.log.collectives for ended in endings})
    absent = [ended for ended in standing if ended.rank in recorded.absent]
    idle = [ended for ended in standing if ended.rank not in recorded.waiting]
    if on_gpus and len(endings) > 1:
        suspects = [ended for ended in idle if _WAITS_ON_THE_HOST.search(ended.log.dump)]
    else:
        suspects = idle or standing
    has_witnesses = bool(victims) or len(suspects) < len(standing)
    summary = hang or "its peers gave up waiting for it"
    if stopped:
        message = f"rank {stopped[0].rank} was stopped by SIGSTOP: {summary}"
        found = failure(stopped[0], "hang", message)
    elif absent:
        late = _odd_one(absent, has_witnesses=True) or absent[0]
        missed = f"it never entered {recorded.absent[late.rank]}"
        found = failure(late, "hang", f"rank {late.rank} is stuck: {summary}; {missed}")
    elif odd := _odd_one(suspects, has_witnesses):
        found = failure(odd, "hang", f"rank {odd.rank} is stuck: {summary}")
    elif left:
        message = f"rank {left[0].rank} exited with code 0 while the others waited for it"
        found = failure(left[0], "hang", message)
    elif victims and not (standing and _TIMED_OUT in victims[0].log.abort_reason):
        log = victims[0].log
        seen = (log.errors or log.output.split("\n"))[-1].partition("\n")[0]
        found = Failure("network", f"the ranks lost touch, and none failed first: {seen}")
        found.stack, found.step = log.traceback or log.dump, victims[0].step
    else:
        unfinished = f"; {recorded.unfinished} never finished" if recorded.unfinished else ""
        summary = hang or "a collective timed out"
        found = Failure("hang", f"no rank stands out: {summary}{unfinished}")
        found.stack, found.step = groups[0].stack, standing[0].step
    found.groups = groups[:_MAX_GROUPS]
    return found


def _odd_one(suspects: Sequence[Ended], has_witnesses: bool) -> Ended | None:
    """One rank of the rarest stack among those not waiting. Nobody on a tie."""
    busy = [ended for ended in suspects if not _is_waiting(ended)]
    groups = _grouped(busy or suspects)
    if len(groups) > 1:
        is_clear = len(groups[0].ranks) < len(groups[1].ranks)
    else:  # they must differ from someone, unless there is just the one
        is_clear = bool(busy) and (has_witnesses or len(busy) < len(suspects) or len(busy) == 1)
    return next(ended for ended in suspects if ended.rank in groups[0].ranks) if is_clear else None


def _grouped(standing: Sequence[Ended]) -> list[StackGroup]:
    """Ranks by their stacks, the rarest first."""
    ranks: dict[str, list[int]] = {}
    for ended in standing:
        ranks.setdefault(ended.log.dump, []).append(ended.rank)
    groups = [StackGroup(members, stack) for stack, members in ranks.items()]
    return sorted(groups, key=lambda group: len(group.ranks))


def _is_waiting(ended: Ended) -> bool:
    innermost = ended.log.dump.rpartition('  File "')[2]
    return bool(_WAITS_FOR_PEERS.search(innermost))
