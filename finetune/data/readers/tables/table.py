"""The `Table` that detection produces, and the ways to find and to name its columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from finetune.data.listing import folded
from finetune.data.readers.tables.formats import Row
from finetune.data.readers.tables.paths import ImageLocation
from finetune.errors import InputError, did_you_mean, join_names


@dataclass
class Table:
    """A table whose structure is known. Columns are referred to by their index.

    Attributes:
        names: The name of every column, or an empty string for a column that has none.
        columns: The cells of every column, without the header.
        line_numbers: Every row's line number in the file.
        path_column: The column that names the image files.
        location: Where those files are.
        separator: The separator, if the table is delimited text.
        sheet: The name of the sheet, if the table is in a workbook.
        has_explicit_lists: Whether the format writes several labels as a list, so that punctuation separates nothing.
    """

    names: list[str]
    columns: list[list[str]]
    line_numbers: Sequence[int]
    path_column: int
    location: ImageLocation
    separator: str | None
    sheet: str | None
    has_explicit_lists: bool = False

    @property
    def row_count(self) -> int:
        """The number of data rows."""
        return len(self.line_numbers)

    def get_name(self, column: int) -> str:
        """Return a column's name, or `column N` if it has none."""
        return self.names[column] or f"column {column}"

    def quote_name(self, column: int) -> str:
        """Return a column's name as a message shows it."""
        name = self.names[column]
        return repr(name) if name else f"column {column}"

    def quote_names(self, columns: Iterable[int]) -> str:
        """Return the names of several columns as a message shows them. A long list is cut short."""
        return join_names(map(self.quote_name, columns), 8)

    def describe_cell(self, row: int, column: int) -> str:
        """Say where a cell is and what it holds, for an error message."""
        line_number = self.line_numbers[row]
        cell = self.columns[column][row]
        return f"line {line_number} has {cell!r} in {self.quote_name(column)}"

    def describe_columns(self) -> str:
        """Return a sentence that lists the columns, for an error message."""
        first_row = [cells[0] for cells in self.columns]
        return describe_columns(self.names, first_row)

    def find_column(self, wanted: int | str, setting: str) -> int:
        """Return the index of the column that the setting `data.table.<setting>` gives by name or by number."""
        columns = range(len(self.names))
        names = [self.get_name(column) for column in columns]
        matches = match_columns(names, wanted)
        if len(matches) == 1:
            return matches[0]
        if matches:
            problem = f"{len(matches)} columns are called {wanted!r}. Give the number of one. "
        else:
            suggestion = did_you_mean(str(wanted), self.names)
            problem = f"there is no column {wanted!r}. {suggestion}"
        raise InputError(f"data.table.{setting}: {problem}\n{self.describe_columns()}")


def match_columns(names: Row, wanted: int | str) -> list[int]:
    """Return the columns with a given number or name. Case and spaces are ignored if no name matches exactly."""
    if isinstance(wanted, int):
        exists = 0 <= wanted < len(names)
        return [wanted] if exists else []
    if wanted not in names:
        names = [folded(name) for name in names]
        wanted = folded(wanted)
    return [column for column, name in enumerate(names) if name == wanted]


def describe_columns(names: Row, example_row: Row) -> str:
    """Return a sentence that lists the columns by number and name. A column with no name shows an example."""
    descriptions = []
    named_examples = zip(names, example_row, strict=False)
    for column, (name, example) in enumerate(named_examples):
        description = name or f"no name, as in {example!r}"
        descriptions.append(f"{column} ({description})")
    return f"Its columns are {join_names(descriptions, 30)}."
