"""Reads a label file's text, and JSON, within the limits on input."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import charset_normalizer

from finetune import limits
from finetune.data import archives
from finetune.errors import InputError
from finetune.utils.console import note

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_HEAD_BYTES = 65_536
# Nearly any bytes are valid Windows-1252. These are what other encodings look like in it, and Western text does not.
_GARBLED = re.compile(
    r"[À-ÿ]{4}"  # a run of accented letters
    r"|(?<![!-+\-./-:<-{}~\x80-\uffff])[¡-ÿ]{2,}(?![!-+\-./-:<-{}~\x80-\uffff])"  # a word with no plain character
    r"|[¤¦¨¬¯¸ƒ†‡ˆ˜‰¹³¶¼½¾¥¢§£€”„](?<!\d.)(?<!\W„)[^\W\d_]"  # a symbol inside a word  # noqa: RUF001
    r"|[a-z][ŠŒŽŸ]|[àèìòù]{2}"  # a capital inside a word, or two grave accents
    r"|[ÃÂÅÐÑ][¡-¿]|â€"  # UTF-8, in a file that mixes two encodings
)
_ENCODING_ADVICE = "Set data.table.encoding to its encoding, such as cp1251 or shift_jis, or save it as UTF-8."


def read_text(path: Path, encoding: str | None) -> str:
    """Return a file's text. `encoding` is the value of `data.table.encoding`."""
    try:
        data = archives.read_bytes(path)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}.") from error
    if encoding:
        try:
            return data.decode(encoding).removeprefix("\ufeff")
        except UnicodeError as error:
            raise InputError(
                f"data.table.encoding is {encoding}, but the file is not: {error}. Correct that setting, or remove it."
            ) from error
    return _decode_unknown_encoding(data, path.name)


def _decode_unknown_encoding(data: bytes, file_name: str) -> str:
    """Decode a file as UTF-8, UTF-16 or Windows-1252. Refuse it if it seems to be in any other encoding."""
    # The library judges by how much a text looks like prose, which a table does not. So no decoding is ruled out for
    # that, and valid UTF-8 comes first.
    matches = charset_normalizer.from_bytes(data, threshold=1e6, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    # NUL characters show that UTF-16 was decoded byte by byte.
    readable = (match for match in matches if "\0" not in str(match)[:10])
    match = min(readable, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if match is None:
        raise InputError(f"it is not UTF-8, UTF-16 or Windows-1252 text.\n{_ENCODING_ADVICE}")
    text = str(match)
    if match.encoding == "cp1252" and not text.isascii():
        garbled = _GARBLED.search(text)
        if garbled:
            raise InputError(f"it is not UTF-8, and as Windows-1252 it would hold {garbled[0]!r}.\n{_ENCODING_ADVICE}")
        note(f"{file_name} is not UTF-8, so it is read as Windows-1252. If that is wrong, set data.table.encoding.")
    return text


def read_head(path: Path) -> str:
    """Return the ASCII characters at the start of a file, which is enough to tell its format by."""
    try:
        with archives.open_stream(path) as stream:
            data = stream.read(_HEAD_BYTES)
    except Exception:  # The reader that gets the file will say what is wrong with it.
        return ""
    return data.replace(b"\0", b"").decode("ascii", errors="ignore").lstrip()


def check_lines(path: Path) -> None:
    """Refuse a text file with too many lines, or too long a line, before it is loaded."""
    line_count = 0
    with archives.open_stream(path) as stream:
        for chunk in iter(partial(stream.read, limits.TABLE_LINE_BYTES), b""):
            line_ends = max(chunk.count(b"\n"), chunk.count(b"\r"))
            if not line_ends and len(chunk) == limits.TABLE_LINE_BYTES:
                raise InputError(f"it has a line of more than {limits.TABLE_LINE_BYTES:,} bytes, which is the limit.")
            line_count += line_ends
            check_table_size(line_count, 1)


def check_table_size(row_count: int, column_count: int) -> None:
    """Refuse a table that is past the limit on rows, columns or cells."""
    if row_count > limits.TABLE_ROWS:
        raise InputError(f"it has more than {limits.TABLE_ROWS:,} rows, which is the limit.")
    if column_count > limits.TABLE_COLUMNS:
        raise InputError(f"it has more than {limits.TABLE_COLUMNS:,} columns, which is the limit.")
    if row_count * column_count > limits.TABLE_CELLS:
        raise InputError(f"it has more than {limits.TABLE_CELLS:,} cells, which is the limit.")


def parse_json(text: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse JSON, with its numbers left as text so that 1.10 stays 1.10. Invalid JSON raises a `ValueError`."""
    too_deep = f"its JSON is nested more than {limits.NESTING} deep, which is the limit."
    try:
        value = json.loads(text, parse_int=str, parse_float=str, object_hook=object_hook)
    except RecursionError as error:
        raise InputError(too_deep) from error
    may_be_too_deep = text.count("[") + text.count("{") > limits.NESTING
    if may_be_too_deep and _measure_depth(value) > limits.NESTING:
        raise InputError(too_deep)
    return value


def read_json(path: Path, encoding: str | None, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Read a JSON file as `parse_json` does."""
    try:
        return parse_json(read_text(path, encoding), object_hook)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno} is not valid JSON ({error.msg}). Export it again.") from error


def _measure_depth(value: Any) -> int:
    """Return how deeply the lists and objects of a JSON value are nested."""
    depth = 0
    level = [value] if isinstance(value, list | dict) else []
    while level:
        depth += 1
        next_level = []
        for container in level:
            children = container.values() if isinstance(container, dict) else container
            next_level += [child for child in children if isinstance(child, list | dict)]
        level = next_level
    return depth
