"""Reads the tables of `data.corrections`, as they come back from a spreadsheet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.data.listing import folded
from finetune.data.readers.filesystem import is_path, to_absolute
from finetune.data.readers.tables.formats import TABLE_SUFFIXES, RawTable, is_dataframe, parse_source
from finetune.errors import InputError, did_you_mean

KEEP = "keep"
RELABEL = "relabel"
ADD = "add"
DROP = "drop"
ACTIONS = (KEEP, RELABEL, ADD, DROP)

_PATH_COLUMNS = ("path", "file", "filename", "image")
_GIVEN_LABEL = "given_label"  # the column of suspect_labels.csv that holds the labels
_MOST_TITLE_ROWS = 20
_YES = ("1", "yes", "y", "true", "x")
_NO = ("", "0", "no", "n", "false")


@dataclass(frozen=True)
class Correction:
    """One row of a corrections table, as text.

    Attributes:
        action: One of `ACTIONS`, or "" to relabel a listed image and add any other.
        is_new_class: The label may name a class that the data does not have.
        group: The group of an added image, such as its patient.
        line: The row's line number in its file.
    """

    path: str
    label: str
    action: str = ""
    is_new_class: bool = False
    group: str = ""
    line: int = 0


@dataclass(frozen=True)
class CorrectionsTable:
    """The rows of a table, the folder that its relative paths may start from, and the names of its columns."""

    name: str
    folder: Path
    columns: list[str]
    rows: list[Correction]

    @property
    def lists_label_issues(self) -> bool:
        """Whether this is a `suspect_labels.csv`. That has a row for every image, of which only a few were edited."""
        return "label" not in self.columns

    @contextmanager
    def blaming(self, row: Correction) -> Iterator[None]:
        """Put the table's name and the row's line before any `InputError` from the block."""
        try:
            yield
        except InputError as error:
            raise InputError(f"data.corrections: {self.name}, line {row.line}: {error}") from error


def read_corrections(source: Any, encoding: str | None = None) -> CorrectionsTable:
    """Read a file or a DataFrame. `encoding` is the value of `data.table.encoding`."""
    name = "the DataFrame"
    folder = Path.cwd()
    if not is_dataframe(source):
        source = _find_file(source)
        name = str(source)
        folder = source.parent
    try:
        parses = [raw for raw in parse_source(source, encoding) if _read_header(raw)]
        if not parses:
            raise InputError("its header must name a path column and a label column.")
        if len(parses) > 1 and parses[0].sheet:
            raise InputError(f"both the sheets {parses[0].sheet!r} and {parses[1].sheet!r} have corrections. Keep one.")
        return CorrectionsTable(name, folder, _read_header(parses[0]), _read_rows(parses[0]))
    except InputError as error:
        raise InputError(f"data.corrections: {name}: {error}") from error


def _find_file(source: Any) -> Path:
    if not is_path(source):
        raise InputError(f"data.corrections: expected a table's path or a DataFrame, but got {source!r:.80}.")
    path = to_absolute(source)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"data.corrections: {path} is not a table. Give a file such as .csv or .xlsx.")
    if not path.is_file():
        suggestion = did_you_mean(path.name, (other.name for other in path.parent.glob("*.*")))
        raise InputError(f"data.corrections: {path} does not exist. {suggestion}".strip())
    return path


def _read_header(raw: RawTable) -> list[str]:
    """Return the names of the columns. A title may stand above them."""
    first_rows = [raw.names] if raw.names else raw.sample[:_MOST_TITLE_ROWS]
    return next(filter(_has_required_columns, map(_to_names, first_rows)), [])


def _to_names(cells: list[str]) -> list[str]:
    return ["_".join(cell.casefold().split()) for cell in cells]


def _has_required_columns(names: list[str]) -> bool:
    return any(name in names for name in _PATH_COLUMNS) and ("label" in names or _GIVEN_LABEL in names)


def _read_rows(raw: RawTable) -> list[Correction]:
    """Parse and check the rows below the header."""
    names = _read_header(raw)
    path_column = next(name for name in _PATH_COLUMNS if name in names)
    for name in (path_column, "label", _GIVEN_LABEL, "action"):
        if names.count(name) > 1:
            raise InputError(f"it has two columns called {name}. Keep one.")
    numbered_rows = raw.iterate_rows()
    if raw.names is None:
        next(cells for _, cells in numbered_rows if _to_names(cells) == names)

    corrections = []
    for line, cells in numbered_rows:
        if len(cells) > len(names):
            raise InputError(f"line {line} has more cells than the first row has names. Quote a cell that has commas.")
        row = dict(zip(names, cells, strict=False))
        action = folded(row.get("action", ""))
        if action and action not in ACTIONS:
            choices = ", ".join(ACTIONS)
            raise InputError(f"line {line}: the action {action!r} is not known. Use {choices}, or leave it empty.")
        label = row.get("label" if "label" in names else _GIVEN_LABEL, "")
        if action in (RELABEL, ADD) and not label:
            raise InputError(f"line {line}: the action {action} needs a label.")
        if not action and _GIVEN_LABEL in names:
            action = RELABEL  # Its images were all in the data, and one that is missing now may be a held-out one.
        new_class = folded(row.get("new_class", ""))
        if new_class not in _YES + _NO:
            raise InputError(f"line {line}: new_class must be yes or empty, and the class's name goes under label.")
        is_new_class = new_class in _YES
        corrections.append(
            Correction(row.get(path_column, ""), label, action, is_new_class, row.get("group", ""), line)
        )
    return corrections
