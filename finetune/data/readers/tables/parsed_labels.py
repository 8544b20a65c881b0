"""Holds what the parsers of label columns share: their result, and the handling of spreadsheet errors."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from finetune.data.readers.tables.table import Table
from finetune.errors import join_names
from finetune.tasks import Task
from finetune.utils.console import warn

# In a table of this many rows or more, a single row with several classes is more likely a slip than multi-label data.
MIN_ROWS_FOR_OUTLIER = 20

# What Excel, Google Sheets and LibreOffice show for a failed formula. The names are translated, but not the form.
_SPREADSHEET_ERROR = re.compile(r"#(N/[AD]|NV|N\.A\.|[^\Wa-z\d]{3,}(/0)?[!?]|¡[A-Z/0]+!)|Err:5\d\d")


@dataclass
class Labels:
    """The labels of a table.

    Attributes:
        task: The task that the labels are for.
        values: Every row's label, or None where it is missing.
        columns: The names of the classes or targets, if there is a column for every one.
        description: Where the labels came from, for a message.
        source_columns: The table's columns that they came from.
        has_label_name: Whether the table itself marks these columns as labels, by their name or by being 0/1.
    """

    task: Task
    values: list[Any]
    columns: list[str] | None
    description: str
    source_columns: list[int] = field(default_factory=list)
    has_label_name: bool = False


def is_spreadsheet_error(cell: str) -> bool:
    """Return whether a cell holds what a failed formula leaves behind, such as #N/A or #DIV/0!."""
    return bool(_SPREADSHEET_ERROR.fullmatch(cell))


def count_values(cells: list[str]) -> Counter[str]:
    """Count each distinct cell, but for the empty ones and the spreadsheet errors."""
    counts = Counter(filter(None, cells))
    for error in list(filter(is_spreadsheet_error, counts)):
        del counts[error]
    return counts


def find_spreadsheet_errors(table: Table, column: int) -> set[str]:
    """Return a column's cells that are errors such as #N/A, and warn of them."""
    errors = set(filter(is_spreadsheet_error, set(table.columns[column])))
    if errors:
        warn(f"{table.quote_name(column)} holds the spreadsheet error {join_names(sorted(errors))}, which is no label.")
    return errors
