"""Parses labels that are written as an indicator (0/1) column for every class."""

from collections import Counter

from finetune.config.data import TableSettings
from finetune.data.readers.tables.detection import Table
from finetune.data.readers.tables.parsed_labels import Labels, find_spreadsheet_errors
from finetune.errors import InputError, join_names
from finetune.tasks import MULTICLASS, MULTILABEL, Task
from finetune.utils.console import warn

TRUE_VALUES = {"1", "1.0", "1,0", "true", "yes", "x"}
FALSE_VALUES = {"0", "0.0", "0,0", "false", "no"}
# CelebA writes -1 for no. CheXpert writes it for uncertain, beside 0 for no.
_MINUS_ONES = {"-1", "-1.0", "-1,0"}
_VALID_VALUES = TRUE_VALUES | FALSE_VALUES | _MINUS_ONES
_MEANINGS: dict[str | None, bool | None] = {"positive": True, "negative": False, "skip": None}
_MIN_ROWS_FOR_ODD_ONE = 20


def is_indicator(cells: list[str]) -> bool:
    """Return whether a column holds only yes, no and -1, in any of their usual spellings."""
    values = {cell.lower() for cell in set(cells) if cell}
    return bool(values) and values <= _VALID_VALUES


def is_nearly_indicator(cells: list[str]) -> bool:
    """Return whether a column would be an indicator but for one value, which few of its cells have."""
    counts = Counter(filter(None, cells))
    invalid_values = [cell for cell in counts if cell.lower() not in _VALID_VALUES]
    if len(invalid_values) != 1:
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
    description = join_names(map(table.quote_name, columns), 8)
    meanings = _interpret_cells(table, columns, settings)

    def parse_row(row: tuple[str, ...]) -> tuple[str, ...] | None:
        marks = [meanings[cell] for cell in row]
        if None in marks:
            return None
        return tuple(name for name, is_present in zip(names, marks, strict=True) if is_present)

    rows = list(zip(*(table.columns[column] for column in columns), strict=True))
    label_by_row = {row: parse_row(row) for row in set(rows)}
    labels = [label_by_row[row] for row in rows]
    if settings.empty is None and meanings.get("", False) is None:
        _report_rows_with_gaps(rows)

    is_not_one_hot = [label is not None and len(label) != 1 for label in labels]
    if task is None:
        task = MULTILABEL if any(is_not_one_hot) or len(columns) == 1 else MULTICLASS
        if sum(is_not_one_hot) == 1 and len(columns) > 1 and len(rows) >= _MIN_ROWS_FOR_ODD_ONE:
            odd_row = is_not_one_hot.index(True)
            _report_odd_row(table.line_numbers[odd_row], is_empty=not labels[odd_row])
            task = MULTICLASS
    if not task.is_single_label:
        return Labels(MULTILABEL, labels, names, description)

    values = []
    for line_number, label in zip(table.line_numbers, labels, strict=True):
        if label and len(label) > 1:
            raise InputError(f"line {line_number} has several labels. Set data.task: multilabel.")
        values.append(label[0] if label else None)
    return Labels(MULTICLASS, values, None, description)


def _report_odd_row(line_number: int, is_empty: bool) -> None:
    """Keep the only row that is not one-hot from deciding the task."""
    advice = "If an image can have any number of classes, set data.task: multilabel."
    if not is_empty:
        raise InputError(f"line {line_number} has several labels, and no other row has.\n{advice} Otherwise fix it.")
    warn(f"Line {line_number} is the only one without a label, so it is skipped. {advice}")


def _interpret_cells(table: Table, columns: list[int], settings: TableSettings) -> dict[str, bool | None]:
    """Return what every distinct cell says: that the class is present, that it is absent, or None for unknown."""
    errors: set[str] = set().union(*(find_spreadsheet_errors(table, column) for column in columns))
    cells_by_column = {column: set(table.columns[column]) - errors for column in columns}
    for column, cells in cells_by_column.items():
        invalid = {cell for cell in cells if cell and cell.lower() not in _VALID_VALUES}
        if invalid:
            row = next(row for row, cell in enumerate(table.columns[column]) if cell in invalid)
            raise InputError(
                f"{table.describe_cell(row, column)}, where 0 or 1 is expected.\n"
                "For numbers to predict, set data.task: regression."
            )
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


def _check_minus_one_means_no(table: Table, cells_by_column: dict[int, set[str]], all_cells: set[str]) -> None:
    """Refuse -1 if the table has another way to say no, so that it may well mean uncertain."""

    def has_zeros(cells: set[str]) -> bool:
        return any(cell.lower() in FALSE_VALUES for cell in cells)

    # A few gaps do not make a table of 1 and -1 ambiguous. In a medical table, most cells are empty.
    cell_count = table.row_count * len(cells_by_column)
    empty_count = sum(table.columns[column].count("") for column in cells_by_column)
    leaves_cells_empty = empty_count > cell_count / 10 or (empty_count and has_zeros(all_cells))
    for column, cells in cells_by_column.items():
        minus_ones = cells & _MINUS_ONES
        if minus_ones and (has_zeros(cells) or leaves_cells_empty):
            row = table.columns[column].index(min(minus_ones))
            raise InputError(
                f"{table.describe_cell(row, column)}, which may mean uncertain, or no.\n"
                "Set data.table.uncertain to negative, positive or skip, and for empty cells, data.table.empty to "
                "negative or skip."
            )


def _report_rows_with_gaps(rows: list[tuple[str, ...]]) -> None:
    """Name the setting that would keep the rows with an empty cell. A row with no marks at all is just unlabelled."""
    gap_count = sum("" in row and any(row) for row in rows)
    advice = "If an empty cell means no, set data.table.empty: negative."
    if gap_count == len(rows):
        raise InputError(f"every row has an empty cell beside its 0s and 1s, so no label is complete.\n{advice}")
    if gap_count:
        warn(f"{gap_count:,} rows have an empty cell beside their 0s and 1s, and are skipped. {advice}")
