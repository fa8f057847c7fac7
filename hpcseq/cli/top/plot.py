"""Drawing a curve in braille, whose characters have two by four dots each."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from rich.text import Text

from hpcseq.monitor.curves import Point, downsample

_BLANK = 0x2800
_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # by row and column
_Dot = tuple[int, int]  # across, and down


def draw(points: Sequence[Point], width: int, height: int, is_log: bool = False) -> Text:
    """Return the curve with its axes, in at most `width` by `height` characters."""
    if is_log:
        points = [(step, math.log10(value)) for step, value in points if value > 0]
    if not points:
        return Text("no positive value" if is_log else "no finite value", "dim")
    if height < 3 or width < 24:
        return Text("", "dim")
    points, rows = downsample(points, 4 * width), height - 1
    first, last = min(points)[0], max(points)[0]
    low, high = min(value for _, value in points), max(value for _, value in points)
    labels = _value_labels(low, high, rows, is_log)
    margin = max(map(len, labels))
    columns = width - margin - 1
    dots = [
        (
            round((2 * columns - 1) * _fraction(step, first, last)),
            round((4 * rows - 1) * (1 - _fraction(value, low, high))),
        )
        for step, value in points
    ]
    cells = [[0] * columns for _ in range(rows)]
    for x, y in _joined(dots):
        cells[y // 4][x // 2] |= _BITS[y % 4][x % 2]
    text = Text(no_wrap=True)
    for label, row in zip(labels, cells, strict=True):
        text.append(f"{label:>{margin}}{'┤' if label else '│'}", "dim")
        text.append("".join(chr(_BLANK + bits) if bits else " " for bits in row) + "\n", "cyan")
    return text.append(f"{'step'[:margin]:>{margin}} {_step_labels(first, last, columns)}", "dim")


def _fraction(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def _joined(dots: Sequence[_Dot]) -> Iterator[_Dot]:
    """Yield the dots, and those on the straight lines between them."""
    yield dots[0]
    for (x, y), (next_x, next_y) in pairwise(dots):
        count = max(abs(next_x - x), abs(next_y - y))
        for i in range(1, count + 1):
            yield x + round((next_x - x) * i / count), y + round((next_y - y) * i / count)


def _value_labels(low: float, high: float, rows: int, is_log: bool) -> list[str]:
    """Return a label for each row, from the top. Most are empty."""
    labels = [""] * rows
    gaps = max(1, (rows - 1) // 3)
    spread = {round(i * (rows - 1) / gaps) for i in range(gaps + 1)}
    labelled = spread if high > low else {rows // 2}
    for row in labelled:
        value = low + (high - low) * (1 - row / (rows - 1))
        labels[row] = f"{10**value if is_log else value:.4g}".rjust(4)
    return labels


def _step_labels(first: int, last: int, columns: int) -> str:
    if first == last:
        return f"{first:,}".center(columns)
    left, right = f"{first:,}", f"{last:,}"
    middle = f"{(first + last) // 2:,}" if last - first > 10 and columns > 40 else ""
    line = middle.center(columns)
    return left + line[len(left) : -len(right)] + right
