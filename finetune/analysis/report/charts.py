"""Lays out the report's SVG charts. The template draws them, so that it escapes their text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

# The size of a chart, and the edges of its plot area, in SVG units.
WIDTH = 460
HEIGHT = 240
LEFT = 46
TOP = 14
RIGHT = 448
BOTTOM = 204

_MAX_TICK_INTERVALS = 6
_INITIAL_EPOCH = -1  # the row of `metrics.csv` that scores the model before training

Point = tuple[float, float]
Label = tuple[float, str]  # a position along an axis, and the text to put there
Unit = Literal["number", "fraction", "epoch"]


@dataclass
class Chart:
    """A chart that is ready to draw. All positions are in SVG units.

    Attributes:
        marks: Vertical lines, with their captions.
        diagonal: The line y = x. Only a scatter plot has one, and its points are not joined.
    """

    title: str
    x_title: str
    series: dict[str, list[Point]]
    x_ticks: list[Label]
    y_ticks: list[Label]
    marks: list[Label]
    diagonal: tuple[Point, Point] | None


def build_chart(
    title: str,
    x_title: str,
    series: Mapping[str, Sequence[Point]],
    *,
    x_unit: Unit = "number",
    y_unit: Unit = "number",
    marks: Mapping[float, str] | None = None,
    scatter: bool = False,
) -> Chart | None:
    """Lay out a line chart, or a scatter plot whose axes have the same range. Return None if there are no points."""
    series = _drop_non_finite(series)
    if not series:
        return None
    x_values = []
    y_values = []
    for points in series.values():
        for x, y in points:
            x_values.append(x)
            y_values.append(y)

    if scatter:
        x_ticks = _choose_ticks(x_values + y_values)
        y_ticks = x_ticks
    else:
        x_ticks = _choose_ticks(x_values, integers=x_unit == "epoch")
        y_ticks = _choose_ticks(y_values, limit=1 if y_unit == "fraction" else math.inf)
    x_axis = _Axis(x_ticks, x_unit, start=LEFT, end=RIGHT)
    y_axis = _Axis(y_ticks, y_unit, start=BOTTOM, end=TOP)

    placed_series = {}
    for name, points in series.items():
        placed_series[name] = [(x_axis.place(x), y_axis.place(y)) for x, y in points]
    placed_marks = []
    for x, caption in (marks or {}).items():
        if x_ticks[0] <= x <= x_ticks[-1]:
            placed_marks.append((x_axis.place(x), caption))
    return Chart(
        title=title,
        x_title=x_title,
        series=placed_series,
        x_ticks=x_axis.label_ticks(),
        y_ticks=y_axis.label_ticks(),
        marks=placed_marks,
        diagonal=((LEFT, BOTTOM), (RIGHT, TOP)) if scatter else None,
    )


@dataclass
class _Axis:
    """Maps the values from the first tick to the last onto the SVG positions from `start` to `end`."""

    ticks: list[float]
    unit: Unit
    start: int
    end: int

    def place(self, value: float) -> float:
        """Return a value's SVG position."""
        low = self.ticks[0]
        high = self.ticks[-1]
        length = self.end - self.start
        return round(self.start + length * (value - low) / (high - low), 1)

    def label_ticks(self) -> list[Label]:
        """Return each tick's position and text."""
        return [(self.place(tick), self._format(tick)) for tick in self.ticks]

    def _format(self, value: float) -> str:
        if self.unit == "fraction":
            return f"{round(100 * value, 6):g}%"
        if self.unit == "epoch" and value < 0:
            return "start" if value == _INITIAL_EPOCH else ""
        return f"{value:.4g}"


def _drop_non_finite(series: Mapping[str, Sequence[Point]]) -> dict[str, list[Point]]:
    """Leave out the points that cannot be drawn, such as a loss of NaN, and any series that is then empty."""
    drawable = {}
    for name, points in series.items():
        finite = []
        for x, y in points:
            if math.isfinite(y):
                finite.append((float(x), float(y)))
        if finite:
            drawable[name] = finite
    return drawable


def _choose_ticks(values: Sequence[float], integers: bool = False, limit: float = math.inf) -> list[float]:
    """Return evenly spaced round numbers that span the values. Padding never takes the range above `limit`."""
    low = min(values)
    high = max(values)
    # A flat curve is padded, so that noise does not look like change.
    if integers:
        high = max(high, low + 1)
    else:
        min_range = 0.05 * max(abs(high), 1e-3)
        padding = max(0.0, min_range - (high - low)) / 2
        low -= padding
        high = min(limit, high + padding)

    step = _choose_step(high - low)
    if integers:
        step = max(step, 1)
    first = math.floor(low / step + 1e-9)
    last = math.ceil(high / step - 1e-9)
    return [index * step for index in range(first, last + 1)]


def _choose_step(value_range: float) -> float:
    """Return the smallest step of 1, 2 or 5 times a power of ten that covers the range with few enough ticks."""
    power_of_ten = 10.0 ** math.floor(math.log10(value_range / 5))
    for multiple in (1, 2, 5):
        step = multiple * power_of_ten
        if value_range / step <= _MAX_TICK_INTERVALS:
            return step
    return 10 * power_of_ten
