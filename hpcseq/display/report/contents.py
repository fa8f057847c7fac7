"""What the page says, as plain values. It gets sent around, so logs and stacks stay out."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from hpcseq.console import escaped, warn_skipped
from hpcseq.errors import UsageError
from hpcseq.monitor import curves, overview, usage
from hpcseq.monitor.overview import Overview
from hpcseq.runs.records import Failure

_PAGE_POINTS = 100_000  # shared among all curves
_MIN_POINTS, _MAX_POINTS = 12, 800  # of one curve
_MAX_METRICS = 40
_MAX_MESSAGE = 200
_MAY_HOLD_SECRETS = ("cluster.env", "cluster.setup", "cluster.prefix", "cluster.sbatch.export")


def of(overviews: Sequence[Overview]) -> dict[str, Any]:
    now = time.time()
    counts = Counter(name for each in overviews for name in each.metrics)
    metrics = curves.loss_first(name for name, _ in counts.most_common())[:_MAX_METRICS]
    points = _PAGE_POINTS // max(1, sum(counts[name] for name in metrics))
    points = min(max(points, _MIN_POINTS), _MAX_POINTS)
    shown, usages, runs = [], [], []
    for each in overviews:
        try:
            used = usage.of(each.run, each.status.state, now)
            runs.append(_run(each, used, metrics, points))
        except (UsageError, OSError) as error:
            warn_skipped(each.run.id, error)
        else:
            shown.append(each)
            usages.append(used)
    names = list(dict.fromkeys(each.run.identity.name for each in shown))
    places = {each.run: place for place, each in enumerate(shown)}
    return {
        "title": ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3),
        "made": now,
        "keys": list(dict.fromkeys(key for each in shown for key in _public(each.differing))),
        "metrics": metrics,
        "metrics_left_out": len(counts) - len(metrics),
        "goodput": usage.goodput(usages),
        "gpu_hours": sum(used.gpu_hours for used in usages),
        "allocated_s": sum(used.allocated_s for used in usages),
        "failures": [
            {
                "cause": _first_line(group.cause),
                "common": list(_public(group.common).items()),
                "runs": [places[run] for run in group.runs],
            }
            for group in overview.failure_groups(shown)
        ],
        "warnings": [
            {"text": _first_line(group.first.text), "runs": [places[run] for run in group.runs]}
            for group in overview.warning_groups(shown)
        ],
        "runs": runs,
    }


def _run(each: Overview, used: usage.Usage, metrics: Sequence[str], points: int) -> dict[str, Any]:
    status, found = each.status, curves.read(each.run.metrics_file)
    return {
        "id": escaped(each.run.id),
        "name": each.run.identity.name,
        "state": status.state,
        "reason": _first_line(status.failure.message) if status.failure else status.waiting_for,
        "step": each.step,
        "restarts": each.restarts,
        "keys": _public(each.differing),
        "metrics": {name: _short(each.metrics[name]) for name in metrics if name in each.metrics},
        "goodput": _short(used.goodput),
        "gpu_hours": _short(used.gpu_hours),
        "allocated_s": _short(used.allocated_s),
        "curves": {name: _curve(found[name], points) for name in metrics if name in found},
        "attempts": [
            _attempt(span, status.vanished, span is used.spans[-1]) for span in used.spans
        ],
    }


def _curve(curve: curves.Curve, limit: int) -> dict[str, Any]:
    points = curves.downsample(curve.points, limit)
    drawn = {"x": [step for step, _ in points], "y": [_short(value, 5) for _, value in points]}
    return drawn if curve.broke_at is None else drawn | {"broke_at": curve.broke_at}


def _attempt(span: usage.Span, vanished: Failure | None, is_last: bool) -> dict[str, Any]:
    attempt = span.attempt
    told: dict[str, Any] = {
        "number": attempt.number,
        "started": round(attempt.started, 2),
        "ended": round(span.ended, 2),
        "from_step": attempt.from_step,
        "action": attempt.decision.action if attempt.decision else None,
    }
    if failure := attempt.failure or (vanished if is_last and not attempt.decision else None):
        where = {"rank": failure.rank, "host": failure.host, "step": failure.step}
        told["fault"] = {"cause": failure.cause, "message": _first_line(failure.message), **where}
    return told


def _public(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if not key.startswith(_MAY_HOLD_SECRETS)}


def _first_line(message: str) -> str:
    if message.startswith("cluster.setup"):  # the rest quotes the command
        return "cluster.setup failed"
    return message.partition("\n")[0][:_MAX_MESSAGE]


def _short(value: object, digits: int = 6) -> object:
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value
