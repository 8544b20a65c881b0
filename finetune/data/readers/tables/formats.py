"""Parses delimited text, Excel, Parquet, JSON Lines and DataFrames into rows of text."""

import codecs
import csv
import io
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from finetune.errors import InputError, first_line
from finetune.utils import files
from finetune.utils.console import note

_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_EXCEL_SUFFIXES = (".xlsx", ".xlsm")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = _DELIMITED_SUFFIXES + _EXCEL_SUFFIXES + _PARQUET_SUFFIXES + _JSON_LINES_SUFFIXES

ALIGNED = "  "  # stands for any run of two or more spaces, as between aligned columns
SPACE_SEPARATORS = (ALIGNED, " ")
# If several separators parse a file equally well, the earliest one wins.
_SEPARATORS = ("\t", ";", ",", "|", *SPACE_SEPARATORS)

_EXCEL_SEPARATOR_HINT = re.compile(r'"?sep=."?\s*', re.IGNORECASE)

_SAMPLED_FIRST_ROWS = 100
_SAMPLED_LATER_ROWS = 300

Row = list[str]
_Item = TypeVar("_Item")


class RawTable(ABC):
    """One way to parse a source into rows: with one separator, or from one sheet. Its header is not yet known.

    Attributes:
        sample: The first rows, and evenly spaced later ones.
        names: The column names, if the format itself has them. Otherwise any header is among the rows.
        separator: The separator, if the source is delimited text.
        sheet: The name of the sheet, if the source is a workbook.
    """

    sample: list[Row]
    names: Row | None = None
    separator: str | None = None
    sheet: str | None = None

    @abstractmethod
    def iterate_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield every row that is not empty, after the line number that an editor shows beside it."""

    def count_written_cells(self, row_index: int) -> int:
        """Count the cells that a row was written with, including empty ones at its end. Return 0 if that is unknown."""
        return 0


class _DelimitedTable(RawTable):
    """The lines of a text file, split at one separator. Only the sample is parsed until the rows are needed."""

    separator: str

    def __init__(self, lines: list[str], separator: str) -> None:
        self.separator = separator
        self._lines = lines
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
                if reader.line_num > line_number:
                    spanned_lines = self._lines[line_number - 1 : reader.line_num]
                    if self._has_unclosed_quote(spanned_lines):
                        raise csv.Error("a quotation mark is opened and not closed")
                row = _clean_row(cells)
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


class _TypedTable(RawTable):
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
            if row:
                self._numbered_rows.append((number, row))
        numbered_sample = _take_sample(self._numbered_rows)
        self.sample = [row for _, row in numbered_sample]

    def iterate_rows(self) -> Iterator[tuple[int, Row]]:
        return iter(self._numbered_rows)


def is_dataframe(source: Any) -> bool:
    """Return whether a source is a pandas DataFrame, without importing pandas."""
    return hasattr(source, "itertuples") and hasattr(source, "columns")


def parse_source(source: Any) -> list[RawTable]:
    """Parse a file or a DataFrame in every way that it might be meant."""
    if is_dataframe(source):
        return [_parse_dataframe(source)]
    suffix = source.suffix.lower()
    try:
        if suffix in _EXCEL_SUFFIXES:
            return _parse_workbook(source)
        if suffix in _PARQUET_SUFFIXES:
            return [_parse_parquet(source)]
        if suffix in _JSON_LINES_SUFFIXES:
            return [_parse_json_lines(source)]
        return _parse_delimited(source)
    except InputError:
        raise
    except Exception as error:  # Every library has its own exceptions for a damaged file.
        raise InputError(f"cannot read it: {first_line(error)}. Save it again, as CSV if need be.") from error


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


def _read_text(path: Path) -> str:
    """Read a file as UTF-16 if it starts like that, else as UTF-8, and failing that as Windows-1252."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
        return data.decode(encoding)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        note(f"{path.name} is not UTF-8, so it is read as Windows-1252. If its text looks wrong, save it as UTF-8.")
        return data.decode("cp1252")


def _parse_delimited(path: Path) -> list[RawTable]:
    """Return a table for every separator that occurs in a text file."""
    text = _read_text(path).rstrip("\x1a")  # the end-of-file mark of DOS
    lines = io.StringIO(text, newline="").readlines()
    if lines and _EXCEL_SEPARATOR_HINT.fullmatch(lines[0]):
        lines[0] = "\n"  # An empty line keeps the line numbers right.
    return [_DelimitedTable(lines, separator) for separator in _SEPARATORS if separator in text]


def _parse_workbook(path: Path) -> list[RawTable]:
    """Return a table for every sheet of an Excel workbook."""
    import openpyxl

    workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    tables: list[RawTable] = []
    try:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some programs write wrong dimensions, which would cut rows off.
            rows = (map(_get_displayed_value, cells) for cells in sheet.iter_rows())
            tables.append(_TypedTable(rows, sheet=sheet.title, unescape=True))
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
    """Read a Parquet file, one batch of rows at a time."""
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path)

    def iterate_values() -> Iterator[tuple[Any, ...]]:
        for batch in file.iter_batches():
            columns = [column.to_pylist() for column in batch.columns]
            yield from zip(*columns, strict=True)

    return _TypedTable(iterate_values(), names=file.schema_arrow.names)


def _parse_json_lines(path: Path) -> RawTable:
    """Read a JSON object from every line. The columns are all keys, in the order in which they first appear."""
    names: dict[str, None] = {}
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # so that 1.10 stays 1.10

    def iterate_values() -> Iterator[list[Any]]:
        lines = io.StringIO(_read_text(path), newline=None)
        for number, line in enumerate(lines, start=1):
            try:
                record = decoder.decode(line) if line.strip() else {}
                names.update(dict.fromkeys(record.keys()))
            except (ValueError, AttributeError) as error:
                raise InputError(f"line {number} is not one JSON object. Fix that line.") from error
            yield [record.get(name) for name in names]

    table = _TypedTable(iterate_values())
    table.names = list(names)  # They are complete only once every line has been read.
    return table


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
    return _TypedTable(rows, names=names)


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


def _take_sample(items: list[_Item]) -> list[_Item]:
    """Return the first items, and evenly spaced later ones."""
    step = len(items) // _SAMPLED_LATER_ROWS + 1
    first_items = items[:_SAMPLED_FIRST_ROWS]
    later_items = items[_SAMPLED_FIRST_ROWS::step]
    return first_items + later_items
