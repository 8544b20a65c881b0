"""The result of parsing a table's label columns."""

from dataclasses import dataclass, field
from typing import Any

from finetune.tasks import Task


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
