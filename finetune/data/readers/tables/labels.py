"""Finds the columns of a table that hold the labels, and chooses the parser for their form.

Labels come in three forms: one column of class names or lists of names, an indicator (0/1) column for every class,
or a column of numbers for every regression target.
"""

import json
import re
from collections.abc import Collection

from finetune.config.data import TableSettings
from finetune.data.listing import folded
from finetune.data.readers.tables.class_names import parse_name_column
from finetune.data.readers.tables.formats import SPACE_SEPARATORS
from finetune.data.readers.tables.indicators import (
    is_indicator,
    is_mostly_indicator,
    may_mark_uncertainty,
    parse_indicator_columns,
)
from finetune.data.readers.tables.numbers import is_number, parse_numbers
from finetune.data.readers.tables.parsed_labels import Labels, count_values
from finetune.data.readers.tables.table import Table
from finetune.errors import InputError
from finetune.tasks import REGRESSION, Task
from finetune.utils.console import warn

_LABEL_COLUMN_NAME = re.compile(r"(label|class|classe|category|categorie|tag|target)s?([_.-]?(name|id)s?)?")
_MIN_ROWS_TO_DETECT_IDS = 10


def read_labels(table: Table, settings: TableSettings, task: Task | None, reserved: Collection[int | None]) -> Labels:
    """Find and parse a table's labels.

    If `task` is None, the labels decide between multi-class and multi-label. The `reserved` columns have other uses,
    so they are never detected as labels.
    """
    columns = _select_label_columns(table, settings, task, reserved)
    labels = _parse_label_columns(table, columns, settings, task)
    if task is not None:
        labels.task = task  # The parsers return a built-in task, and this may be the user's own.
    labels.source_columns = columns
    labels.has_label_name = settings.label is not None or len(columns) > 1 or _has_label_name(table, columns[0])
    return labels


def find_given_label_columns(table: Table, settings: TableSettings) -> list[int]:
    """Return the columns that `data.table.label` gives, or an empty list if it is not set."""
    if settings.label is None:
        return []
    wanted = settings.label if isinstance(settings.label, list) else [settings.label]
    return [table.find_column(name, "label") for name in wanted]


def _parse_label_columns(table: Table, columns: list[int], settings: TableSettings, task: Task | None) -> Labels:
    """Parse the chosen columns as regression targets, as 0/1 indicators, or as one column of class names."""
    has_indicator_settings = bool(settings.uncertain or settings.empty)
    expects_indicator = _is_multilabel(task) or has_indicator_settings
    are_indicators = len(columns) > 1 or (expects_indicator and is_indicator(table.columns[columns[0]]))
    if has_indicator_settings and (_is_regression(task) or not are_indicators):
        raise InputError(
            "data.table.uncertain and data.table.empty are for 0/1 columns, but the labels are class names or "
            "regression targets. Remove these settings, or set data.table.label to the 0/1 columns."
        )
    if _is_regression(task):
        labels = _parse_target_columns(table, columns)
    elif are_indicators:
        labels = parse_indicator_columns(table, columns, task, settings)
    else:
        if task is None and may_mark_uncertainty(table.columns[columns[0]]):
            warn(f"-1 in {table.quote_name(columns[0])} is a class. If it means uncertain, set data.table.uncertain.")
        return parse_name_column(table, columns[0], task, settings.delimiter)
    if settings.delimiter:
        raise InputError(
            f"data.table.delimiter splits one column of class names, but the labels are {labels.description}. "
            "Remove that setting."
        )
    return labels


def _is_regression(task: Task | None) -> bool:
    """Return whether the task is known, and its labels are numbers."""
    return task is not None and not task.is_classification


def _is_multilabel(task: Task | None) -> bool:
    """Return whether the task is known, and gives an image any number of classes."""
    return task is not None and task.is_classification and not task.is_single_label


def _select_label_columns(
    table: Table,
    settings: TableSettings,
    task: Task | None,
    reserved: Collection[int | None],
) -> list[int]:
    """Return the columns that `data.table.label` gives, or detect them if it is not set."""
    if settings.label is None:
        columns = _detect_label_columns(table, task, reserved)
    else:
        columns = find_given_label_columns(table, settings)
    distinct_names = {table.get_name(column) for column in columns}
    has_repeats = len(distinct_names) < len(columns)
    if not columns or has_repeats or table.path_column in columns:
        raise InputError(
            "data.table.label must be one or more columns with different names, and not the column of the files.\n"
            f"{table.describe_columns()}"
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
        # A column with a few invalid cells still counts, so that parsing it reports them.
        indicators = [column for column in columns if is_mostly_indicator(table.columns[column])]
    has_several_indicators = len(indicators) > 1
    has_only_indicators = indicators == columns
    if has_several_indicators and (has_only_indicators or _is_multilabel(task)):
        # An indicator that happens to be called `label` is only one of the classes.
        named_like_labels = [column for column in named_like_labels if column not in indicators]
        if not named_like_labels:
            return indicators

    if len(named_like_labels) == 1:
        return named_like_labels
    # `finetune suggest` writes such a table for the user to fill in. Its scores must not be taken for the labels.
    if table.names == ["path", "label", "score"] and not any(table.columns[1]):
        raise InputError("its label column is empty. Fill it in, or set data.table.label to another column.")
    if not columns:
        raise InputError(
            "it has no labels, as every column is empty or has another use. "
            f"Fill in a column of labels, or set data.table.label to one.\n{table.describe_columns()}"
        )
    if len(columns) == 1:
        return columns
    if not _is_regression(task):
        finest = _find_finest_column(table, named_like_labels or columns, have_label_names=bool(named_like_labels))
        if finest is not None:
            return [finest]
    raise _make_ambiguity_error(table, indicators)


def _make_ambiguity_error(table: Table, indicators: list[int]) -> InputError:
    """Return the error that asks for `data.table.label`. It suggests the 0/1 columns if there are several."""
    hint = ""
    if len(indicators) > 1:
        names = [table.names[column] or column for column in indicators]
        hint = f", such as the 0/1 columns {json.dumps(names, ensure_ascii=False)}"
    return InputError(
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
            return _has_label_name(table, column) or _are_mostly_numbers(cells)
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


def _find_finest_column(table: Table, columns: list[int], have_label_names: bool) -> int | None:
    """Choose a label column if the first column's value determines all the others. Otherwise return None.

    Either they are a class's number and its name, or the table is a list such as Oxford Pets', in which the class
    comes first and coarser groupings follow.
    """
    first_cells = table.columns[columns[0]]
    class_count = len(set(first_cells))
    for column in columns[1:]:
        distinct_pairs = set(zip(first_cells, table.columns[column], strict=True))
        if len(distinct_pairs) != class_count:
            return None
    if have_label_names and all(len(set(table.columns[column])) == class_count for column in columns):
        with_names = [column for column in columns if not _are_mostly_numbers(table.columns[column])]
        return (with_names or columns)[0]
    is_list = table.separator in SPACE_SEPARATORS and table.path_column == 0 and columns[0] == 1
    return columns[0] if is_list else None


def _are_mostly_numbers(cells: list[str]) -> bool:
    """Return whether more than half of the cells hold a number. Empty cells and spreadsheet errors do not count."""
    counts = count_values(cells)
    number_count = sum(count for cell, count in counts.items() if is_number(cell))
    return 2 * number_count > counts.total()


def _parse_target_columns(table: Table, columns: list[int]) -> Labels:
    """Parse a column of numbers for every regression target. A row that lacks any of them has no label."""
    numbers = [parse_numbers(table, column) for column in columns]
    rows = zip(*numbers, strict=True)
    values = [None if None in row else row for row in rows]
    names = [table.get_name(column) for column in columns]
    return Labels(REGRESSION, values, names, table.quote_names(columns))
