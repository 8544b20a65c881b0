"""The geometry of the page's charts. The template draws them, and so escapes their text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 460, 240, 46, 14, 448, 204

Point = tuple[float, float]


@dataclass
class Chart:
    """All positions are in the picture's own units."""

    title: str
    x_title: str
    series: dict[str, list[Point]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str]] = field(default_factory=list)
    diagonal: tuple[Point, Point] | None = None  # with one, the points are dots and not a line


def chart(
    title: str,
    x_title: str,
    series: Mapping[str, Sequence[Point]],
    *,
    marks: Mapping[float, str] | None = None,
    percent: str = "",
    scatter: bool = False,
) -> Chart | None:
    """`percent` names the axes, x and y, that hold shares. None if there is nothing to draw."""
    series = {name: kept for name, points in series.items() if (kept := [p for p in points if math.isfinite(p[1])])}
    if not series:
        return None
    xs, ys = ([float(point[axis]) for points in series.values() for point in points] for axis in (0, 1))
    x_ticks = _ticks(xs + ys if scatter else xs, whole=x_title == "epoch")
    y_ticks = x_ticks if scatter else _ticks(ys, top=1 if "y" in percent else math.inf)

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (value - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    def shown(value: float, axis: str) -> str:
        if axis == "x" and x_title == "epoch" and value < 0:
            return "start" if value == -1 else ""
        return f"{round(100 * value, 6):g}%" if axis in percent else f"{value:.4g}"

    return Chart(
        title,
        x_title,
        {name: [(x(float(a)), y(float(b))) for a, b in points] for name, points in series.items()},
        [(x(tick), shown(tick, "x")) for tick in x_ticks],
        [(y(tick), shown(tick, "y")) for tick in y_ticks],
        [(x(at), text) for at, text in (marks or {}).items() if x_ticks[0] <= at <= x_ticks[-1]],
        ((LEFT, BOTTOM), (RIGHT, TOP)) if scatter else None,
    )


def _ticks(values: Sequence[float], whole: bool = False, top: float = math.inf) -> list[float]:
    """Round numbers that span the values. A flat curve gets some room, so that noise does not look like change."""
    low, high = min(values), max(values)
    room = max(0.0, (1 if whole else 0.05 * max(abs(high), 1e-3)) - (high - low)) / 2
    low, high = (low, high + 2 * room) if whole else (low - room, min(top, high + room))
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(each * unit for each in (1, 2, 5, 10) if (high - low) / (each * unit) <= 6)
    step = max(step, 1) if whole else step
    return [at * step for at in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
