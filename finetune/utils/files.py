"""Atomic file writes, so that a reader sees the old content or the new, and CSV files that are safe to open."""

import csv
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from finetune.errors import TrainingError

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# This matches the names that `temporary_sibling` gives.
_TEMPORARY_GLOB = ".*." + "[0-9a-f]" * 8 + ".tmp"


def temporary_sibling(path: Path) -> Path:
    """Return a hidden, random name in the same folder, since a rename is atomic only within one filesystem."""
    token = secrets.token_hex(4)
    return path.with_name(f".{path.name}.{token}.tmp")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once the block has succeeded."""
    temporary = temporary_sibling(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        reason = error.strerror or error
        raise TrainingError(
            f"Could not write {path}: {reason}. Check the folder's free space and permissions."
        ) from error
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def _sync_folder(folder: Path) -> None:
    """Flush a folder's entries, so that a rename survives a power cut. Not every system allows this."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_temporaries(folder: Path) -> None:
    """Delete the temporary files that a killed process left. Nothing else may be writing in the folder."""
    for path in folder.glob(_TEMPORARY_GLOB):
        path.unlink()


def nearest_existing_parent(path: Path) -> Path:
    """Return the closest ancestor of `path` that exists."""
    parents = path.absolute().parents
    return next(parent for parent in parents if parent.exists())


def write_text(path: Path, text: str) -> None:
    """Write text atomically, as UTF-8."""
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def copy(source: Path, path: Path) -> None:
    """Copy `source` to `path` atomically."""
    with atomic_write(path) as temporary:
        shutil.copyfile(source, temporary)


def write_json(path: Path, value: Any) -> None:
    """Write indented JSON atomically."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    write_text(path, text + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Stream rows to a CSV file atomically. Text that a spreadsheet would run gets a leading apostrophe."""
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_cell, header))
        writer.writerows(map(_escape_cell, row) for row in rows)


def read_csv(path: Path) -> Iterator[dict[str, str]]:
    """Yield the rows that `write_csv` wrote. Raises `csv.Error` on reaching an incomplete row."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        reader = csv.reader(file, strict=True)
        header = next(reader, None)
        if header is None:
            raise csv.Error("it is empty")
        for row in reader:
            if not row:
                continue
            if len(row) != len(header):
                raise csv.Error(f"line {reader.line_num} has {len(row)} of {len(header)} cells")
            cells = map(unescape_cell, row)
            yield dict(zip(header, cells, strict=True))


def _escape_cell(cell: Any) -> Any:
    if isinstance(cell, str) and _is_formula(cell):
        return f"'{cell}"
    return cell


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `write_csv` puts before a formula."""
    if cell.startswith("'") and _is_formula(cell):
        return cell[1:]
    return cell


def _is_formula(cell: str) -> bool:
    # Leading apostrophes are ignored, so that a cell which really starts with '= survives the round trip.
    return cell.lstrip("'").startswith(_FORMULA_PREFIXES)
