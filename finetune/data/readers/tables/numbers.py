"""Parses a column of numbers that may be written with decimal points or with decimal commas."""

import math
import re

from finetune.data.readers.tables.parsed_labels import find_spreadsheet_errors
from finetune.data.readers.tables.table import Table
from finetune.errors import InputError

_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?(e[-+]?\d+)?")
_DIGIT_GROUP_SPACING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")  # as in 1 000 or 1'000
_FLOAT32_MAX = 3e38

_Parsed = dict[str, float | None]  # maps a distinct cell to its value, or to None if it cannot be parsed


def is_number(cell: str) -> bool:
    """Return whether a cell looks like a number, with either decimal mark."""
    return bool(_NUMBER.fullmatch(_normalize(cell)))


def parse_numbers(table: Table, column: int) -> list[float | None]:
    """Parse a column, with None for a missing value or a spreadsheet error.

    The whole column decides which mark is the decimal one. A column that leaves this open is refused.
    """
    cells = table.columns[column]
    errors = find_spreadsheet_errors(table, column)
    with_point: _Parsed = {}
    with_comma: _Parsed = {}
    for cell in dict.fromkeys(cells):
        text = _normalize(cell)
        if text not in _MISSING_VALUES and cell not in errors:
            with_point[cell] = _parse_number(text, decimal=".", thousands=",")
            with_comma[cell] = _parse_number(text, decimal=",", thousands=".")
    values = _choose_decimal_mark(table, column, with_point, with_comma)
    return [values.get(cell) for cell in cells]


def _choose_decimal_mark(
    table: Table,
    column: int,
    with_point: _Parsed,
    with_comma: _Parsed,
) -> _Parsed:
    """Return the right one of a column's two interpretations, or raise an error that names a cell."""

    def make_error(cell: str, explanation: str) -> InputError:
        row = table.columns[column].index(cell)
        where = table.describe_cell(row, column)
        return InputError(f"{where}, {explanation}")

    point_failures = _list_failures(with_point)
    comma_failures = _list_failures(with_comma)
    if point_failures and comma_failures:
        failures = min(point_failures, comma_failures, key=len)
        raise make_error(failures[0], "which is not a number like the others. Fix it, or leave the cell empty.")
    if point_failures:
        return with_comma
    if comma_failures:
        return with_point

    # Both marks fit. Semicolons between the cells are a sign of a locale that writes decimal commas.
    expects_decimal_comma = table.separator == ";"
    cells_with_commas = [cell for cell in with_comma if "," in cell]
    if cells_with_commas:
        if expects_decimal_comma:
            return with_comma
        raise make_error(
            cells_with_commas[0],
            "where the comma may mark decimals or thousands. Write decimals with a point, and thousands with no mark.",
        )
    if expects_decimal_comma:
        for cell, value in with_point.items():
            if value != with_comma[cell]:
                raise make_error(
                    cell,
                    "where the point may mark decimals or thousands. Save it with commas between the cells.",
                )
    return with_point


def _list_failures(parsed: _Parsed) -> list[str]:
    """Return the cells that could not be parsed."""
    return [cell for cell in parsed if parsed[cell] is None]


def _normalize(cell: str) -> str:
    """Remove the spacing between groups of digits, replace a Unicode minus sign, and convert to lower case."""
    text = _DIGIT_GROUP_SPACING.sub("", cell)
    return text.replace("\u2212", "-").lower()


def _parse_number(text: str, decimal: str, thousands: str) -> float | None:
    """Parse normalized text with the given marks. Return None if it is not a number that fits in a float32."""
    if not _NUMBER.fullmatch(text):
        return None
    integer_part, _, fraction = text.partition(decimal)
    if thousands in fraction:
        return None
    if thousands in integer_part:
        groups_of_three = rf"[-+]?[1-9]\d{{0,2}}(\{thousands}\d{{3}})+"
        if not re.fullmatch(groups_of_three, integer_part):
            return None
    text = text.replace(thousands, "")
    text = text.replace(decimal, ".")
    try:
        value = float(text)
    except ValueError:
        return None
    if not math.isfinite(value) or abs(value) >= _FLOAT32_MAX:
        return None
    return value
