"""Finding a table in a source: the way to read it, its header, and the column that names the files.

The files decide. The right separator, and the right column, is the one whose cells name the most images.
"""

import re
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from finetune.data.listing import folded
from finetune.data.readers.folders import has_image_suffix
from finetune.data.readers.tables.grids import Grid, Row, grids
from finetune.data.readers.tables.locating import Locator, Place
from finetune.errors import InputError, did_you_mean, join_names

_PATH_NAMES = re.compile(r"(image|img|file|photo|picture)?[_.-]?(s|path|name|filename|filepath|file|id)?|fname")
_SPACES = ("  ", " ")
_MOST_ROWS_ABOVE = 1000


@dataclass
class Table:
    """`cells` holds the columns. `lines` has each row's number in the file. A column with no name has ""."""

    names: list[str]
    cells: list[list[str]]
    lines: Sequence[int]
    path: int
    place: Place
    separator: str | None
    sheet: str | None

    def title(self, column: int) -> str:
        return repr(self.names[column]) if self.names[column] else f"column {column}"

    @property
    def contents(self) -> str:
        return f"Its columns are {_listed(self.names, [column[0] for column in self.cells])}."

    def column(self, given: int | str, key: str) -> int:
        found = _named([name or f"column {at}" for at, name in enumerate(self.names)], given)
        if len(found) != 1:
            problem = f"{len(found)} columns are called {given!r}. Give a number. " if found else ""
            problem = problem or f"there is no column {given!r}. {did_you_mean(str(given), self.names)}"
            raise InputError(f"data.table.{key}: {problem}\n{self.contents}")
        return found[0]


def find_table(source: Any, locator: Locator, path: int | str | None) -> Table:
    ways = [grid for grid in grids(source) if any(len(row) > 1 for row in grid.sample)]
    if not ways:
        raise InputError("it has no rows, or only one column. It needs a column of files and a column of labels.")
    readings = [
        _Reading(grid, {at: locator.place_of(_column(grid.sample, at)) for at in _may_be_paths(grid, path)})
        for grid in ways
    ]
    best = max(readings, key=lambda each: (each.files, not each.files and each.even_rows))
    if best.grid.separator == "  ":  # in aligned columns, the longest cell may be followed by only one
        spaced = [each for each in readings if each.grid.separator in _SPACES and each.files == best.files]
        best = max(spaced, key=lambda each: each.even_rows)
    sheets = [each.grid.sheet for each in readings if each.grid.sheet and each.names_images(best)]
    if len(sheets) > 1:
        raise InputError(f"the sheets {join_names(sheets)} all name images. Save the one to use as a file of its own.")
    column = _path_column(best.grid, best.places, path, locator)
    return _filled(best.grid, column, best.places[column])


@dataclass
class _Reading:
    """A grid, and where the files are for each of its columns that may name them."""

    grid: Grid
    places: dict[int, Place]

    @property
    def files(self) -> int:
        return max((place.files for place in self.places.values()), default=0)

    def names_images(self, best: "_Reading") -> bool:
        """A few numbers on a sheet of notes may be ids by chance."""
        by_name = any(has_image_suffix(cell) for place in self.places.values() for cell in place.found)
        return by_name or self.files > min(10, best.files / 2)

    @property
    def even_rows(self) -> int:
        return Counter(len(row) for row in self.grid.sample if len(row) > 1).most_common(1)[0][1]


def _column(rows: list[Row], at: int) -> list[str]:
    return [row[at] if at < len(row) else "" for row in rows]


def _named(names: Row, given: int | str) -> list[int]:
    if isinstance(given, int):
        return [given] if 0 <= given < len(names) else []
    exact = [at for at, name in enumerate(names) if name == given]
    return exact or [at for at, name in enumerate(names) if folded(name) == folded(given)]


def _names_paths(name: str) -> bool:
    return bool(name and _PATH_NAMES.fullmatch(folded(name)))


def _listed(names: Row, examples: Row) -> str:
    shown = [name or f"no name, as in {example!r}" for name, example in zip(names, examples, strict=False)]
    return join_names((f"{at} ({name})" for at, name in enumerate(shown)), 30)


def _may_be_paths(grid: Grid, given: int | str | None) -> list[int]:
    width = max(map(len, grid.sample))
    if given is None or isinstance(given, int):
        return [at for at in range(width) if given in (None, at)]
    return next(filter(None, (_named(row, given) for row in ([grid.names] if grid.names else grid.sample))), [])


def _path_column(grid: Grid, places: dict[int, Place], given: int | str | None, locator: Locator) -> int:
    most = max((place.files for place in places.values()), default=0)
    if not most:
        widest = max(grid.sample[:20], key=len)
        columns = _listed(grid.names or widest, widest)
        if not places:
            raise InputError(f"data.table.path: there is no column {given!r}.\nIts columns are {columns}.")
        raise InputError(
            f"no cell {'' if given is None else 'of data.table.path '}names an image in or near {locator.start}.\n"
            f"Set data.table.images to the folder that they are in. Its columns are {columns}."
        )
    # A column of a few labels such as 1, 2 and 3 may name images too, but far fewer.
    rivals = [at for at, place in places.items() if 2 * place.files > most]
    rivals = [at for at in rivals if any(map(has_image_suffix, places[at].found))] or rivals
    names = _header(grid, rivals[0], places[rivals[0]])[1] + [""] * (max(places) + 1)
    rivals = [at for at in rivals if _names_paths(names[at])] or rivals
    files = {tuple(places[at].found.get(cell) for cell in _column(grid.sample, at)) for at in rivals}
    if len(files) > 1:
        shown = _listed(names, max(grid.sample[-5:], key=len))
        raise InputError(
            f"the columns {join_names(rivals)} all name images. Set data.table.path to one.\nIts columns are {shown}."
        )
    if (place := places[rivals[0]]).rivals:
        raise InputError(
            f"{join_names([*place.folders, *place.rivals])} all hold files of these names. "
            "Set data.table.images to one."
        )
    return rivals[0]


def _header(grid: Grid, path: int, place: Place) -> tuple[int, Row]:
    """How many rows stand above the data, and the header among them."""
    if grid.names is not None:
        return 0, [name.strip() for name in grid.names]
    data = [row for row in grid.sample if _column([row], path)[0] in place.found]
    values = {(at, cell) for row in data for at, cell in enumerate(row) if cell and at != path}
    numbered = all(row[path].isdigit() for row in data)

    def is_data(row: Row) -> bool:
        """Also a row whose file is missing, which must be counted and not taken for a header."""
        cell = _column([row], path)[0]
        if cell in place.found or (len(row) > 1 and (has_image_suffix(cell) or (numbered and cell.isdigit()))):
            return True
        others = [(at, each) for at, each in enumerate(row) if each and at != path]
        return not _names_paths(cell) and 2 * sum(each in values for each in others) > len(others)

    above = []
    for _, row in islice(grid.rows(), _MOST_ROWS_ABOVE):
        if is_data(row):
            break
        above.append(row)
    widths = Counter(map(len, data))

    def merit(at: int) -> tuple[bool, int, int]:
        return any(map(_names_paths, above[at][path : path + 1])), -abs(len(above[at]) - max(widths)), at

    titled = [at for at, row in enumerate(above) if len(row) > 1]
    if not titled:
        return len(above), []
    names = above[at := max(titled, key=merit)]
    if names[0] == "#" and grid.separator in _SPACES:  # a header written as a comment
        names = names[1:]
    names = names + [""] * (grid.written_width(at) - len(names))
    # R, among others, writes no name above the column of row names.
    if not grid.sheet and list(widths) == [len(names) + 1] and not any(map(_names_paths, names[path : path + 1])):
        names = ["", *names]
    return at + 1, names


def _filled(grid: Grid, path: int, place: Place) -> Table:
    above, names = _header(grid, path, place)
    widths = Counter(len(row) for row in grid.sample if _column([row], path)[0] in place.found)
    by_spaces, is_text = grid.separator in _SPACES, grid.separator is not None
    width = len(names) or (widths.most_common(1)[0][0] if by_spaces else max(widths))
    width = max(width, path + 1) if is_text else max(width, *widths)
    cells: list[list[str]] = [[] for _ in range(width)]
    lines = array("q")
    known: dict[str, str] = {}  # equal labels share one string, or a million rows would hold a million copies
    for line, row in islice(grid.rows(), above, None):
        if len(row) != width:
            if len(row) == 1 and row[0].startswith("#") and not has_image_suffix(row[0]):
                continue
            names_file = _column([row], path)[0] in place.found or any(map(has_image_suffix, row))
            if is_text and (len(row) > width or (by_spaces and len(row) > 1 and names_file)):
                raise InputError(
                    f"line {line} has {len(row)} cells, and the table has {width} columns.\n"
                    "Put quotation marks around a cell that holds the separator, and leave none out."
                )
            row = (row + [""] * width)[:width]
        if row == names + [""] * (width - len(names)):  # tables that were joined end to end
            continue
        lines.append(line)
        for at, cell in enumerate(row):
            cells[at].append(cell if at == path else known.setdefault(cell, cell))
    return Table((names + [""] * width)[:width], cells, lines, path, place, grid.separator, grid.sheet)
