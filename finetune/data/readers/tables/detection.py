"""Detects a table's structure: its separator or sheet, its header, and the column that names the image files.

The files on the disk decide. The right separator, and the right column, is the one whose cells name the most images.
"""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from finetune import limits
from finetune.data.listing import folded
from finetune.data.readers.base import NoImagesError
from finetune.data.readers.filesystem import has_image_suffix
from finetune.data.readers.tables.formats import ALIGNED, SPACE_SEPARATORS, RawTable, Row, TypedTable
from finetune.data.readers.tables.paths import ImageLocation, PathResolver
from finetune.data.readers.text import check_table_size
from finetune.errors import InputError, did_you_mean, join_names

_PATH_COLUMN_NAME = re.compile(r"(image|img|file|photo|picture)?[_.-]?(s|path|name|filename|filepath|file|id)?|fname")
_MAX_ROWS_BEFORE_DATA = 1000


@dataclass
class Table:
    """A table whose structure is known. Columns are referred to by their index.

    Attributes:
        names: The name of every column. It is empty if the column has none.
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

    def describe_cell(self, row: int, column: int) -> str:
        """Say where a cell is and what it holds, for an error message."""
        line_number = self.line_numbers[row]
        cell = self.columns[column][row]
        return f"line {line_number} has {cell!r} in {self.quote_name(column)}"

    def describe_columns(self) -> str:
        """Return a sentence that lists the columns, for an error message."""
        first_row = [cells[0] for cells in self.columns]
        return _describe_columns(self.names, first_row)

    def find_column(self, wanted: int | str, setting: str) -> int:
        """Return the index of the column that the setting `data.table.<setting>` gives by name or by number."""
        columns = range(len(self.names))
        names = [self.get_name(column) for column in columns]
        matches = _match_columns(names, wanted)
        if len(matches) == 1:
            return matches[0]
        if matches:
            problem = f"{len(matches)} columns are called {wanted!r}. Give a number. "
        else:
            suggestion = did_you_mean(str(wanted), self.names)
            problem = f"there is no column {wanted!r}. {suggestion}"
        raise InputError(f"data.table.{setting}: {problem}\n{self.describe_columns()}")


@dataclass
class _Candidate:
    """One way to parse the source, with the location of the files for every column that may name them."""

    raw: RawTable
    locations: dict[int, ImageLocation]

    @property
    def file_count(self) -> int:
        """The number of files that the best column names in the sample."""
        counts = [location.file_count for location in self.locations.values()]
        return max(counts, default=0)

    @property
    def regular_row_count(self) -> int:
        """The number of sampled rows that have the commonest number of cells."""
        widths = Counter(map(len, self.raw.sample))
        del widths[1]  # A row that the separator does not split says nothing for it.
        return max(widths.values())


def build_table(names: list[str], rows: Iterable[Iterable[Any]]) -> Table:
    """Make a table whose structure is known already. Its first column stands for the images, and is never empty."""
    raw = TypedTable(rows, names=names)
    return _load_rows(raw, 0, names, 0, ImageLocation(folders=(), matches={}))


def detect_table(parses: list[RawTable], resolver: PathResolver, path_setting: int | str | None) -> Table:
    """Choose among the parses of a source, and detect its structure. `path_setting` is `data.table.path`."""
    candidates = []
    for raw in parses:
        width = max(map(len, raw.sample), default=0)
        if width < 2:
            continue
        if width > limits.TABLE_COLUMNS and raw.separator in SPACE_SEPARATORS and len(parses) > 1:
            continue  # These are the words of a long cell.
        check_table_size(0, width)
        locations = {}
        for column in _list_possible_path_columns(raw, path_setting):
            cells = _get_cells(raw.sample, column)
            locations[column] = resolver.locate(cells)
        candidates.append(_Candidate(raw, locations))
    if not candidates:
        raise NoImagesError("it has no rows, or only one column. It needs a column of files and a column of labels.")

    best = _choose_candidate(candidates)
    _check_only_one_sheet_names_images(candidates, best)
    _check_images_were_found(best, path_setting, resolver)
    path_column = _choose_path_column(best)
    location = best.locations[path_column]
    skipped_rows, names = _detect_header(best.raw, path_column, location)
    names = _pad(names, _count_columns(best.raw, names, path_column, location))
    table = _load_rows(best.raw, skipped_rows, names, path_column, location)
    if not table.row_count:
        raise NoImagesError("it has no rows below its header.")
    return table


def _get_cell(row: Row, column: int) -> str:
    """Return a cell of a row, which may be too short to have it."""
    if column >= len(row):
        return ""
    return row[column]


def _get_cells(rows: list[Row], column: int) -> list[str]:
    return [_get_cell(row, column) for row in rows]


def _pad(row: Row, width: int) -> Row:
    """Add empty cells to a row that has fewer than `width`."""
    return row + [""] * (width - len(row))


def _match_columns(names: Row, wanted: int | str) -> list[int]:
    """Return the columns with a given number or name. Case and spaces are ignored if no name matches exactly."""
    if isinstance(wanted, int):
        exists = 0 <= wanted < len(names)
        return [wanted] if exists else []
    if wanted not in names:
        names = [folded(name) for name in names]
        wanted = folded(wanted)
    return [column for column, name in enumerate(names) if name == wanted]


def _is_path_column_name(name: str) -> bool:
    """Return whether a header cell is a common name for the column of images, such as `filename` or `image_id`."""
    return bool(name and _PATH_COLUMN_NAME.fullmatch(folded(name)))


def _has_image_suffixes(cells: Iterable[str]) -> bool:
    return any(has_image_suffix(cell) for cell in cells)


def _describe_columns(names: Row, example_row: Row) -> str:
    """Return a sentence that lists the columns by number and name. A column with no name shows an example."""
    descriptions = []
    named_examples = zip(names, example_row, strict=False)
    for column, (name, example) in enumerate(named_examples):
        description = name or f"no name, as in {example!r}"
        descriptions.append(f"{column} ({description})")
    return f"Its columns are {join_names(descriptions, 30)}."


def _list_possible_path_columns(raw: RawTable, path_setting: int | str | None) -> list[int]:
    """Return the columns that `data.table.path` may mean, or all columns if it is not set."""
    width = max(map(len, raw.sample))
    columns = range(width)
    if path_setting is None:
        return list(columns)
    if isinstance(path_setting, int):
        return [column for column in columns if column == path_setting]
    # The header is not known yet, so it is taken to be the first row that has this name.
    possible_headers = [raw.names] if raw.names else raw.sample
    for row in possible_headers:
        matches = _match_columns(row, path_setting)
        if matches:
            return matches
    return []


def _choose_candidate(candidates: list[_Candidate]) -> _Candidate:
    """Choose the parse that names the most files. If none names any, choose the most regular one, for the error."""
    best = max(candidates, key=lambda candidate: candidate.file_count)
    if not best.file_count:
        best = max(candidates, key=lambda candidate: candidate.regular_row_count)
    if best.raw.separator != ALIGNED:
        return best

    # In aligned columns, the longest cell may be followed by only one space. Then single spaces may fit better.
    tied = []
    for candidate in candidates:
        splits_at_spaces = candidate.raw.separator in SPACE_SEPARATORS
        if splits_at_spaces and candidate.file_count == best.file_count:
            tied.append(candidate)
    return max(tied, key=lambda candidate: candidate.regular_row_count)


def _check_only_one_sheet_names_images(candidates: list[_Candidate], best: _Candidate) -> None:
    """Refuse a workbook with several sheets of images, so that none of them is dropped silently."""
    # A few numbers on a sheet of notes may be the ids of images by chance.
    max_chance_matches = min(10, best.file_count / 2)
    sheets = []
    for candidate in candidates:
        if not candidate.raw.sheet:
            continue
        locations = candidate.locations.values()
        has_file_names = any(_has_image_suffixes(location.matches) for location in locations)
        if has_file_names or candidate.file_count > max_chance_matches:
            sheets.append(candidate.raw.sheet)
    if len(sheets) > 1:
        raise InputError(f"the sheets {join_names(sheets)} all name images. Save the one to use as a file of its own.")


def _check_images_were_found(
    candidate: _Candidate,
    path_setting: int | str | None,
    resolver: PathResolver,
) -> None:
    """Raise an error that lists the columns if none of them names an image."""
    if candidate.file_count:
        return
    widest_row = max(candidate.raw.sample[:20], key=len)
    columns = _describe_columns(candidate.raw.names or widest_row, widest_row)
    if not candidate.locations:
        raise NoImagesError(f"data.table.path: there is no column {path_setting!r}.\n{columns}")
    if len(candidate.raw.sample) == 1 and not _has_image_suffixes(widest_row) and candidate.raw.names is None:
        raise NoImagesError("it has no rows below its header.")
    subject = "no cell"
    if path_setting is not None:
        subject += " of data.table.path"
    example = next(filter(has_image_suffix, candidate.raw.sample[-1]), None)
    if example:
        subject += f", such as {example!r},"
    raise NoImagesError(f"{subject} names an image in or near {resolver.root}.\n{resolver.advise()} {columns}")


def _choose_path_column(candidate: _Candidate) -> int:
    """Choose the column that names the images. Raise an error if it, or its images' folder, is ambiguous."""
    raw = candidate.raw
    locations = candidate.locations
    # A column of a few labels such as 1, 2 and 3 may name images too, but far fewer.
    columns = []
    for column, location in locations.items():
        if 2 * location.file_count > candidate.file_count:
            columns.append(column)
    with_suffixes = []
    for column in columns:
        matched_cells = locations[column].matches
        if _has_image_suffixes(matched_cells):
            with_suffixes.append(column)
    columns = with_suffixes or columns
    first_column = columns[0]
    _, names = _detect_header(raw, first_column, locations[first_column])
    with_path_names = []
    for column in columns:
        name = _get_cell(names, column)
        if _is_path_column_name(name):
            with_path_names.append(column)
    columns = with_path_names or columns

    # Several columns are fine if they name the same files, as an id and a file name do.
    file_sequences = set()
    for column in columns:
        cells = _get_cells(raw.sample, column)
        matches = locations[column].matches
        files = tuple(map(matches.get, cells))
        file_sequences.add(files)
    if len(file_sequences) > 1:
        example_row = max(raw.sample[-5:], key=len)
        names = _pad(names, len(example_row))
        description = _describe_columns(names, example_row)
        raise InputError(
            f"the columns {join_names(columns)} all name images. Set data.table.path to one.\n{description}"
        )

    return columns[0]


def _get_matched_rows(raw: RawTable, path_column: int, location: ImageLocation) -> list[Row]:
    """Return the sampled rows whose image was found, which are certainly data."""
    matched_rows = []
    for row in raw.sample:
        path_cell = _get_cell(row, path_column)
        if path_cell in location.matches:
            matched_rows.append(row)
    return matched_rows


def _read_rows_before_data(raw: RawTable, path_column: int, location: ImageLocation) -> list[Row]:
    """Return the rows above the first data row: titles, comments and the header."""
    matched_rows = _get_matched_rows(raw, path_column, location)
    has_numeric_ids = all(row[path_column].isdigit() for row in matched_rows)

    def get_other_cells(row: Row) -> set[tuple[int, str]]:
        """Return the column and the text of a row's cells, without the path and the empty ones."""
        other_cells = set()
        for column, cell in enumerate(row):
            if cell and column != path_column:
                other_cells.add((column, cell))
        return other_cells

    data_cells: set[tuple[int, str]] = set()
    for row in matched_rows:
        data_cells |= get_other_cells(row)

    def is_data(row: Row) -> bool:
        path_cell = _get_cell(row, path_column)
        if path_cell in location.matches:
            return True
        # A row whose file is missing must be reported as that, and not be taken for a header.
        looks_like_id = has_numeric_ids and path_cell.isdigit()
        looks_like_path = looks_like_id or has_image_suffix(path_cell)
        if looks_like_path and len(row) > 1:
            return True
        if _is_path_column_name(path_cell):
            return False
        # It is also data if most of its other cells occur in the same columns of data rows.
        other_cells = get_other_cells(row)
        familiar_cells = other_cells & data_cells
        return 2 * len(familiar_cells) > len(other_cells)

    rows = []
    for _, row in islice(raw.iterate_rows(), _MAX_ROWS_BEFORE_DATA):
        if is_data(row):
            break
        rows.append(row)
    return rows


def _detect_header(raw: RawTable, path_column: int, location: ImageLocation) -> tuple[int, Row]:
    """Return the number of rows to skip before the data, and the column names. With no header, there are no names."""
    if raw.names is not None:
        return 0, [name.strip() for name in raw.names]
    rows = _read_rows_before_data(raw, path_column, location)
    matched_rows = _get_matched_rows(raw, path_column, location)
    data_widths = set(map(len, matched_rows))

    def score_as_header(index: int) -> tuple[bool, int, int]:
        """Prefer a row that names the path column, then one as wide as the data, then a later one."""
        row = rows[index]
        names_path_column = _is_path_column_name(_get_cell(row, path_column))
        width_difference = abs(len(row) - max(data_widths))
        return names_path_column, -width_difference, index

    def is_commented_header(index: int) -> bool:
        """Any sentence splits at spaces, so a comment must have a word for every column, and be last or name one."""
        words = [word.lstrip("# ") for word in rows[index] if word != "#"]
        is_last = index == len(rows) - 1
        return len(words) in data_widths and (is_last or _is_path_column_name(_get_cell(words, path_column)))

    possible_headers = []
    for index, row in enumerate(rows):
        is_comment = row[0].startswith("#") and raw.separator in SPACE_SEPARATORS
        if len(row) > 1 and (not is_comment or is_commented_header(index)):
            possible_headers.append(index)
    if not possible_headers:
        return len(rows), []
    header_index = max(possible_headers, key=score_as_header)
    names = rows[header_index]
    if names[0] == "#" and raw.separator in SPACE_SEPARATORS:
        names = names[1:]  # The header is written as a comment.
    names = _pad(names, raw.count_written_cells(header_index))

    # R, among others, writes no name above the column of row names.
    lacks_one_name = data_widths == {len(names) + 1}
    is_aligned = _is_path_column_name(_get_cell(names, path_column))
    if lacks_one_name and not is_aligned and not raw.sheet:
        names = ["", *names]
    following = rows[header_index + 1 :]
    comment_count = len(list(takewhile(lambda row: row[0].startswith("#"), following)))
    return header_index + 1 + comment_count, names


def _count_columns(raw: RawTable, names: Row, path_column: int, location: ImageLocation) -> int:
    """Decide how many columns the table has, from its header or else from its data rows."""
    matched_rows = _get_matched_rows(raw, path_column, location)
    row_widths = Counter(map(len, matched_rows))
    if raw.separator is None:
        # In a format that has cells of its own, a wide row cannot come from a stray separator.
        return max(len(names), *row_widths)
    if names:
        width = len(names)
    elif raw.separator in SPACE_SEPARATORS:
        width, _ = row_widths.most_common(1)[0]
    else:
        width = max(row_widths)
    return max(width, path_column + 1)


def _is_comment(row: Row) -> bool:
    if len(row) != 1:
        return False
    cell = row[0]
    return cell.startswith("#") and not has_image_suffix(cell)


def _is_malformed(
    row: Row,
    width: int,
    separator: str | None,
    path_column: int,
    location: ImageLocation,
) -> bool:
    """Return whether a row that does not have `width` cells could be misread if it were padded or cut."""
    if separator is None:
        return False
    if len(row) > width:
        return True
    if separator not in SPACE_SEPARATORS or len(row) == 1:
        return False
    # Spaces cannot mark an empty cell, so there is no telling which cell a short data row lacks.
    path_cell = _get_cell(row, path_column)
    return path_cell in location.matches or _has_image_suffixes(row)


def _load_rows(raw: RawTable, skipped_rows: int, names: Row, path_column: int, location: ImageLocation) -> Table:
    """Read all data rows into columns."""
    width = len(names)
    check_table_size(raw.max_row_count, width)
    columns: list[list[str]] = [[] for _ in range(width)]
    line_numbers = array("q")
    # Equal cells share one string. Otherwise a million rows would hold a million copies of a few labels.
    interned: dict[str, str] = {}
    data_rows = islice(raw.iterate_rows(), skipped_rows, None)
    for line_number, row in data_rows:
        if len(row) != width:
            if _is_comment(row):
                continue
            if _is_malformed(row, width, raw.separator, path_column, location):
                raise InputError(
                    f"line {line_number} has {len(row)} cells, and the table has {width} columns.\n"
                    "Put quotation marks around a cell that holds the separator, and leave none out."
                )
            row = _pad(row, width)[:width]
        if row == names and location.matches:
            continue  # The header is repeated where tables were concatenated.
        line_numbers.append(line_number)
        for column, cell in enumerate(row):
            if column != path_column:
                cell = interned.setdefault(cell, cell)
            columns[column].append(cell)
    return Table(
        names=names,
        columns=columns,
        line_numbers=line_numbers,
        path_column=path_column,
        location=location,
        separator=raw.separator,
        sheet=raw.sheet,
    )
