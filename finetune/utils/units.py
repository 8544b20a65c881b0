"""Durations and sizes as people write them."""

import re

from finetune.errors import InputError

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_NUMBER = r"(\d+(?:\.\d+)?)"


def parse_seconds(value: str | float, key: str) -> float:
    """Read `90`, `90s`, `10m` or `1h30m`."""
    text = str(value).lower().replace(" ", "")
    if re.fullmatch(_NUMBER, text):
        text += "s"
    part = rf"{_NUMBER}(min|[smhd])"
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))
    if not re.fullmatch(f"({part})+", text) or not seconds:
        raise InputError(f"{key}: {value!r} is not a duration. Write it like 90s, 10m or 1h30m.")
    return seconds


def parse_bytes(value: str | int, key: str) -> int:
    """Read `500MB`, `20GB` or a number of bytes."""
    match = re.fullmatch(rf"{_NUMBER}([kmgt]?b)?", str(value).lower().replace(" ", ""))
    if not match:
        raise InputError(f"{key}: {value!r} is not a size. Write it like 500MB or 20GB.")
    return int(float(match[1]) * _BYTES[match[2] or ""])


def format_bytes(count: float) -> str:
    """Show a size to three digits. It is rounded first, as that can carry it into the next unit."""
    rounded = float(f"{count:.3g}")
    unit = next((name for name in ("tb", "gb", "mb", "kb") if rounded >= _BYTES[name]), "b")
    return f"{rounded / _BYTES[unit]:,g} {unit.upper()}"


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
