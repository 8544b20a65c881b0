"""Parses labels that are written as an indicator (0/1) column for every class."""

from collections.abc import Iterable

from finetune.config.data import TableSettings
from finetune.data.readers.tables.parsed_labels import (
    MIN_ROWS_FOR_OUTLIER,
    Labels,
    count_values,
    find_spreadsheet_errors,
    is_spreadsheet_error,
)
from finetune.data.readers.tables.table import Table
from finetune.errors import InputError
from finetune.tasks import MULTICLASS, MULTILABEL, Task
from finetune.utils.console import warn

TRUE_VALUES = {"1", "1.0", "1,0", "true", "yes", "x"}
FALSE_VALUES = {"0", "0.0", "0,0", "false", "no"}
# CelebA writes -1 for no. CheXpert writes it for uncertain, beside 0 for no.
_MINUS_ONES = {"-1", "-1.0", "-1,0"}
_VALID_VALUES = TRUE_VALUES | FALSE_VALUES | _MINUS_ONES
# What the values of `data.table.uncertain` and `data.table.empty` make of a cell. None leaves its row out.
_MEANINGS: dict[str | None, bool | None] = {"positive": True, "negative": False, "skip": None}


def has_false_value(cells: Iterable[str]) -> bool:
    """Return whether any of the cells is a spelling of no, such as 0 or false."""
    return any(cell.lower() in FALSE_VALUES for cell in cells)


def is_indicator(cells: list[str]) -> bool:
    """Return whether a column holds only yes, no and -1, in their usual spellings. Missing labels do not count."""
    has_values = False
    for cell in set(cells):
        if cell.lower() in _VALID_VALUES:
            has_values = True
        elif cell and not is_spreadsheet_error(cell):
            return False
    return has_values


def is_mostly_indicator(cells: list[str]) -> bool:
    """Return whether a column is an indicator, or would be but for one value that few of its cells have."""
    counts = count_values(cells)
    error_count = len(cells) - cells.count("") - counts.total()
    if 2 * error_count > len(cells):
        return False  # it is a failed lookup, and would leave most rows without labels
    invalid_values = [cell for cell in counts if cell.lower() not in _VALID_VALUES]
    if not invalid_values:
        return bool(counts)
    if len(invalid_values) > 1:
        return False
    # A number must be very rare, or the column is a grade such as 0 to 2.
    max_fraction = 0.01 if invalid_values[0].isdigit() else 0.5
    return counts[invalid_values[0]] < max_fraction * counts.total()


def may_mark_uncertainty(cells: list[str]) -> bool:
    """Return whether a column has 1, 0 and -1, as a finding in a medical table does."""
    values = {cell.lower() for cell in set(cells)}
    return is_indicator(cells) and all(values & spellings for spellings in (TRUE_VALUES, FALSE_VALUES, _MINUS_ONES))


def parse_indicator_columns(table: Table, columns: list[int], task: Task | None, settings: TableSettings) -> Labels:
    """Parse an indicator column for every class. One-hot rows are multi-class, unless the task says otherwise."""
    names = [table.get_name(column) for column in columns]
    description = table.quote_names(columns)
    meanings = _interpret_cells(table, columns, settings)

    def parse_row(row: tuple[str, ...]) -> tuple[str, ...] | None:
        marks = [meanings[cell] for cell in row]
        if None in marks:
            return None
        return tuple(name for name, is_present in zip(names, marks, strict=True) if is_present)

    rows = list(zip(*(table.columns[column] for column in columns), strict=True))
    label_by_row = {row: parse_row(row) for row in set(rows)}
    labels = [label_by_row[row] for row in rows]
    skips_empty_cells = "" in meanings and meanings[""] is None
    if skips_empty_cells and settings.empty is None:
        _report_rows_with_gaps(rows)

    if task is None:
        task = _infer_task(table, labels, len(columns))
    if not task.is_single_label:
        return Labels(MULTILABEL, labels, names, description)
    return Labels(MULTICLASS, _to_single_names(table, labels), None, description)


def _infer_task(table: Table, labels: list[tuple[str, ...] | None], class_count: int) -> Task:
    """Return multi-class if the rows are one-hot, and otherwise multi-label. A single row does not decide it."""
    if class_count == 1:
        return MULTILABEL
    is_not_one_hot = [label is not None and len(label) != 1 for label in labels]
    if not any(is_not_one_hot):
        return MULTICLASS
    if sum(is_not_one_hot) > 1 or table.row_count < MIN_ROWS_FOR_OUTLIER:
        return MULTILABEL

    row = is_not_one_hot.index(True)
    line_number = table.line_numbers[row]
    advice = "If an image can have any number of classes, set data.task: multilabel."
    if labels[row]:
        raise InputError(f"line {line_number} has several labels, and no other row has.\n{advice} Otherwise fix it.")
    warn(f"Line {line_number} is the only one without a label, so it is skipped. {advice}")
    return MULTICLASS


def _to_single_names(table: Table, labels: list[tuple[str, ...] | None]) -> list[str | None]:
    """Return the one class of every row, or None if it has none. Refuse a row that has several."""
    names = []
    for line_number, label in zip(table.line_numbers, labels, strict=True):
        if label and len(label) > 1:
            raise InputError(f"line {line_number} has several labels. Set data.task: multilabel.")
        names.append(label[0] if label else None)
    return names


def _interpret_cells(table: Table, columns: list[int], settings: TableSettings) -> dict[str, bool | None]:
    """Return what every distinct cell says: that the class is present, that it is absent, or None for unknown."""
    errors: set[str] = set()
    for column in columns:
        errors |= find_spreadsheet_errors(table, column)
    cells_by_column = {column: set(table.columns[column]) - errors for column in columns}
    for column, cells in cells_by_column.items():
        _check_cells_are_valid(table, column, cells)
    all_cells: set[str] = set().union(*cells_by_column.values())
    if settings.uncertain is None:
        _check_minus_one_means_no(table, cells_by_column, all_cells)

    meanings: dict[str, bool | None] = dict.fromkeys(errors)
    for cell in all_cells - {""}:
        meanings[cell] = cell.lower() in TRUE_VALUES
        if cell in _MINUS_ONES and settings.uncertain:
            meanings[cell] = _MEANINGS[settings.uncertain]
    if "" in all_cells:
        if settings.uncertain and not settings.empty:
            raise InputError("some cells are empty. Set data.table.empty to negative, or to skip for their rows.")
        # By default, empty cells mean 0 if the table contains no explicit 0s. Otherwise they are missing labels.
        default = None if False in meanings.values() else False
        meanings[""] = _MEANINGS.get(settings.empty, default)
    return meanings


def _check_cells_are_valid(table: Table, column: int, cells: set[str]) -> None:
    """Refuse a column if any of its distinct `cells` is not yes, no, -1 or empty."""
    invalid = {cell for cell in cells if cell and cell.lower() not in _VALID_VALUES}
    if invalid:
        row = next(row for row, cell in enumerate(table.columns[column]) if cell in invalid)
        raise InputError(
            f"{table.describe_cell(row, column)}, where 0 or 1 is expected.\n"
            "For numbers to predict, set data.task: regression."
        )


def _check_minus_one_means_no(table: Table, cells_by_column: dict[int, set[str]], all_cells: set[str]) -> None:
    """Refuse -1 if the table has another way to say no, so that it may well mean uncertain."""
    # A few gaps do not make a table of 1 and -1 ambiguous. In a medical table, most cells are empty.
    cell_count = table.row_count * len(cells_by_column)
    empty_count = sum(table.columns[column].count("") for column in cells_by_column)
    leaves_cells_empty = empty_count > cell_count / 10 or (empty_count and has_false_value(all_cells))
    for column, cells in cells_by_column.items():
        minus_ones = cells & _MINUS_ONES
        if minus_ones and (has_false_value(cells) or leaves_cells_empty):
            row = table.columns[column].index(min(minus_ones))
            raise InputError(
                f"{table.describe_cell(row, column)}, which may mean uncertain, or no.\n"
                "Set data.table.uncertain to negative, positive or skip, and for empty cells, data.table.empty to "
                "negative or skip."
            )


def _report_rows_with_gaps(rows: list[tuple[str, ...]]) -> None:
    """Warn of the rows that an empty cell leaves out, and refuse the table if that is all of them."""
    # A row with no marks at all is just unlabelled.
    gap_count = sum("" in row and any(row) for row in rows)
    advice = "If an empty cell means no, set data.table.empty: negative."
    if gap_count == len(rows):
        raise InputError(f"every row has an empty cell beside its 0s and 1s, so no label is complete.\n{advice}")
    if gap_count:
        warn(f"{gap_count:,} rows have an empty cell beside their 0s and 1s, and are skipped. {advice}")
