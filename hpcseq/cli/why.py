"""`hpcseq why`"""

from argparse import Namespace

from hpcseq.display import explain, output
from hpcseq.monitor import lookup
from hpcseq.monitor.status import Observer, Status
from hpcseq.runs.records import Decision, Failure
from hpcseq.runs.root import Root


def main(args: Namespace) -> int:
    [status] = Observer().look([lookup.find_one(Root.default(), args.run)])
    if args.json:
        output.print_json([_as_json(status, *ending) for ending in explain.endings(status)])
    else:
        print(explain.explanation(status))
    return 0


def _as_json(status: Status, attempt: int, failure: Failure, decision: Decision) -> object:
    return {
        "attempt": attempt,
        "cause": failure.cause,
        "rank": failure.rank,
        "host": failure.host,
        "signal": failure.signal,
        "message": explain.full_message(status, failure),
        "stack": failure.stack,
        "decision": decision.action,
        "reason": decision.reason,
        "step": failure.step,
        "victims": failure.victims,
    }
