"""Detects a table's header, which may be missing, or may have titles and comments around it.

The column of paths is known by now. A row whose image was found is certainly data, so such rows show what the others
should look like.
"""

import re
from collections import Counter
from itertools import islice

from finetune.data.listing import folded
from finetune.data.readers.filesystem import has_image_suffix
from finetune.data.readers.tables.formats import SPACE_SEPARATORS, RawTable, Row, get_cell, pad_row
from finetune.data.readers.tables.paths import ImageLocation

_PATH_COLUMN_NAME = re.compile(r"(image|img|file|photo|picture)?[_.-]?(s|path|name|filename|filepath|file|id)?|fname")
_MAX_ROWS_BEFORE_DATA = 1000


def is_path_column_name(name: str) -> bool:
    """Return whether a header cell is a common name for the column of images, such as `filename` or `image_id`."""
    return bool(name and _PATH_COLUMN_NAME.fullmatch(folded(name)))


def detect_header(raw: RawTable, path_column: int, location: ImageLocation) -> tuple[int, Row]:
    """Return the number of rows to skip before the data, and the column names. With no header, there are no names."""
    if raw.names is not None:
        return 0, [name.strip() for name in raw.names]
    rows = _read_rows_before_data(raw, path_column, location)
    matched_rows = _list_matched_rows(raw, path_column, location)
    data_widths = set(map(len, matched_rows))
    splits_at_spaces = raw.separator in SPACE_SEPARATORS
    header_index = _choose_header_row(rows, path_column, data_widths, splits_at_spaces)
    if header_index is None:
        return len(rows), []

    names = rows[header_index]
    if names[0] == "#" and splits_at_spaces:
        names = names[1:]  # The header is written as a comment.
    names = pad_row(names, raw.count_written_cells(header_index))

    # R, among others, writes no name above the column of row names.
    lacks_one_name = data_widths == {len(names) + 1}
    names_path_column = is_path_column_name(get_cell(names, path_column))
    if lacks_one_name and not names_path_column and not raw.sheet:
        names = ["", *names]

    # Only comments are skipped below the header. Any other row may be data whose file is missing.
    skipped_rows = header_index + 1
    while skipped_rows < len(rows) and rows[skipped_rows][0].startswith("#"):
        skipped_rows += 1
    return skipped_rows, names


def count_columns(raw: RawTable, names: Row, path_column: int, location: ImageLocation) -> int:
    """Decide how many columns the table has, from its header or else from its data rows."""
    matched_rows = _list_matched_rows(raw, path_column, location)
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


def _list_matched_rows(raw: RawTable, path_column: int, location: ImageLocation) -> list[Row]:
    """Return the sampled rows whose image was found, which are certainly data."""
    return [row for row in raw.sample if get_cell(row, path_column) in location.matches]


def _read_rows_before_data(raw: RawTable, path_column: int, location: ImageLocation) -> list[Row]:
    """Return the rows above the first data row: titles, comments and the header."""
    matched_rows = _list_matched_rows(raw, path_column, location)
    has_numeric_ids = all(row[path_column].isdigit() for row in matched_rows)
    data_cells: set[tuple[int, str]] = set()
    for row in matched_rows:
        data_cells |= _collect_other_cells(row, path_column)

    def is_data(row: Row) -> bool:
        path_cell = get_cell(row, path_column)
        if path_cell in location.matches:
            return True
        # A row whose file is missing must be reported as that, and not be taken for a header.
        looks_like_id = has_numeric_ids and path_cell.isdigit()
        looks_like_path = looks_like_id or has_image_suffix(path_cell)
        if looks_like_path and len(row) > 1:
            return True
        if is_path_column_name(path_cell):
            return False
        # Labels recur from row to row, and the names in a header do not.
        other_cells = _collect_other_cells(row, path_column)
        recurring_cells = other_cells & data_cells
        return 2 * len(recurring_cells) > len(other_cells)

    rows = []
    for _, row in islice(raw.iterate_rows(), _MAX_ROWS_BEFORE_DATA):
        if is_data(row):
            break
        rows.append(row)
    return rows


def _collect_other_cells(row: Row, path_column: int) -> set[tuple[int, str]]:
    """Return the column and the text of a row's cells, without the path and the empty ones."""
    return {(column, cell) for column, cell in enumerate(row) if cell and column != path_column}


def _choose_header_row(rows: list[Row], path_column: int, data_widths: set[int], splits_at_spaces: bool) -> int | None:
    """Return the index of the header among the rows above the data, or None if they are all titles or comments."""

    def is_commented_header(index: int) -> bool:
        """Return whether a comment has a word for every column, and is the last row or names the path column."""
        words = [word.lstrip("# ") for word in rows[index] if word != "#"]
        is_last = index == len(rows) - 1
        names_path_column = is_path_column_name(get_cell(words, path_column))
        return len(words) in data_widths and (is_last or names_path_column)

    def score_as_header(index: int) -> tuple[bool, int, int]:
        """Prefer a row that names the path column, then one as wide as the data, then a later one."""
        row = rows[index]
        names_path_column = is_path_column_name(get_cell(row, path_column))
        width_difference = abs(len(row) - max(data_widths))
        return names_path_column, -width_difference, index

    possible_headers = []
    for index, row in enumerate(rows):
        # Any sentence splits at spaces, so there it takes more than several cells to make a comment a header.
        is_comment = splits_at_spaces and row[0].startswith("#")
        if len(row) > 1 and (not is_comment or is_commented_header(index)):
            possible_headers.append(index)
    return max(possible_headers, key=score_as_header, default=None)
