"""A column of numbers, with decimal points or decimal commas."""

import math
import re

from finetune.data.readers.tables.layout import Table
from finetune.errors import InputError

_GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?(e[-+]?\d+)?")
_LARGEST = 3e38  # of a float32


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(_bare(cell)))


def numbers(table: Table, column: int) -> list[float | None]:
    """None for a gap. The whole column decides which mark is the decimal one, and a column that cannot is refused."""
    cells = table.cells[column]
    written = {cell: bare for cell in dict.fromkeys(cells) if (bare := _bare(cell)) not in _GAPS}

    def refused(cell: str, why: str) -> InputError:
        return InputError(f"line {table.lines[cells.index(cell)]} has {cell!r} in {table.title(column)}, {why}")

    by_point, by_comma = ({cell: _read(bare, *marks) for cell, bare in written.items()} for marks in (".,", ",."))
    fits_point, fits_comma = (None not in each.values() for each in (by_point, by_comma))
    if not fits_point and not fits_comma:
        nearer = min(by_point, by_comma, key=lambda each: sum(value is None for value in each.values()))
        cell = next(cell for cell, value in nearer.items() if value is None)
        raise refused(cell, "which is not a number like the others. Mend it, or leave the cell empty.")
    with_comma = next((cell for cell in written if "," in cell), None)
    if fits_point and fits_comma and with_comma and table.separator != ";":
        raise refused(
            with_comma, "where the comma may mark decimals or thousands. Write it with a point, or with none."
        )
    if fits_point and fits_comma and not with_comma and table.separator == ";" and by_point != by_comma:
        cell = next(cell for cell in written if by_point[cell] != by_comma[cell])
        raise refused(cell, "where the point may mark decimals or thousands. Save it with commas between the cells.")
    values = by_comma if fits_comma and (with_comma or not fits_point) else by_point
    return [values.get(cell) for cell in cells]


def _bare(cell: str) -> str:
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})", "", cell).replace("\u2212", "-").lower()


def _read(text: str, decimal: str, thousands: str) -> float | None:
    whole, mark, rest = text.partition(decimal)
    is_grouped = re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(\{thousands}\d{{3}})+", whole)
    if not _NUMBER.fullmatch(text) or thousands in rest or (thousands in whole and not is_grouped):
        return None
    try:
        value = float(whole.replace(thousands, "") + ("." if mark else "") + rest)
    except ValueError:
        return None
    return value if math.isfinite(value) and abs(value) < _LARGEST else None
