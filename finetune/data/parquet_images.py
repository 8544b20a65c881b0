"""Reads single images from Parquet files.

Parquet can be read only one row group at a time, so the most recently used groups are kept in memory.
"""

import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

from finetune.data import archives
from finetune.errors import InputError, first_line

MEMORY_BYTES = 512_000_000  # for each process; the last group is kept whatever its size

_groups: OrderedDict[tuple[Any, ...], Any] = OrderedDict()
_lock = threading.Lock()


def read_image(path: str, column: str, group: int, row: int) -> bytes | str:
    """Return the bytes of an embedded image, or the path of one that the table only refers to."""
    with _lock:
        cells = _load_group(path, column, group)
    value = cells[row].as_py() if row < len(cells) else None
    return unpack_image(value, Path(path).parent)


def unpack_image(value: Any, folder: Path) -> bytes | str:
    """Turn a cell into what `decode` takes. Hugging Face stores an image as a pair of `bytes` and `path`."""
    if not isinstance(value, dict):
        return value or b""
    if value.get("bytes") is None and value.get("path"):
        return str(folder / value["path"])
    return value.get("bytes") or b""


def _load_group(path: str, column: str, group: int) -> Any:
    """Return one row group's cells of a column."""
    import pyarrow.parquet

    try:
        stat = Path(archives.find_archive(path) or path).stat()
        key = (path, stat.st_size, stat.st_ctime_ns, column, group)
        if key not in _groups:
            with archives.open_stream(path) as stream:
                # Arrow's own threads do not survive the fork of a loader worker.
                file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
                _groups[key] = file.read_row_group(group, [column], use_threads=False).column(0)
            _evict_groups()
    except Exception as error:  # Arrow has many exceptions for a damaged file.
        raise InputError(f"Cannot read the images in {path}: {first_line(error)}. Copy it again.") from error
    _groups.move_to_end(key)
    return _groups[key]


def _evict_groups() -> None:
    total_bytes = sum(cells.nbytes for cells in _groups.values())
    while total_bytes > MEMORY_BYTES and len(_groups) > 1:
        _, oldest = _groups.popitem(last=False)
        total_bytes -= oldest.nbytes
