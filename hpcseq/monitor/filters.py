"""Filtering and sorting runs by their metrics and keys."""

import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hpcseq.console import notice
from hpcseq.errors import UsageError, suggest
from hpcseq.monitor.overview import Overview

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Condition(NamedTuple):
    name: str
    sign: str
    value: str

    @classmethod
    def of(cls, text: str) -> "Condition":
        parts = re.fullmatch(r"\s*([^<>!=]+?)\s*(<=|>=|!=|==?|<|>)\s*(.*)", text, re.DOTALL)
        if not parts or (parts[2] in _ORDERINGS and _number(parts[3]) is None):
            raise UsageError(f"cannot read --where {text!r}; write it like seed=1 or 'loss<2'")
        return cls(*parts.groups())

    def holds(self, each: Overview) -> bool:
        found = _values(each).get(self.name)
        number, wanted = _number(found), _number(self.value)
        if compare := _ORDERINGS.get(self.sign):
            return number is not None and wanted is not None and compare(number, wanted)
        is_equal = _text(found) == self.value or (number is not None and number == wanted)
        return is_equal != (self.sign == "!=")


def matching(overviews: Sequence[Overview], conditions: Sequence[Condition]) -> list[Overview]:
    for condition in conditions:
        check_known(condition.name, overviews)
    return [each for each in overviews if all(condition.holds(each) for condition in conditions)]


def ordered(overviews: Sequence[Overview], name: str, reverse: bool) -> list[Overview]:
    """Runs that have no such value come last either way."""
    values = [(_values(each).get(name), each) for each in overviews]
    present = [(value, each) for value, each in values if value is not None]
    present.sort(key=lambda pair: (_number(pair[0]) or 0, _text(pair[0])), reverse=reverse)
    return [each for _, each in present] + [each for value, each in values if value is None]


def check_known(name: str, overviews: Sequence[Overview]) -> None:
    """While some run is live, a metric may yet appear."""
    if any(name in _values(each) for each in overviews) or not overviews:
        return
    known = {key for each in overviews for key in _values(each)}
    nearest = next((key for key in sorted(known) if key.endswith(f".{name}")), name)
    if nearest != name or not any(each.status.is_live for each in overviews):
        fix = suggest(nearest, known, "`hpcseq status --json` lists them")
        raise UsageError(f"no run has a metric or key {name!r}; {fix}")
    notice(f"no run has a metric or key {name!r} so far")


def _values(each: Overview) -> dict[str, Any]:
    own = {"state": each.status.state, "step": each.step, "restarts": each.restarts}
    return each.run.identity.keys | each.metrics | own


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None
