"""Explaining what ended a run's attempts, for `why` and for the commands that wait."""

import re
from collections.abc import Iterator
from textwrap import indent

from hpcseq.api.endings import Ending, endings
from hpcseq.display import advice, output
from hpcseq.monitor import overview
from hpcseq.monitor.status import Status
from hpcseq.runs.records import Decision, Failure

_MAX_EARLIER = 5
_MAX_RANKS = 8
_MAX_STACK_LINES = 16
_MAX_OUTPUT_LINES = 6
_LIBRARY_FRAME = r'File "(<frozen |.*/lib/python\d|.*-packages/)'


def print_json(status: Status) -> None:
    """Print every ending, as `why --json` does."""
    output.print_json([_fields(status, *ending) for ending in _endings(status)])


def _endings(status: Status) -> list[Ending]:
    """Return the run's endings, whose stacks name the user's files and not the snapshot's."""
    found = endings(status)
    codes = {submission.code for submission in status.run.submissions() if submission.code}

    def in_project(text: str) -> str:
        for code in codes:
            # By the snapshot's name alone, since the root may have moved.
            frame = rf'File "[^"\n]*/{re.escape(code.snapshot)}/'
            text = f'File "{code.project.rstrip("/")}/'.join(re.split(frame, text))
        return text

    for _, failure, _ in found:
        failure.stack, failure.output = in_project(failure.stack), in_project(failure.output)
        failure.message = in_project(failure.message)  # a loader's error quotes its worker's stack
        for group in failure.groups:
            group.stack = in_project(group.stack)
    return found


def _fields(status: Status, attempt: int, failure: Failure, decision: Decision) -> object:
    return {
        "attempt": attempt,
        "cause": failure.cause,
        "rank": failure.rank,
        "host": failure.host,
        "signal": failure.signal,
        "message": _full_message(status, failure),
        "stack": failure.stack,
        "decision": decision.action,
        "reason": decision.reason,
        "step": failure.step,
        "victims": failure.victims,
    }


def explanation(status: Status, with_advice: bool = True) -> str:
    """Return one screen of text: the last ending in full, and a line for each earlier one."""
    lines = [f"{status.run.id}: {status.state}{' (pruned)' if status.is_pruned else ''}"]
    warnings = [
        _field("warning", f"attempt {warning.attempt}, {warning.text}")
        for warning in overview.current_warnings(status)
    ]
    if not (found := _endings(status)):
        return output.printable("\n".join([f"{lines[0]}, and no attempt has failed", *warnings]))
    *earlier, last = found
    if len(earlier) > _MAX_EARLIER:
        lines.append(f"({len(earlier) - _MAX_EARLIER} earlier endings are in `hpcseq why --json`)")
    lines += [headline(*ending) for ending in earlier[-_MAX_EARLIER:]]
    lines += ["", *_in_full(status, *last), *warnings]
    if with_advice and status.state in ("failed", "cancelled"):
        lines.append(_field("try", advice.for_failure(status.run, *last)))
    return output.printable("\n".join(lines))


def headline(attempt: int, failure: Failure, decision: Decision) -> str:
    """Return an ending as one line."""
    subject = f"attempt {attempt}"
    if where := _where(failure):
        subject += f", {where}"
    line = re.sub(r"^hpcseq\.[\w.]+\.(?=\w+: )", "", failure.first_line)  # our exception's module
    if failure.is_pruned:
        return f"attempt {attempt}: {line}"
    return f"{subject}: {_shortened(line, 100)} -> {decision.action}{_on_spares(decision)}"


def _on_spares(decision: Decision) -> str:
    return "".join(f", with {new} for {old}" for old, new in decision.replaced.items())


def _in_full(status: Status, attempt: int, failure: Failure, decision: Decision) -> Iterator[str]:
    yield _field("attempt", str(attempt))
    yield _field("cause", f"{failure.cause}: {_first_lines(_full_message(status, failure), 8)}")
    if where := _where(failure):
        yield _field("where", where)
    if failure.note:
        yield _field("doing", _shortened(failure.note, 240))
    if failure.stack:
        yield _field("stack", _stack(failure.stack, _MAX_STACK_LINES))
    for group in failure.groups:
        if others := [rank for rank in group.ranks if rank != failure.rank]:
            yield _field("others", f"{_ranks(others)} at\n{_stack(group.stack, 4) or '?'}")
    printed = failure.output
    if failure.stack and failure.cause not in ("hang", "signal"):  # its traceback is shown above
        printed = re.split(r"(?m)^.*Traceback \(most recent call last\):", printed)[0]
    shown = {line.strip() for line in f"{failure.stack}\n{failure.message}".split("\n")}
    if last_lines := [line for line in printed.split("\n") if line.strip() not in {"", *shown}]:
        yield _field("output", "\n".join(last_lines[-_MAX_OUTPUT_LINES:]))
    if failure.victims:
        yield _field("victims", f"{_ranks(failure.victims)} then failed for want of a peer")
    away = f", away from {', '.join(decision.exclude)}" if decision.exclude else ""
    yield _field("decision", f"{decision.action}: {decision.reason}{away}")


def _field(name: str, text: str) -> str:
    return f"{name:<10}{indent(text, ' ' * 10).lstrip(' ')}"


def _full_message(status: Status, failure: Failure) -> str:
    """Return the message, with the peak and the limit if the host's memory may have run out."""
    may_have_run_out = failure.is_out_of_host_memory or failure.signal == "SIGKILL"
    if not may_have_run_out or failure.code == "over_mem_limit":  # which names both already
        return failure.message
    config = status.run.config()
    mem = config.resources.mem
    asked = f"resources.mem={mem} a node" if mem else "resources.mem is unset"
    if mem and config.restart.max_mem:  # the job may have had more than that
        asked += " at first"
    peak = "" if failure.peak_mb is None else f"the rank's memory peaked at {failure.peak_mb} MB; "
    return f"{failure.message} ({peak}{asked})"


def _where(failure: Failure) -> str:
    parts = {"rank": failure.rank, "on": failure.host, "at step": failure.step}
    return " ".join(f"{word} {value}" for word, value in parts.items() if value is not None)


def _ranks(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:_MAX_RANKS]))
    if len(ranks) > _MAX_RANKS:
        listed += ", ..."
    return f"{output.counted(len(ranks), 'rank')} ({listed})"


def _first_lines(text: str, count: int) -> str:
    lines = text.split("\n")
    return text if len(lines) <= count else "\n".join([*lines[:count], "..."])


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def _stack(stack: str, max_lines: int) -> str:
    """Return the innermost calls, and the user's own last call even if libraries go far deeper."""
    frames = re.findall(r"(?m)^  (File .*(?:\n    (?![ ~^]*$).*)?)", stack)
    frames = [frame.replace("\n    ", "\n  ") for frame in frames]
    own = [i for i, frame in enumerate(frames) if not re.match(_LIBRARY_FRAME, frame)]
    kept = set(range(len(frames))[-max_lines // 2 :]) | set(own[-1:])
    return "\n".join(frames[i] for i in sorted(kept))
