"""Turns the label cells of a corrections table into raw labels, and undoes what spreadsheets do to class names."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from typing import Any

from finetune.data.listing import folded
from finetune.data.readers.text import parse_json
from finetune.errors import InputError, did_you_mean, join_names
from finetune.tasks import Task

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_AMBIGUOUS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def normalize(name: str) -> str | Decimal:
    """Return what is the same for a class name and its form after a spreadsheet, which makes 007 a 7 and true TRUE."""
    return Decimal(name.replace(",", ".")) if _NUMBER.fullmatch(name) else folded(name)


class LabelParser:
    """Parses label cells for a task. `names` are the classes that a cell may name, or a regression's targets."""

    def __init__(self, task: Task, names: Collection[str]) -> None:
        self.task = task
        self.names = set(names)
        self._spellings: dict[str | Decimal, list[str]] = defaultdict(list)
        for name in sorted(self.names):
            self._spellings[normalize(name)].append(name)

    def parse(self, cell: str, allows_new_class: bool = False) -> Any:
        """Return the cell's raw label. With `allows_new_class`, an unknown name is a class from here on."""
        if not self.task.is_classification:
            return self._parse_targets(cell)
        if self.task.is_single_label:
            return self._match(cell, allows_new_class)
        return tuple(sorted({self._match(name, allows_new_class) for name in self._split(cell)}))

    def _match(self, name: str, allows_new_class: bool) -> str:
        """Return the class that a name means, also after a spreadsheet has changed its spelling."""
        if name in self.names:
            return name
        spellings = self._spellings[normalize(name)]
        if len(spellings) > 1:
            raise InputError(f"{name!r} may mean {join_names(map(repr, spellings))}. Write one of them exactly.")
        if not spellings and not allows_new_class:
            problem = f"{name!r} is not a class. {did_you_mean(name, self.names)}".strip()
            raise InputError(
                f"{problem}\n"
                "For a new class, write yes in a column called new_class. To drop the image, write drop in a column "
                "called action."
            )
        if not spellings:
            spellings.append(name)
            self.names.add(name)
        return spellings[0]

    def _split(self, cell: str) -> list[str]:
        """Split a cell into class names. It is a JSON list, as a run writes, or has `;`, as `predict` writes."""
        if cell in self.names:
            return [cell]
        if cell.startswith("["):
            with suppress(ValueError):
                names = parse_json(cell)
                if all(isinstance(name, str) for name in names):
                    return list(filter(None, names))
            raise InputError(f'{cell} is not a list of names. Write it as ["a", "b"], or as a;b.')
        return [name.strip() for name in cell.split(";") if name.strip()]

    def _parse_targets(self, cell: str) -> tuple[float, ...]:
        """Parse a regression's cell, which has one number for each target."""
        if _AMBIGUOUS_COMMA.fullmatch(cell):
            raise InputError(
                f"the comma in {cell} may mark decimals or thousands. "
                "Write decimals with a point, and thousands with no mark."
            )
        with suppress(ValueError, TypeError):
            numbers = parse_json(cell) if cell.startswith("[") else cell.replace(",", ".").split(";")
            values = tuple(map(float, numbers))
            if len(values) == len(self.names) and all(map(math.isfinite, values)):
                return values
        example = json.dumps([1.5] * len(self.names))
        raise InputError(f"{cell!r} is not one number for each target. Write it as {example}.")
