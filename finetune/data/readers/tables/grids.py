"""A table's file, or a DataFrame, as rows of text."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from finetune.errors import InputError, first_line
from finetune.utils import files
from finetune.utils.console import note

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm", ".parquet", ".pq", ".jsonl", ".ndjson")
_FIRST_ROWS, _SPREAD_ROWS = 100, 300
# In order of preference, where several read a file equally well.
_SEPARATORS = ("\t", ";", ",", "|", "  ", " ")

Row = list[str]
Numbered = Iterator[tuple[int, Row]]  # each row that is not empty, with the number that an editor shows beside it


@dataclass(frozen=True)
class Grid:
    """One way to read a source: with one separator, or one sheet. `sample` is its first rows and some from all over.

    `names` are set where the format itself names the columns. Otherwise any header is among the rows.
    """

    rows: Callable[[], Numbered]
    sample: list[Row]
    names: Row | None = None
    separator: str | None = None
    sheet: str | None = None
    # How many cells one of the first rows was written with, counting empty ones at its end.
    written_width: Callable[[int], int] = lambda _row: 0


def is_frame(source: Any) -> bool:
    return hasattr(source, "itertuples") and hasattr(source, "columns")


def grids(source: Any) -> list[Grid]:
    """The ways in which the source might be meant."""
    if is_frame(source):
        return [_frame(source)]
    readers = {".xlsx": _sheets, ".xlsm": _sheets, ".parquet": _parquet, ".pq": _parquet}
    readers |= {".jsonl": _json_lines, ".ndjson": _json_lines}
    try:
        return readers.get(source.suffix.lower(), _delimited)(source)
    except InputError:
        raise
    except Exception as error:  # each library has its own for a damaged file
        raise InputError(f"cannot read it: {first_line(error)}. Save it again, as CSV if need be.") from error


def _text(path: Path) -> str:
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    if b"\0" in content[:2]:
        return content.decode("utf-16-le" if content[0] else "utf-16-be")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        note(f"{path.name} is not UTF-8, so it is read as Windows-1252. If its text looks wrong, save it as UTF-8.")
        return content.decode("cp1252")


def _delimited(path: Path) -> list[Grid]:
    text = _text(path).rstrip("\x1a")
    lines = io.StringIO(text, newline="").readlines()
    if lines and re.fullmatch(r'"?sep=."?\s*', lines[0], re.IGNORECASE):  # Excel's hint
        lines[0] = "\n"

    def rows(separator: str) -> Numbered:
        reader = csv.reader(_prepared(lines, separator), **_dialect(separator))
        start = 1
        try:
            for row in reader:
                if reader.line_num > start and _ran_on(lines[start - 1 : reader.line_num], separator):
                    raise csv.Error("a quotation mark is opened and not closed")
                if cleaned := _cleaned(row):
                    yield start, cleaned
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"line {start}: {error}. Mend that line.") from error

    def sample(separator: str) -> list[Row]:
        split = (next(csv.reader([line], **_dialect(separator)), []) for line in _prepared(_some(lines), separator))
        return [cleaned for row in split if (cleaned := _cleaned(row))]

    def written_width(separator: str, at: int) -> int:
        written = (row for row in csv.reader(_prepared(lines, separator), **_dialect(separator)) if _cleaned(row))
        return 0 if separator.isspace() and separator != "\t" else len(next(islice(written, at, None)))

    return [
        Grid(partial(rows, each), sample(each), None, each, None, partial(written_width, each))
        for each in _SEPARATORS
        if each in text
    ]


def _dialect(separator: str) -> dict[str, Any]:
    return {"delimiter": "\t" if separator == "  " else separator, "skipinitialspace": True}


def _prepared(lines: list[str], separator: str) -> Iterable[str]:
    if separator == "  ":
        return (re.sub(r" {2,}", "\t", line.strip(" ")) for line in lines)
    return lines


def _ran_on(lines: list[str], separator: str) -> bool:
    """Whether a row of several lines has swallowed other rows, as it does after a stray quotation mark."""
    text = "".join(_prepared(lines, separator))
    try:
        next(csv.reader([re.sub(r'" +(?=[\t;,|\r\n])', '"', text)], strict=True, **_dialect(separator)))
    except csv.Error:
        return True
    return False


def _sheets(path: Path) -> list[Grid]:
    import openpyxl

    def shown(cell: Any) -> Any:
        padded = isinstance(cell.value, int) and re.fullmatch("0{2,}", cell.number_format or "")
        return str(cell.value).zfill(len(cell.number_format)) if padded else cell.value

    book, found = openpyxl.load_workbook(path, read_only=True, data_only=True), []
    try:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs write wrong ones, which would cut rows off
            found.append(_typed(([shown(cell) for cell in row] for row in sheet.iter_rows()), sheet=sheet.title))
    finally:
        book.close()
    return found


def _parquet(path: Path) -> list[Grid]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path)
    batches = (zip(*(column.to_pylist() for column in batch.columns), strict=True) for batch in file.iter_batches())
    return [_typed(chain.from_iterable(batches), file.schema_arrow.names)]


def _json_lines(path: Path) -> list[Grid]:
    names: dict[str, None] = {}
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # so that 1.10 stays 1.10

    def rows() -> Iterator[list[Any]]:
        for number, line in enumerate(io.StringIO(_text(path), newline=None), start=1):
            try:
                record = decoder.decode(line) if line.strip() else {}
                names.update(dict.fromkeys(record.keys()))
            except (ValueError, AttributeError) as error:
                raise InputError(f"line {number} is not one JSON object. Mend that line.") from error
            yield [record.get(name) for name in names]

    grid = _typed(rows(), verbatim=True)
    return [Grid(grid.rows, grid.sample, list(names))]


def _frame(frame: Any) -> Grid:
    if frame.index.name is not None or frame.index.dtype.kind == "O":  # it may be what names the files
        frame = frame.reset_index(allow_duplicates=True)
    frame = frame.astype(object).where(frame.notna(), None)
    return _typed(frame.itertuples(index=False, name=None), [str(name) for name in frame.columns])


def _typed(
    rows: Iterable[Iterable[Any]], names: Row | None = None, sheet: str | None = None, verbatim: bool = False
) -> Grid:
    cleaned = (_cleaned(map(as_text, row), verbatim or names is not None) for row in rows)
    numbered = [(number, row) for number, row in enumerate(cleaned, start=1) if row]
    return Grid(numbered.__iter__, [row for _, row in _some(numbered)], names, sheet=sheet)


def as_text(value: Any) -> str:
    """A value as a CSV would hold it. A whole number loses its `.0`, which a column with gaps gives it."""
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | set):
        return json.dumps([as_text(each) for each in value], ensure_ascii=False)
    if isinstance(value, float):
        return "" if value != value else str(int(value)) if value.is_integer() else repr(value)
    return "" if value is None or isinstance(value, bytes | dict) else str(value)


def _cleaned(cells: Iterable[str], verbatim: bool = False) -> Row:
    """Without stray spaces, empty cells at the end, or the apostrophes that keep a spreadsheet from running a cell."""
    row = [cell.strip().strip("\ufeff\u200b") for cell in cells]
    while row and not row[-1]:
        row.pop()
    return row if verbatim else [files.unescape_cell(cell) if cell[:1] == "'" else cell for cell in row]


def _some(rows: list[Any]) -> list[Any]:
    return rows[:_FIRST_ROWS] + rows[_FIRST_ROWS :: len(rows) // _SPREAD_ROWS + 1]
