"""Parsing and formatting durations, sizes and other numbers."""

import math
import re

from finetune.errors import InputError

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES_PER_UNIT = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_NUMBER = r"(\d+(?:\.\d+)?)"
_DURATION_PART = rf"{_NUMBER}(min|[smhd])"
_SIZE = rf"{_NUMBER}([kmgt]?b)?"
_FLOAT64_DIGITS = 15


def parse_seconds(value: str | float, key: str) -> float:
    """Parse a duration such as `90`, `90s`, `10m` or `1h30m`. `key` names the setting in an error."""
    text = _normalize(value)
    if re.fullmatch(_NUMBER, text):
        text += "s"
    parts = re.findall(_DURATION_PART, text)
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    is_well_formed = re.fullmatch(f"({_DURATION_PART})+", text)
    if not is_well_formed or seconds == 0:
        raise InputError(f"{key}: {value!r} is not a duration. Write it like 90s, 10m or 1h30m.")
    return seconds


def parse_bytes(value: str | int, key: str) -> int:
    """Parse a size such as `500MB`, `20GB` or a number of bytes. `key` names the setting in an error."""
    match = re.fullmatch(_SIZE, _normalize(value))
    if not match:
        raise InputError(f"{key}: {value!r} is not a size. Write it like 500MB or 20GB.")
    number, unit = match.groups(default="b")
    return int(float(number) * _BYTES_PER_UNIT[unit])


def _normalize(value: str | float) -> str:
    return str(value).lower().replace(" ", "")


def format_bytes(count: float) -> str:
    """Format a size to three significant digits."""
    rounded = float(f"{count:.3g}")  # rounding comes first, as it can carry the size into the next unit
    for unit in ("tb", "gb", "mb", "kb"):
        unit_bytes = _BYTES_PER_UNIT[unit]
        if rounded >= unit_bytes:
            return f"{rounded / unit_bytes:,g} {unit.upper()}"
    return f"{rounded:,g} B"


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, whose plural adds an s."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_number(value: float, spread: float) -> str:
    """Format a number to four significant digits, and one more for each power of ten by which it exceeds `spread`.

    `spread` is the range of the numbers that it is shown among, whose leading digits are then all the same.
    """
    digits = 4
    if 0 < spread < abs(value) < math.inf:
        digits += int(math.log10(abs(value) / spread))
    return f"{value:.{min(digits, _FLOAT64_DIGITS)}g}"


def format_seconds(seconds: float) -> str:
    """Format a duration in at most two units, such as `3 min 20 s`."""
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        hours, minutes = divmod(minutes, 60)
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"


def name_metric(metric: str) -> str:
    """Turn a metric's key in `summary.json` into words."""
    return "R²" if metric == "r2" else metric.replace("_f1", "_F1").replace("_", " ")


def format_metric(metric: str, value: float) -> str:
    """Format an accuracy as a percentage, and any other metric to three decimals."""
    return format(value, ".1%" if "accuracy" in metric else ".3f")


def format_difference(metric: str, value: float, unit: str = " points") -> str:
    """Format a difference between two values of a metric, with its sign. `unit` follows that of an accuracy."""
    return f"{100 * value:+z.1f}{unit}" if "accuracy" in metric else f"{value:+z.3f}"
