"""Parses delimited text, Excel, Parquet, JSON and DataFrames into rows of text."""

import csv
import io
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from finetune import limits
from finetune.data import archives
from finetune.data.readers.base import NoImagesError
from finetune.data.readers.text import check_lines, check_table_size, parse_json, read_json, read_text
from finetune.errors import InputError, first_line
from finetune.utils import files

_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_EXCEL_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = _DELIMITED_SUFFIXES + _EXCEL_SUFFIXES + PARQUET_SUFFIXES + _JSON_LINES_SUFFIXES + (".json",)

ALIGNED = "  "  # stands for any run of two or more spaces, as between aligned columns
SPACE_SEPARATORS = (ALIGNED, " ")
# If several separators parse a file equally well, the earliest one wins.
_SEPARATORS = ("\t", ";", ",", "|", *SPACE_SEPARATORS)

_EXCEL_SEPARATOR_HINT = re.compile(r'"?sep=."?\s*', re.IGNORECASE)

_SAMPLED_FIRST_ROWS = 100
_SAMPLED_LATER_ROWS = 300
_PARQUET_BATCH_ROWS = 1024

Row = list[str]
_Item = TypeVar("_Item")


class RawTable(ABC):
    """One way to parse a source into rows: with one separator, or from one sheet. Its header is not yet known.

    Attributes:
        sample: The first rows, and evenly spaced later ones.
        names: The column names, if the format itself has them. Otherwise any header is among the rows.
        separator: The separator, if the source is delimited text.
        sheet: The name of the sheet, if the source is a workbook.
        max_row_count: An upper bound on the number of rows.
    """

    sample: list[Row]
    max_row_count: int
    names: Row | None = None
    separator: str | None = None
    sheet: str | None = None

    @abstractmethod
    def iterate_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield the line number, as an editor shows it, and the cells of every row that is not empty."""

    def count_written_cells(self, row_index: int) -> int:
        """Count the cells that a row was written with, including empty ones at its end. Return 0 if that is unknown."""
        return 0


class _DelimitedTable(RawTable):
    """The lines of a text file, split at one separator. Only the sample is parsed until the rows are needed."""

    separator: str

    def __init__(self, lines: list[str], separator: str) -> None:
        self.separator = separator
        self._lines = lines
        self.max_row_count = len(lines)
        self._has_long_lines = max(map(len, lines), default=0) > limits.CELL_CHARACTERS
        self.sample = []
        # The sampled lines are not consecutive, so every one is parsed on its own.
        for line in self._normalize(_take_sample(lines)):
            reader = self._make_reader([line])
            cells: Row = next(reader, [])
            row = _clean_row(cells)
            if row:
                self.sample.append(row)

    def iterate_rows(self) -> Iterator[tuple[int, Row]]:
        reader = self._make_reader(self._normalize(self._lines))
        line_number = 1
        try:
            for cells in reader:
                spans_lines = reader.line_num > line_number
                if spans_lines:
                    spanned_lines = self._lines[line_number - 1 : reader.line_num]
                    if self._has_unclosed_quote(spanned_lines):
                        raise csv.Error("a quotation mark is opened and not closed")
                row = _clean_row(cells)
                if self._has_long_lines or spans_lines:
                    _check_cell_lengths(row, line_number)
                if row:
                    yield line_number, row
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"line {line_number}: {error}. Fix that line.") from error

    def count_written_cells(self, row_index: int) -> int:
        if self.separator in SPACE_SEPARATORS:
            return 0
        rows = filter(_clean_row, self._make_reader(self._lines))
        cells = next(islice(rows, row_index, None))
        return len(cells)

    def _normalize(self, lines: list[str]) -> Iterable[str]:
        """Replace the runs of spaces between aligned columns with tabs, as `csv` splits at one character only."""
        if self.separator == ALIGNED:
            return (re.sub(r" {2,}", "\t", line.strip(" ")) for line in lines)
        return lines

    def _make_reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        """Return a `csv.reader` of normalized lines."""
        delimiter = "\t" if self.separator == ALIGNED else self.separator
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)

    def _has_unclosed_quote(self, lines: list[str]) -> bool:
        """Return whether a row of several lines has swallowed other rows, as it does after a stray quotation mark."""
        text = "".join(self._normalize(lines))
        # Strict parsing would also refuse spaces after a closing quote, which are harmless.
        text = re.sub(r'" +(?=[\t;,|\r\n])', '"', text)
        try:
            next(self._make_reader([text], strict=True))
        except csv.Error:
            return True
        return False


class TypedTable(RawTable):
    """Rows of Python values, from a format that has types, converted to text.

    With `unescape`, the apostrophes that keep a spreadsheet from running a cell as a formula are removed.
    """

    def __init__(
        self,
        rows: Iterable[Iterable[Any]],
        *,
        names: Row | None = None,
        sheet: str | None = None,
        unescape: bool = False,
    ) -> None:
        self.names = names
        self.sheet = sheet
        self._numbered_rows = []
        for number, values in enumerate(rows, start=1):
            row = _clean_row(map(to_text, values), unescape)
            check_table_size(number, len(row))
            _check_cell_lengths(row, number)
            if row:
                self._numbered_rows.append((number, row))
        self.max_row_count = len(self._numbered_rows)
        numbered_sample = _take_sample(self._numbered_rows)
        self.sample = [row for _, row in numbered_sample]

    def iterate_rows(self) -> Iterator[tuple[int, Row]]:
        return iter(self._numbered_rows)


def is_dataframe(source: Any) -> bool:
    """Return whether a source is a pandas DataFrame, without importing pandas."""
    return hasattr(source, "itertuples") and hasattr(source, "columns")


@contextmanager
def reading_errors() -> Iterator[None]:
    """Turn a library's failure on a damaged file into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Every library has its own exceptions.
        raise InputError(f"cannot read it: {first_line(error)}. Save it again, as CSV if need be.") from error


def parse_source(source: Any, encoding: str | None) -> list[RawTable]:
    """Parse a file or a DataFrame in every way that it might be meant."""
    if is_dataframe(source):
        return [_parse_dataframe(source)]
    suffix = source.suffix.lower()
    with reading_errors():
        if suffix in _EXCEL_SUFFIXES:
            return _parse_workbook(source)
        if suffix in PARQUET_SUFFIXES:
            return [_parse_parquet(source)]
        if suffix == ".json":
            return [_parse_json(source, encoding)]
        check_lines(source)
        if suffix in _JSON_LINES_SUFFIXES:
            return [parse_records(_read_json_lines(source, encoding))]
        return _parse_delimited(source, encoding)


def parse_records(records: Iterable[dict[str, Any]]) -> RawTable:
    """Make a table with a row for every record. The columns are all keys, in the order in which they first appear."""
    names: dict[str, None] = {}

    def iterate_values() -> Iterator[list[Any]]:
        for record in records:
            names.update(dict.fromkeys(record))
            yield [record.get(name) for name in names]

    table = TypedTable(iterate_values())
    table.names = list(names)  # They are complete only once every record has been read.
    return table


def iterate_parquet_rows(file: Any, names: list[str] | None = None) -> Iterator[tuple[Any, ...]]:
    """Yield the values in some columns of a `ParquetFile`, reading one batch of rows at a time."""
    for batch in file.iter_batches(batch_size=_PARQUET_BATCH_ROWS, columns=names):
        columns = [column.to_pylist() for column in batch.columns]
        yield from zip(*columns, strict=True)


def to_text(value: Any) -> str:
    """Format a value as a CSV file would hold it. A missing value, bytes and a dict become empty."""
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | set):
        items = [to_text(item) for item in value]
        return json.dumps(items, ensure_ascii=False)
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        # An integer column with missing values is stored as floats, so a whole number loses its `.0`.
        if value.is_integer():
            return str(int(value))
        return repr(value)
    if value is None or isinstance(value, bytes | dict):
        return ""
    return str(value)


def get_cell(row: Row, column: int) -> str:
    """Return a cell of a row, which may be too short to have it."""
    if column >= len(row):
        return ""
    return row[column]


def pad_row(row: Row, width: int) -> Row:
    """Add empty cells to a row that has fewer than `width`."""
    return row + [""] * (width - len(row))


def _parse_delimited(path: Path, encoding: str | None) -> list[RawTable]:
    """Return a table for every separator that occurs in a text file."""
    text = read_text(path, encoding).rstrip("\x1a")  # the end-of-file mark of DOS
    lines = io.StringIO(text, newline="").readlines()
    if lines and _EXCEL_SEPARATOR_HINT.fullmatch(lines[0]):
        lines[0] = "\n"  # An empty line keeps the line numbers right.
    # The `csv` module has one limit for the whole process, so it is only ever raised. Ours is applied to each row.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.TABLE_LINE_BYTES))
    return [_DelimitedTable(lines, separator) for separator in _SEPARATORS if separator in text]


def _parse_workbook(path: Path) -> list[RawTable]:
    """Return a table for every sheet of an Excel workbook."""
    import openpyxl

    file = io.BytesIO(archives.read_bytes(path))
    archives.read_members(file, archives.get_size(path), "the workbook")  # This checks its unpacked size.
    workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    tables: list[RawTable] = []
    try:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some programs write wrong dimensions, which would cut rows off.
            rows = (map(_get_displayed_value, cells) for cells in sheet.iter_rows())
            tables.append(TypedTable(rows, sheet=sheet.title, unescape=True))
    finally:
        workbook.close()
    return tables


def _get_displayed_value(cell: Any) -> Any:
    """Return an Excel cell's value, with the leading zeros that its number format shows, as in 007."""
    if not isinstance(cell.value, int):
        return cell.value
    number_format = cell.number_format or ""
    if re.fullmatch("0{2,}", number_format):
        return str(cell.value).zfill(len(number_format))
    return cell.value


def _parse_parquet(path: Path) -> RawTable:
    """Read all columns of a Parquet file."""
    import pyarrow.parquet

    with archives.open_stream(path) as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        names = file.schema_arrow.names
        check_table_size(file.metadata.num_rows, len(names))
        return TypedTable(iterate_parquet_rows(file), names=names)


def _parse_json(path: Path, encoding: str | None) -> RawTable:
    """Read a JSON file that holds a list with an object for every row."""
    records = read_json(path, encoding)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise NoImagesError("it is not a COCO file, a Label Studio export, or a list with an object for each image.")
    return parse_records(records)


def _read_json_lines(path: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
    """Yield the JSON object on every line, and an empty one for an empty line."""
    lines = io.StringIO(read_text(path, encoding), newline=None)
    for number, line in enumerate(lines, start=1):
        try:
            record = parse_json(line) if line.strip() else {}
        except json.JSONDecodeError:
            record = None
        if not isinstance(record, dict):
            raise InputError(f"line {number} is not one JSON object. Fix that line.")
        yield record


def _parse_dataframe(frame: Any) -> RawTable:
    """Convert a DataFrame. An index that has a name or holds text becomes a column, as it may name the files."""
    index = frame.index
    holds_text = index.dtype.kind == "O"
    if holds_text or index.name is not None:
        frame = frame.reset_index(allow_duplicates=True)
    is_present = frame.notna()
    frame = frame.astype(object).where(is_present, None)
    names = [str(name) for name in frame.columns]
    rows = frame.itertuples(index=False, name=None)
    return TypedTable(rows, names=names)


def _clean_row(cells: Iterable[str], unescape: bool = True) -> Row:
    """Strip the cells, and drop empty ones at the end. With `unescape`, undo the escaping of spreadsheet formulas."""
    row = [cell.strip().strip("\ufeff\u200b") for cell in cells]
    while row and not row[-1]:
        row.pop()
    if unescape:
        for column, cell in enumerate(row):
            if cell.startswith("'"):
                row[column] = files.unescape_cell(cell)
    return row


def _check_cell_lengths(row: Row, line_number: int) -> None:
    """Refuse a row with a cell that is past the limit on length."""
    if row and max(map(len, row)) > limits.CELL_CHARACTERS:
        raise InputError(
            f"line {line_number} has a cell of more than {limits.CELL_CHARACTERS:,} characters, which is the limit. "
            "Shorten that cell, or remove its column."
        )


def _take_sample(items: list[_Item]) -> list[_Item]:
    """Return the first items, and evenly spaced later ones."""
    step = len(items) // _SAMPLED_LATER_ROWS + 1
    first_items = items[:_SAMPLED_FIRST_ROWS]
    later_items = items[_SAMPLED_FIRST_ROWS::step]
    return first_items + later_items
