"""Finds the columns of a table that hold the labels, infers the task from them, and parses every row's label.

Labels come in three forms: one column of class names or lists of names, an indicator (0/1) column for every class,
or a column of numbers for every regression target.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from finetune.config.data import TableSettings
from finetune.data.listing import folded
from finetune.data.readers.tables.detection import Table
from finetune.data.readers.tables.formats import to_text
from finetune.data.readers.tables.numbers import is_number, parse_numbers
from finetune.errors import InputError, join_names
from finetune.tasks import MULTICLASS, MULTILABEL, REGRESSION, Task
from finetune.utils.console import warn

_LABEL_COLUMN_NAME = re.compile(r"(label|class|classe|category|categorie|tag|target)s?([_.-]?(name|id)s?)?")
_TRUE_VALUES = {"1", "1.0", "1,0", "true", "yes", "x"}
_FALSE_VALUES = {"0", "0.0", "0,0", "false", "no"}
_BOOLEAN_VALUES = _TRUE_VALUES | _FALSE_VALUES
_HTML_ENTITY = re.compile(r"&#?\w+;")  # as in R&amp;D, whose semicolon separates nothing
_MIN_ROWS_TO_DETECT_IDS = 10


@dataclass
class Labels:
    """The labels of a table.

    Attributes:
        task: The task that the labels are for.
        values: Every row's label, or None where it is missing.
        columns: The names of the classes or targets, if there is a column for every one.
        description: Where the labels came from, for a message.
    """

    task: Task
    values: list[Any]
    columns: list[str] | None
    description: str


def read_labels(
    table: Table,
    settings: TableSettings,
    task: Task | None,
    reserved: Collection[int | None],
) -> Labels:
    """Find and parse a table's labels.

    If `task` is None, the labels decide between multi-class and multi-label. The `reserved` columns have other uses,
    so they are never detected as labels.
    """
    columns = _select_label_columns(table, settings, task, reserved)
    labels = _parse_label_columns(table, columns, settings, task)
    if task is not None:
        labels.task = task  # it may be another task than the built-in one with this kind of label
    return labels


def _parse_label_columns(table: Table, columns: list[int], settings: TableSettings, task: Task | None) -> Labels:
    first_cells = table.columns[columns[0]]
    has_several_columns = len(columns) > 1
    if _is_regression(task):
        labels = _parse_target_columns(table, columns)
    elif has_several_columns or (_is_multilabel(task) and _is_indicator(first_cells)):
        labels = _parse_indicator_columns(table, columns, task)
    else:
        return _parse_name_column(table, columns[0], task, settings.delimiter)
    if settings.delimiter:
        raise InputError(
            f"data.table.delimiter splits one column of class names, but the labels are {labels.description}."
        )
    return labels


def _is_regression(task: Task | None) -> bool:
    return task is not None and not task.is_classification


def _is_multiclass(task: Task | None) -> bool:
    return task is not None and task.is_single_label


def _is_multilabel(task: Task | None) -> bool:
    return task is not None and task.is_classification and not task.is_single_label


def _quote_names(table: Table, columns: list[int]) -> str:
    return join_names(map(table.quote_name, columns), 8)


def _select_label_columns(
    table: Table,
    settings: TableSettings,
    task: Task | None,
    reserved: Collection[int | None],
) -> list[int]:
    """Return the columns that `data.table.label` gives, or detect them if it is not set."""
    if settings.label is None:
        columns = _detect_label_columns(table, task, reserved)
    elif isinstance(settings.label, list):
        columns = [table.find_column(wanted, "label") for wanted in settings.label]
    else:
        columns = [table.find_column(settings.label, "label")]
    distinct_names = {table.get_name(column) for column in columns}
    has_repeats = len(distinct_names) < len(columns)
    if not columns or has_repeats or table.path_column in columns:
        raise InputError(
            f"data.table.label must be different columns, and not that of the files.\n{table.describe_columns()}"
        )
    return columns


def _detect_label_columns(
    table: Table,
    task: Task | None,
    reserved: Collection[int | None],
) -> list[int]:
    """Detect the label columns by their names and contents. Raise an error if that is ambiguous."""
    columns = _list_possible_label_columns(table, task, reserved)
    named_like_labels = [column for column in columns if _has_label_name(table, column)]

    indicators = []
    if not _is_regression(task):
        for column in columns:
            cells = table.columns[column]
            # A column with a few invalid cells still counts, so that parsing it reports them.
            if _is_indicator(cells) or _is_nearly_indicator(cells):
                indicators.append(column)
    has_several_indicators = len(indicators) > 1
    has_only_indicators = indicators == columns
    if has_several_indicators and (has_only_indicators or _is_multilabel(task)):
        # An indicator that happens to be called `label` is only one of the classes.
        named_like_labels = [column for column in named_like_labels if column not in indicators]
        if not named_like_labels:
            return indicators

    if len(named_like_labels) == 1:
        return named_like_labels
    if len(columns) == 1:
        return columns
    hint = ""
    if has_several_indicators:
        names = [table.names[column] or column for column in indicators]
        hint = f", such as the 0/1 columns {json.dumps(names, ensure_ascii=False)}"
    raise InputError(
        "it is not clear which column holds the labels. "
        f"Set data.table.label to a column, or to a list of them{hint}.\n{table.describe_columns()}"
    )


def _list_possible_label_columns(
    table: Table,
    task: Task | None,
    reserved: Collection[int | None],
) -> list[int]:
    """Rule out the columns that are reserved or empty, that number the rows, or whose cells do not suit the task."""
    columns = []
    for column, cells in enumerate(table.columns):
        if column not in reserved and any(cells):
            columns.append(column)

    # In a table with a header, a first column without a name holds row numbers.
    has_header = any(table.names)
    is_first_unnamed = table.names[0] in ("", "Unnamed: 0")
    if has_header and is_first_unnamed and len(columns) > 1:
        columns = [column for column in columns if column != 0]

    def suits_task(column: int) -> bool:
        cells = table.columns[column]
        if _is_regression(task):
            return _has_label_name(table, column) or _holds_for_most(is_number, cells)
        if table.row_count < _MIN_ROWS_TO_DETECT_IDS:
            return True
        # A column in which every row differs holds ids.
        return len(set(cells)) < table.row_count

    suitable = [column for column in columns if suits_task(column)]
    return suitable or columns


def _has_label_name(table: Table, column: int) -> bool:
    """Return whether a column has a common name for labels, such as `class` or `tags`."""
    name = folded(table.names[column])
    return bool(_LABEL_COLUMN_NAME.fullmatch(name))


def _is_indicator(cells: list[str]) -> bool:
    """Return whether a column holds only yes and no, in any of their usual spellings."""
    values = {cell.lower() for cell in set(cells) if cell}
    if not values:
        return False
    return values <= _BOOLEAN_VALUES or values == {"1", "-1"}


def _is_invalid_indicator(cell: str) -> bool:
    return bool(cell) and cell.lower() not in _BOOLEAN_VALUES


def _is_nearly_indicator(cells: list[str]) -> bool:
    """Return whether a column would be an indicator but for one value, which few of its cells have."""
    invalid_values = [cell for cell in set(cells) if _is_invalid_indicator(cell)]
    if len(invalid_values) != 1:
        return False
    invalid_value = invalid_values[0]
    # A number must be very rare, or the column is a grade such as 0 to 2.
    fraction = 0.99 if invalid_value.isdigit() else 0.5
    return _holds_for_most(lambda cell: cell != invalid_value, cells, fraction)


def _holds_for_most(
    predicate: Callable[[str], bool],
    cells: list[str],
    fraction: float = 0.5,
) -> bool:
    """Return whether a predicate holds for more than `fraction` of the cells that are not empty."""
    counts = Counter(filter(None, cells))
    matching = 0
    for cell, count in counts.items():
        if predicate(cell):
            matching += count
    return matching > fraction * counts.total()


def _parse_target_columns(table: Table, columns: list[int]) -> Labels:
    """Parse a column of numbers for every regression target. A row that lacks any of them has no label."""
    numbers = [parse_numbers(table, column) for column in columns]
    rows = zip(*numbers, strict=True)
    values = [None if None in row else row for row in rows]
    names = [table.get_name(column) for column in columns]
    return Labels(REGRESSION, values, names, _quote_names(table, columns))


def _parse_indicator_values(table: Table, column: int) -> dict[str, bool]:
    """Return the meaning of every distinct cell of an indicator column, except the empty one."""
    cells = table.columns[column]
    if any(cells) and not _is_indicator(cells):
        invalid_cell = next(filter(_is_invalid_indicator, cells))
        row = cells.index(invalid_cell)
        raise InputError(
            f"{table.describe_cell(row, column)}, where 0 or 1 is expected.\n"
            "For numbers to predict, set data.task: regression."
        )
    distinct_cells = set(cells) - {""}
    return {cell: cell.lower() in _TRUE_VALUES for cell in distinct_cells}


def _parse_indicator_columns(table: Table, columns: list[int], task: Task | None) -> Labels:
    """Parse an indicator column for every class. One-hot rows are multi-class, unless the task says otherwise."""
    names = [table.get_name(column) for column in columns]
    description = _quote_names(table, columns)
    meanings = [_parse_indicator_values(table, column) for column in columns]
    # Empty cells mean 0 if the table contains no explicit 0s. Otherwise they are missing labels.
    has_explicit_zeros = any(False in meaning.values() for meaning in meanings)
    empty_meaning = None if has_explicit_zeros else False

    def parse_row(row: tuple[str, ...]) -> tuple[str, ...] | None:
        present = []
        for name, meaning, cell in zip(names, meanings, row, strict=True):
            is_present = meaning.get(cell, empty_meaning)
            if is_present is None:
                return None
            if is_present:
                present.append(name)
        return tuple(present)

    cells_by_column = [table.columns[column] for column in columns]
    rows = list(zip(*cells_by_column, strict=True))
    label_by_row = {row: parse_row(row) for row in set(rows)}
    known_labels = [label for label in label_by_row.values() if label is not None]
    is_one_hot = all(len(label) == 1 for label in known_labels)
    if task is None:
        task = MULTICLASS if is_one_hot else MULTILABEL
    if _is_multilabel(task):
        label_sets = [label_by_row[row] for row in rows]
        return Labels(MULTILABEL, label_sets, names, description)

    values = []
    for line_number, row in zip(table.line_numbers, rows, strict=True):
        label = label_by_row[row]
        if label and len(label) > 1:
            raise InputError(f"line {line_number} has several labels. Set data.task: multilabel.")
        values.append(label[0] if label else None)
    return Labels(MULTICLASS, values, None, description)


def _parse_name_column(
    table: Table,
    column: int,
    task: Task | None,
    delimiter: str | None,
) -> Labels:
    """Parse one column, whose cells hold a class name, delimited names, or a list."""
    cells = table.columns[column]
    description = table.quote_name(column)
    if _is_multiclass(task):
        if delimiter:
            raise InputError("data.table.delimiter gives a row several labels, but data.task is multiclass.")
        return _parse_single_names(cells, description)

    distinct_cells = set(cells) - {""}
    lists = {}
    for cell in distinct_cells:
        items = _parse_list(cell)
        if items is not None:
            lists[cell] = items
    has_only_lists = len(lists) == len(distinct_cells)
    if has_only_lists and _are_multi_hot(lists.values()):
        return _parse_multi_hot_lists(cells, lists, description)

    if not lists and not delimiter:
        delimiter = _detect_delimiter(distinct_cells, _is_multilabel(task))
    if lists or delimiter or _is_multilabel(task):
        return _parse_name_sets(cells, lists, delimiter, description)
    return _parse_single_names(cells, description)


def _parse_single_names(cells: list[str], description: str) -> Labels:
    """Take every cell as one class name. An empty cell is a missing label."""
    values = [cell or None for cell in cells]
    return Labels(MULTICLASS, values, None, description)


def _parse_name_sets(
    cells: list[str],
    lists: dict[str, list[str]],
    delimiter: str | None,
    description: str,
) -> Labels:
    """Take every cell as a set of class names, which may be empty. `lists` has the cells that are written as lists."""
    label_by_cell = {}
    for cell in set(cells):
        if cell in lists:
            parts = lists[cell]
        elif delimiter:
            parts = cell.split(delimiter)
        else:
            parts = [cell]
        names = _clean_names(parts)
        label_by_cell[cell] = tuple(sorted(names))
    if delimiter:
        description += f" split at {delimiter!r}"
    values = [label_by_cell[cell] for cell in cells]
    return Labels(MULTILABEL, values, None, description)


def _clean_names(parts: list[str]) -> set[str]:
    """Strip the parts of a cell, and drop the empty and the repeated ones."""
    return {part.strip() for part in parts} - {""}


def _are_multi_hot(lists: Collection[list[str]]) -> bool:
    """Return whether the lists are vectors of 0s and 1s, such as [0, 1, 1], that all have the same length."""
    lengths = {len(items) for items in lists}
    if len(lengths) != 1:
        return False
    if lengths.pop() < 2:
        return False
    return all(_BOOLEAN_VALUES.issuperset(items) for items in lists)


def _parse_multi_hot_lists(
    cells: list[str],
    lists: dict[str, list[str]],
    description: str,
) -> Labels:
    """Parse cells such as [0, 1, 1]. The classes are named by their index."""
    class_count = max(map(len, lists.values()))
    names = [str(index) for index in range(class_count)]
    label_by_cell = {}
    for cell, items in lists.items():
        present = []
        for name, item in zip(names, items, strict=True):
            if item in _TRUE_VALUES:
                present.append(name)
        label_by_cell[cell] = tuple(present)
    values = [label_by_cell.get(cell) for cell in cells]
    return Labels(MULTILABEL, values, names, description)


def _parse_list(cell: str) -> list[str] | None:
    """Parse a list as JSON, Python or NumPy writes it. Return None if the cell is not one."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    is_json = cell.startswith('["')
    try:
        if is_json:
            items = json.loads(cell)
        else:
            literal = _restore_commas(cell)
            items = ast.literal_eval(literal)
        return [to_text(item) for item in items]
    except (ValueError, SyntaxError):
        return None


def _restore_commas(text: str) -> str:
    """Put commas between the items of a list that NumPy printed, as in ['a' 'b'] or [0 1]."""
    has_commas = re.search(r"['\d.],", text)
    if has_commas:
        return text
    if "'" in text:
        return re.sub(r"(?<=')\s+(?=')", ",", text)
    return re.sub(r"(?<=[\d.])\s+(?=\d)", ",", text)


def _detect_delimiter(cells: set[str], is_multilabel: bool) -> str | None:
    """Detect the character that separates several labels in a cell, if there is one.

    Class names often contain commas and spaces. So those count only if the parts also occur in other cells, or if
    the task is known to be multi-label.
    """
    for delimiter in ";|":
        for cell in cells:
            text = _HTML_ENTITY.sub("", cell)
            if delimiter in text.strip(delimiter):
                return delimiter

    comma_parts = [_clean_names(cell.split(",")) for cell in cells]
    has_commas = any(len(parts) > 1 for parts in comma_parts)
    if is_multilabel and has_commas:
        return ","
    if _parts_recur(comma_parts):
        # In a column of numbers, the comma is a decimal mark.
        if not all(map(is_number, cells)):
            return ","
        _warn_if_fewer_parts_than_cells(comma_parts)

    space_parts = [_clean_names(cell.split(" ")) for cell in cells]
    if _parts_recur(space_parts):
        if is_multilabel:
            return " "
        _warn_if_fewer_parts_than_cells(space_parts)
    return None


def _parts_recur(parts_by_cell: list[set[str]]) -> bool:
    """Return whether most cells with several parts have only parts that also occur in other cells."""
    occurrences: Counter[str] = Counter()
    for parts in parts_by_cell:
        occurrences.update(parts)
    compound_cells = [parts for parts in parts_by_cell if len(parts) > 1]
    recurring_count = 0
    for parts in compound_cells:
        if all(occurrences[part] > 1 for part in parts):
            recurring_count += 1
    return 2 * recurring_count > len(compound_cells)


def _warn_if_fewer_parts_than_cells(parts_by_cell: list[set[str]]) -> None:
    """Warn if the distinct cells look like combinations of a smaller set of labels."""
    distinct_parts: set[str] = set().union(*parts_by_cell)
    if len(distinct_parts) < len(parts_by_cell):
        warn("Labels with spaces are read as one class each. If they are several, set data.task: multilabel.")
