"""Which columns of a table hold the labels, which task they make, and what each row's label is."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from finetune.config.data import TableSettings
from finetune.data.listing import folded
from finetune.data.readers.tables.grids import as_text
from finetune.data.readers.tables.layout import Table
from finetune.data.readers.tables.numbers import is_number, numbers
from finetune.errors import InputError, join_names
from finetune.tasks import MULTICLASS, MULTILABEL, REGRESSION, Task
from finetune.utils.console import warn

_LABEL_NAMES = re.compile(r"(label|class|classe|category|categorie|tag|target)s?([_.-]?(name|id)s?)?")
_YES, _NO = {"1", "1.0", "1,0", "true", "yes", "x"}, {"0", "0.0", "0,0", "false", "no"}
_ENTITY = re.compile(r"&#?\w+;")  # as in R&amp;D, whose semicolon separates nothing
_FEWEST_TO_TELL_AN_ID = 10


@dataclass
class Labels:
    """`rows` has None where a row's label is missing. `columns` name the classes or targets, if columns do."""

    task: Task
    rows: list[Any]
    columns: list[str] | None
    source: str


def read_labels(table: Table, settings: TableSettings, task: Task | None, taken: Iterable[int]) -> Labels:
    """With no `task`, the columns decide between multi-class and multi-label. `taken` columns have other jobs."""
    if settings.label is None:
        columns = _found(table, task, [at for at in range(len(table.names)) if at not in taken])
    else:
        given = settings.label if isinstance(settings.label, list) else [settings.label]
        columns = [table.column(each, "label") for each in given]
    names = [table.names[at] or f"column {at}" for at in columns]
    if not columns or len(set(names)) < len(names) or table.path in columns:
        raise InputError(f"data.table.label must be different columns, and not that of the files.\n{table.contents}")
    source = join_names(map(table.title, columns), 8)
    if task is REGRESSION:
        values = zip(*(numbers(table, at) for at in columns), strict=True)
        labels = Labels(task, [None if None in row else row for row in values], names, source)
    elif len(columns) > 1 or (task is MULTILABEL and _is_flag(table.cells[columns[0]])):
        labels = _from_flags(table, columns, names, task, source)
    else:
        return _from_cells(table.cells[columns[0]], task, settings.delimiter, source)
    if settings.delimiter:
        raise InputError(f"data.table.delimiter splits one column of class names, but the labels are {source}.")
    return labels


def _found(table: Table, task: Task | None, columns: list[int]) -> list[int]:
    columns = [at for at in columns if any(table.cells[at])]
    if any(table.names) and len(columns) > 1:  # an unnamed first column is a row number
        columns = [at for at in columns if at or table.names[at] not in ("", "Unnamed: 0")]
    named = [at for at in columns if _LABEL_NAMES.fullmatch(folded(table.names[at]))]
    if task is REGRESSION:
        columns = [at for at in columns if at in named or _mostly(is_number, table.cells[at])] or columns
    elif len(table.lines) >= _FEWEST_TO_TELL_AN_ID:
        columns = [at for at in columns if len(set(table.cells[at])) < len(table.lines)] or columns
    # A column with a few odd cells still counts, so that reading it names them.
    flags = [at for at in columns if _is_flag(table.cells[at]) or _is_nearly_flag(table.cells[at])]
    flags, named = flags if task is not REGRESSION else [], [at for at in named if at in columns]
    if len(flags) > 1 and (flags == columns or task is MULTILABEL):
        named = [at for at in named if at not in flags]
        if not named:
            return flags
    if len(named) == 1 or len(columns) == 1:
        return named or columns
    hint = json.dumps([table.names[at] or at for at in flags], ensure_ascii=False)
    raise InputError(
        "it is not clear which column holds the labels. Set data.table.label to a column, or to a list of them"
        f"{f', such as the 0/1 columns {hint}' if len(flags) > 1 else ''}.\n{table.contents}"
    )


def _is_flag(cells: list[str]) -> bool:
    values = {cell.lower() for cell in set(cells)} - {""}
    return bool(values) and (values <= _YES | _NO or values == {"1", "-1"})


def _is_nearly_flag(cells: list[str]) -> bool:
    """Not a grade such as 0 to 3, of which more than a few rows are higher."""
    odd = {cell for cell in set(cells) if cell and cell.lower() not in _YES | _NO}
    return len(odd) == 1 and _mostly(lambda cell: cell not in odd, cells, 0.99 if min(odd).isdigit() else 0.5)


def _mostly(holds: Callable[[str], bool], cells: list[str], share: float = 0.5) -> bool:
    counts = Counter(filter(None, cells))
    return sum(count for cell, count in counts.items() if holds(cell)) > share * counts.total()


def _from_flags(table: Table, columns: list[int], names: list[str], task: Task | None, source: str) -> Labels:
    meanings = []
    for at in columns:
        cells = table.cells[at]
        if any(cells) and not _is_flag(cells):
            odd = next(row for row, cell in enumerate(cells) if cell and cell.lower() not in _YES | _NO)
            raise InputError(
                f"line {table.lines[odd]} has {cells[odd]!r} in {table.title(at)}, where 0 or 1 is expected.\n"
                "For numbers to predict, set data.task: regression."
            )
        meanings.append({cell: cell.lower() in _YES for cell in set(cells) if cell})
    # An empty cell is a no in a table that only ticks what is there. Beside written noes, it is a gap.
    gap = None if any(False in meaning.values() for meaning in meanings) else False
    rows, known = list(zip(*(table.cells[at] for at in columns), strict=True)), {}
    for row in set(rows):
        has = [meaning.get(cell, gap) for meaning, cell in zip(meanings, row, strict=True)]
        known[row] = None if None in has else tuple(name for name, yes in zip(names, has, strict=True) if yes)
    is_one_hot = all(len(label) == 1 for label in known.values() if label is not None)
    if task is MULTILABEL or (task is None and not is_one_hot):
        return Labels(MULTILABEL, [known[row] for row in rows], names, source)
    if several := next((at + 1 for at, row in enumerate(rows) if len(known[row] or ()) > 1), None):
        raise InputError(f"line {table.lines[several - 1]} has several labels. Set data.task: multilabel.")
    return Labels(MULTICLASS, [(known[row] or [None])[0] for row in rows], None, source)


def _from_cells(cells: list[str], task: Task | None, delimiter: str | None, source: str) -> Labels:
    distinct = set(cells) - {""}
    if task is MULTICLASS and delimiter:
        raise InputError("data.table.delimiter gives a row several labels, but data.task is multiclass.")
    lists = (
        {cell: items for cell in distinct if (items := _as_list(cell)) is not None} if task is not MULTICLASS else {}
    )
    widths, marks = {len(each) for each in lists.values()}, {mark for each in lists.values() for mark in each}
    if len(widths) == 1 and min(widths) > 1 and len(lists) == len(distinct) and marks <= _YES | _NO:  # as in [0, 1, 1]
        names = [str(at) for at in range(min(widths))]
        ticked = {
            cell: tuple(name for name, mark in zip(names, lists[cell], strict=True) if mark in _YES) for cell in lists
        }
        return Labels(MULTILABEL, [ticked.get(cell) for cell in cells], names, source)
    if task is not MULTICLASS and not lists:
        delimiter = delimiter or _delimiter(distinct, asked=task is MULTILABEL)
    if not (lists or delimiter or task is MULTILABEL):
        return Labels(MULTICLASS, [cell or None for cell in cells], None, source)

    def parts(cell: str) -> tuple[str, ...]:
        split = lists[cell] if cell in lists else cell.split(delimiter) if delimiter else [cell]
        return tuple(sorted({part.strip() for part in split} - {""}))

    known = {cell: parts(cell) for cell in (*distinct, "")}
    return Labels(
        MULTILABEL, [known[cell] for cell in cells], None, source + (f" split at {delimiter!r}" if delimiter else "")
    )


def _as_list(cell: str) -> list[str] | None:
    """A list as JSON, Python or NumPy writes it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    if not cell.startswith('["') and not re.search(r"['\d.],", cell):  # NumPy leaves the commas out
        cell = re.sub(r"(?<=')\s+(?=')" if "'" in cell else r"(?<=[\d.])\s+(?=\d)", ",", cell)
    try:
        return [as_text(each) for each in (json.loads(cell) if cell.startswith('["') else ast.literal_eval(cell))]
    except (ValueError, SyntaxError):
        return None


def _delimiter(cells: set[str], asked: bool) -> str | None:
    """Class names often hold commas and spaces, so those separate labels only if the parts turn up in other cells."""
    for mark in ";|":
        if any(mark in _ENTITY.sub("", cell).strip(mark) for cell in cells):
            return mark
    for mark in ", ":
        split = [{part.strip() for part in cell.split(mark)} - {""} for cell in cells]
        uses = Counter(part for parts in split for part in parts)
        several = [parts for parts in split if len(parts) > 1]
        recombine = 2 * sum(all(uses[part] > 1 for part in parts) for parts in several) > len(several)
        if mark == "," and several and (asked or (recombine and not all(map(is_number, cells)))):
            return mark
        if recombine and asked:
            return mark
        if recombine and len(uses) < len(cells):
            warn("Labels with spaces are read as one class each. If they are several, set data.task: multilabel.")
    return None
