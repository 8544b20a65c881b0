"""Writing files so that a reader sees the old content or the new, never a part."""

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

# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def temporary_sibling(path: Path) -> Path:
    """A hidden name in the same folder, since a rename is atomic only within one filesystem."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once the block has succeeded."""
    temporary = temporary_sibling(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise TrainingError(
            f"Could not write {path}: {error.strerror or error}. Check the folder's free space and permissions."
        ) from error
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def _sync_folder(folder: Path) -> None:
    """So that the rename outlasts a power cut. Not every system allows it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_temporaries(folder: Path) -> None:
    """Those that a killed process left. Only for a folder that nothing else is writing in."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def copy(source: Path, path: Path) -> None:
    with atomic_write(path) as temporary:
        shutil.copyfile(source, temporary)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write rows as they come. Text that a spreadsheet would run gets a leading apostrophe."""
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_defused, header))
        writer.writerows(map(_defused, row) for row in rows)


def read_csv(path: Path) -> Iterator[dict[str, str]]:
    """Read back what `write_csv` wrote. Raises `csv.Error` on reaching a row that is not whole."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        reader = csv.reader(file, strict=True)
        header = next(reader, None)
        if header is None:
            raise csv.Error("it is empty")
        for row in filter(None, reader):
            if len(row) != len(header):
                raise csv.Error(f"line {reader.line_num} has {len(row)} of {len(header)} cells")
            yield dict(zip(header, map(unescape_cell, row), strict=True))


def unescape_cell(cell: str) -> str:
    """A cell without the apostrophe that `write_csv` gave it."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell) else cell


def _is_formula(cell: str) -> bool:
    # Apostrophes are looked through, so that a cell which really starts with '= survives the round trip.
    return cell.lstrip("'").startswith(_FORMULA_STARTS)


def _defused(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell
