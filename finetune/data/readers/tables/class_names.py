"""Parses one column of class names. A cell holds one name, several with a delimiter between them, or a list."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection
from itertools import pairwise

from finetune.data.readers.tables.formats import to_text
from finetune.data.readers.tables.indicators import FALSE_VALUES, TRUE_VALUES
from finetune.data.readers.tables.numbers import is_number
from finetune.data.readers.tables.parsed_labels import MIN_ROWS_FOR_OUTLIER, Labels, find_spreadsheet_errors
from finetune.data.readers.tables.table import Table
from finetune.errors import InputError
from finetune.tasks import MULTICLASS, MULTILABEL, Task
from finetune.utils.console import warn

_HTML_ENTITY = re.compile(r"&#?\w+;")  # as in R&amp;D, whose semicolon separates nothing
_BOOLEAN_LIST = re.compile(r"\[\s*(?:(?:true|false)\b[\s,]*){2,}\]", re.IGNORECASE)
_NUMPY_BOOLEAN = re.compile(r"\bnp\.(True|False)_")
_INTERVAL = re.compile(r"\[(-?[\d.]+|-inf), ?(-?[\d.]+|inf)\]")
# Cells with several parts are taken for remarks, and not for a sign of multi-label data, if they are this rare.
_MAX_REMARK_FRACTION = 0.02
_MIN_LABELS_TO_DETECT_REMARKS = 10


def parse_name_column(table: Table, column: int, task: Task | None, delimiter: str | None) -> Labels:
    """Parse a column of class names. If `task` is None, its cells decide between multi-class and multi-label."""
    cells = table.columns[column]
    errors = find_spreadsheet_errors(table, column)
    counts = Counter(cell for cell in cells if cell and cell not in errors)
    labels = _parse_cells(table, column, counts, task, delimiter)
    if errors:
        labels.values = [None if cell in errors else label for cell, label in zip(cells, labels.values, strict=True)]
    return labels


def _parse_cells(table: Table, column: int, counts: Counter[str], task: Task | None, delimiter: str | None) -> Labels:
    """Detect how a column writes its labels, and parse it. `counts` has every cell but the empty ones and errors."""
    cells = table.columns[column]
    description = table.quote_name(column)
    if task is not None and task.is_single_label:
        if delimiter:
            raise InputError(
                "data.table.delimiter gives a row several labels, but data.task is multiclass. "
                "Remove the delimiter, or set data.task: multilabel."
            )
        return _parse_single_names(cells, description)
    is_inferred = task is None and not delimiter
    if is_inferred and _are_intervals(counts, description):
        return _parse_single_names(cells, description)

    lists = {}
    for cell in counts:
        items = _parse_list(cell)
        if items is not None:
            lists[cell] = items
    if len(lists) == len(counts) and _are_multi_hot(lists.values()):
        return _parse_multi_hot_lists(cells, lists, description)
    if not lists and not delimiter and not table.has_explicit_lists:
        delimiter = _detect_delimiter(set(counts), is_multilabel=task is not None)
    if task is None and not lists and not delimiter:
        return _parse_single_names(cells, description)

    labels = _parse_name_sets(cells, lists, delimiter, description)
    if not is_inferred:
        return labels
    compound_cells = set(lists)
    if delimiter:
        compound_cells = {cell for cell in counts if delimiter in cell}
    if _are_remarks(table, column, labels, counts, compound_cells):
        return _skip_remarks(table, column, compound_cells)
    return labels


def _are_remarks(table: Table, column: int, labels: Labels, counts: Counter[str], compound_cells: set[str]) -> bool:
    """Return whether the cells that are written as several labels are only remarks, such as `cat; check again`.

    They are if they are rare, and none of them combines classes that other rows have. If exactly one row of a long
    table does, the task is in doubt, and an error asks for it.
    """
    label_count = counts.total()
    compound_count = sum(counts[cell] for cell in compound_cells)
    max_remark_count = max(2, _MAX_REMARK_FRACTION * label_count)
    if label_count < _MIN_LABELS_TO_DETECT_REMARKS or compound_count > max_remark_count:
        return False

    plain_names = counts.keys() - compound_cells
    combining_rows = []
    for row in _find_rows(table, column, compound_cells):
        names = labels.values[row]
        if len(names) > 1 and plain_names.issuperset(names):
            combining_rows.append(row)
    if len(combining_rows) == 1 and table.row_count >= MIN_ROWS_FOR_OUTLIER:
        raise InputError(
            f"{table.describe_cell(combining_rows[0], column)}, and no other row has several of the classes.\n"
            "If an image can have several, set data.task: multilabel. Otherwise fix that cell."
        )
    return not combining_rows


def _skip_remarks(table: Table, column: int, remarks: set[str]) -> Labels:
    """Parse a column as multi-class, with the remarks as missing labels, and warn of the first few."""
    for row in _find_rows(table, column, remarks)[:3]:
        warn(
            f"{table.describe_cell(row, column)}, which is unlike the other labels, so its row is skipped. "
            "If it is several labels, set data.task: multilabel."
        )
    cells = ["" if cell in remarks else cell for cell in table.columns[column]]
    return _parse_single_names(cells, table.quote_name(column))


def _find_rows(table: Table, column: int, wanted_cells: set[str]) -> list[int]:
    """Return the rows that have one of these cells in a column."""
    return [row for row, cell in enumerate(table.columns[column]) if cell in wanted_cells]


def _are_intervals(cells: Collection[str], description: str) -> bool:
    """Return whether the cells are bins such as [0, 10] and [10, 20], and not lists of two class numbers."""
    matches = [_INTERVAL.fullmatch(cell) for cell in cells]
    if len(matches) < 2 or not all(matches):
        return False
    try:
        bounds = sorted((float(match[1]), float(match[2])) for match in matches if match)
    except ValueError:
        return False
    is_ascending = all(low < high for low, high in bounds)
    has_overlap = any(high > next_low for (_, high), (next_low, _) in pairwise(bounds))
    if not is_ascending or has_overlap:
        return False
    if all(high - low == 1 for low, high in bounds):
        raise InputError(
            f"the cells of {description}, such as {min(cells)}, may be intervals, or lists of class numbers.\n"
            "Set data.task to multiclass or to multilabel."
        )
    return True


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
    """Return whether the lists are vectors such as [0, 1, 1] or [False, True, True], all of the same length."""
    lengths = {len(items) for items in lists}
    if len(lengths) != 1:
        return False
    if lengths.pop() < 2:
        return False
    distinct_items: set[str] = set().union(*lists)
    return {item.lower() for item in distinct_items} <= TRUE_VALUES | FALSE_VALUES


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
            if item.lower() in TRUE_VALUES:
                present.append(name)
        label_by_cell[cell] = tuple(present)
    values = [label_by_cell.get(cell) for cell in cells]
    return Labels(MULTILABEL, values, names, description)


def _parse_list(cell: str) -> list[str] | None:
    """Parse a list as JSON, Python or NumPy writes it. Return None if the cell is not one."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    plain = _NUMPY_BOOLEAN.sub(r"\1", cell)
    if _BOOLEAN_LIST.fullmatch(plain):
        return re.findall(r"\w+", plain)
    is_json = cell.startswith('["')
    try:
        if is_json:
            items = json.loads(cell)
        else:
            with warnings.catch_warnings(action="ignore"):  # Python warns of a cell that is nearly code.
                items = ast.literal_eval(_restore_commas(cell))
        return [to_text(item) for item in items]
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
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

    Class names often contain commas and spaces. So a comma counts only if the parts also occur in other cells, or if
    the task is known to be multi-label. A space needs both.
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
        _warn_if_fewer_parts_than_cells(comma_parts, "commas")

    space_parts = [_clean_names(cell.split(" ")) for cell in cells]
    if _parts_recur(space_parts):
        if is_multilabel:
            return " "
        _warn_if_fewer_parts_than_cells(space_parts, "spaces")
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


def _warn_if_fewer_parts_than_cells(parts_by_cell: list[set[str]], separators: str) -> None:
    """Warn if the distinct cells look like combinations of a smaller set of labels. `separators` is a plural noun."""
    distinct_parts: set[str] = set().union(*parts_by_cell)
    if len(distinct_parts) < len(parts_by_cell):
        warn(f"Labels with {separators} are read as one class each. If they are several, set data.task: multilabel.")
