"""Detects a table's structure: its separator or sheet, and the column that names the image files.

The files on the disk decide. The right separator, and the right column, is the one whose cells name the most images.
"""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from finetune import limits
from finetune.data.readers.base import NoImagesError
from finetune.data.readers.filesystem import has_image_suffix
from finetune.data.readers.tables.formats import ALIGNED, SPACE_SEPARATORS, RawTable, Row, TypedTable, get_cell, pad_row
from finetune.data.readers.tables.header import count_columns, detect_header, is_path_column_name
from finetune.data.readers.tables.paths import ImageLocation, PathResolver
from finetune.data.readers.tables.table import Table, describe_columns, match_columns
from finetune.data.readers.text import check_table_size
from finetune.errors import InputError, join_names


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
    no_location = ImageLocation(folders=(), matches={})
    return _load_rows(raw, skipped_rows=0, names=names, path_column=0, location=no_location)


def detect_table(parses: list[RawTable], resolver: PathResolver, path_setting: int | str | None) -> Table:
    """Choose among the parses of a source, and detect its structure. `path_setting` is `data.table.path`."""
    candidates = _list_candidates(parses, resolver, path_setting)
    if not candidates:
        raise NoImagesError("it has no rows, or only one column. It needs a column of files and a column of labels.")

    best = _choose_candidate(candidates)
    _check_only_one_sheet_names_images(candidates, best)
    _check_images_were_found(best, path_setting, resolver)
    path_column = _choose_path_column(best)
    location = best.locations[path_column]
    skipped_rows, names = detect_header(best.raw, path_column, location)
    width = count_columns(best.raw, names, path_column, location)
    names = pad_row(names, width)
    table = _load_rows(best.raw, skipped_rows, names, path_column, location)
    if not table.row_count:
        raise NoImagesError("it has no rows below its header.")
    return table


def _list_candidates(
    parses: list[RawTable], resolver: PathResolver, path_setting: int | str | None
) -> list[_Candidate]:
    """Look for the files of every possible path column, in each parse that has two columns or more."""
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
    return candidates


def _get_cells(rows: list[Row], column: int) -> list[str]:
    """Return one column's cell from every row."""
    return [get_cell(row, column) for row in rows]


def _has_any_image_suffix(cells: Iterable[str]) -> bool:
    """Return whether any of the cells ends in an image suffix, such as .jpg."""
    return any(has_image_suffix(cell) for cell in cells)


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
        matches = match_columns(row, path_setting)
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
        has_file_names = any(_has_any_image_suffix(location.matches) for location in locations)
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
    columns = describe_columns(candidate.raw.names or widest_row, widest_row)
    if not candidate.locations:
        raise NoImagesError(f"data.table.path: there is no column {path_setting!r}.\n{columns}")
    has_one_row = candidate.raw.names is None and len(candidate.raw.sample) == 1
    if has_one_row and not _has_any_image_suffix(widest_row):
        raise NoImagesError("it has no rows below its header.")
    subject = "no cell"
    if path_setting is not None:
        subject += " of data.table.path"
    example = next(filter(has_image_suffix, candidate.raw.sample[-1]), None)
    if example:
        subject += f", such as {example!r},"
    raise NoImagesError(f"{subject} names an image in or near {resolver.root}.\n{resolver.suggest_fix()} {columns}")


def _choose_path_column(candidate: _Candidate) -> int:
    """Choose the column that names the images. Raise an error if several columns name different ones."""
    locations = candidate.locations
    # A column of a few labels such as 1, 2 and 3 may name images too, but far fewer.
    columns = [column for column in locations if 2 * locations[column].file_count > candidate.file_count]

    with_suffixes = [column for column in columns if _has_any_image_suffix(locations[column].matches)]
    columns = with_suffixes or columns

    _, names = detect_header(candidate.raw, columns[0], locations[columns[0]])
    with_path_names = [column for column in columns if is_path_column_name(get_cell(names, column))]
    columns = with_path_names or columns

    _check_columns_name_same_files(candidate, columns, names)
    return columns[0]


def _check_columns_name_same_files(candidate: _Candidate, columns: list[int], names: Row) -> None:
    """Refuse several columns of images, unless they name the same files, as an id and a file name do."""
    sample = candidate.raw.sample
    file_sequences = set()
    for column in columns:
        matches = candidate.locations[column].matches
        files = tuple(matches.get(cell) for cell in _get_cells(sample, column))
        file_sequences.add(files)
    if len(file_sequences) > 1:
        example_row = max(sample[-5:], key=len)
        description = describe_columns(pad_row(names, len(example_row)), example_row)
        raise InputError(
            f"the columns {join_names(columns)} all name images. Set data.table.path to one.\n{description}"
        )


def _is_comment(row: Row) -> bool:
    """Return whether a row is a single cell that starts with # and is not the name of an image."""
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
    path_cell = get_cell(row, path_column)
    return path_cell in location.matches or _has_any_image_suffix(row)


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
                    "Put quotation marks around a cell that holds the separator, and leave no cell out."
                )
            row = pad_row(row, width)[:width]
        # A table from `build_table` has no location, and no header among its rows.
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
