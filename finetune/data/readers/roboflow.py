"""Reads the _classes.csv of a Roboflow export. Its other classification export is plain class folders."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from finetune.data.listing import Listing
from finetune.data.readers.base import ReadRequest
from finetune.data.readers.tables.parsed_labels import Labels
from finetune.data.readers.tables.reader import TableReader
from finetune.data.readers.tables.table import Table

_UNLABELLED_COLUMNS = ("unlabeled", "unlabelled")
_EXPORTED_NAME = re.compile(r"(.+)\.rf\.\w+\.\w+")  # as in IMG_1_jpg.rf.0a1b.jpg


class RoboflowReader(TableReader):
    """Reads a table with the file's name, and then a 0/1 column for every class."""

    name = "roboflow"
    description = "a Roboflow export"
    suffixes = (".csv",)

    def recognizes(self, path: Path) -> bool:
        return path.name == "_classes.csv"

    def load(self, source: Any, request: ReadRequest) -> dict[str, Listing]:
        listings = super().load(source, request)
        for listing in listings.values():
            if listing.groups is None:
                listing.groups = _group_augmented_copies(listing)
        return listings

    def find_labels(self, table: Table, request: ReadRequest, reserved: Collection[int | None]) -> Labels:
        """Take every other column as a class, except the one that marks the images which nobody has labelled."""
        if request.settings.table.label is not None:
            return super().find_labels(table, request, reserved)
        columns = [column for column in range(len(table.names)) if column not in reserved]
        markers = _find_unlabelled_markers(table, columns, request.known_classes)
        _clear_marked_rows(table, columns, markers)
        classes: list[int | str] = [column for column in columns if column not in markers]
        return super().find_labels(table, request.with_label_columns(classes), reserved)


def _find_unlabelled_markers(table: Table, columns: list[int], known_classes: Collection[str]) -> list[int]:
    """Return the columns that mark unlabelled images. One of only two columns is a class, whatever its name."""
    if len(columns) <= 2:
        return []
    markers = []
    for column in columns:
        name = table.names[column]
        if name.lower() in _UNLABELLED_COLUMNS and name not in known_classes:
            markers.append(column)
    return markers


def _clear_marked_rows(table: Table, columns: list[int], markers: list[int]) -> None:
    """Empty these columns in every row that has a 1 in a marker column.

    Empty cells are missing labels, so the rows are reported, and do not make one-hot columns look multi-label.
    """
    marked_rows: set[int] = set()
    for marker in markers:
        marked_rows.update(row for row, cell in enumerate(table.columns[marker]) if cell == "1")
    for column in columns:
        table.columns[column] = ["" if row in marked_rows else cell for row, cell in enumerate(table.columns[column])]


def _group_augmented_copies(listing: Listing) -> list[str] | None:
    """Return each image's original name if some repeat, so that the copies of one photo stay in one split."""
    originals = []
    for image in listing.images:
        match = _EXPORTED_NAME.fullmatch(Path(str(image)).name)
        originals.append(match[1] if match else str(image))
    return originals if len(set(originals)) < len(originals) else None
