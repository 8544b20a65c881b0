"""The reader of tables, which turns a table's rows into a listing for every split."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.config.data import TableSettings
from finetune.data.listing import Listing, folded
from finetune.data.readers.base import Reader, ReadRequest
from finetune.data.readers.filesystem import is_path, parse_split_name, to_absolute
from finetune.data.readers.tables.detection import Table, detect_table
from finetune.data.readers.tables.formats import TABLE_SUFFIXES, is_dataframe
from finetune.data.readers.tables.labels import Labels, read_labels
from finetune.data.readers.tables.paths import PathResolver
from finetune.data.refs import ImageRef
from finetune.errors import InputError, join_names
from finetune.utils.console import note, warn

_ALL_ROWS = "all"  # takes the place of a split's name if the table has no split column
_SPLIT_COLUMN_NAMES = ("split", "set", "subset", "partition", "dataset", "data_set", "usage")


class TableReader(Reader):
    """Reads a file or a DataFrame that has a column of image paths and one or more columns of labels."""

    name = "table"
    description = "a table (.csv, .tsv, .txt, .xlsx, .parquet, .jsonl or a DataFrame)"
    uses_table_settings = True

    def __init__(self) -> None:
        # A table may hold several splits, and is parsed only once. The key is a file's path or a DataFrame's id.
        self._listings: dict[Path | int, dict[str, Listing]] = {}

    def matches(self, source: Any) -> bool:
        """Match a DataFrame, or a file with the suffix of a table."""
        if not is_path(source):
            return is_dataframe(source)
        path = to_absolute(source)
        return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()

    def find_splits(self, source: Any, request: ReadRequest) -> dict[str, Any]:
        """Return the table itself for every split that its split column names, if it names more than one."""
        listings = self._load(source, request)
        if len(listings) < 2:
            return {}
        if is_path(source):
            source = os.fspath(to_absolute(source))
        return dict.fromkeys(listings, source)

    def read(self, source: Any, request: ReadRequest) -> Listing:
        """List the rows of the requested split, or all rows if the table is not divided into splits."""
        listings = self._load(source, request)
        if request.split in listings:
            return listings[request.split]
        if len(listings) > 1:
            raise InputError(f"{request.key}: the table's split column has no {request.split} rows.")
        return next(iter(listings.values()))

    def _load(self, source: Any, request: ReadRequest) -> dict[str, Listing]:
        """Return a table's listings by split, and parse it if this is its first use."""
        cache_key: Path | int = id(source)
        if is_path(source):
            source = to_absolute(source)
            cache_key = source
        if cache_key not in self._listings:
            self._listings[cache_key] = _read_table(source, request)
        return self._listings[cache_key]


def _read_table(source: Any, request: ReadRequest) -> dict[str, Listing]:
    """Read a `Path` or a DataFrame into a listing for every split, and print how it was interpreted."""
    settings = _inherit_label_columns(request)
    table_path = source if isinstance(source, Path) else None
    table_name = table_path.name if table_path else "the DataFrame"
    try:
        resolver = PathResolver(table_path, settings.images)
        table = detect_table(source, resolver, settings.path)
        group_column = _find_group_column(table, settings, is_required=request.split == "train")
        split_column = _find_split_column(table, settings)
        if split_column is not None:
            _check_split_values(table, split_column)
        reserved = (table.path_column, group_column, split_column)
        labels = read_labels(table, settings, request.task, reserved)
    except InputError as error:
        raise InputError(f"{request.key}: {table_name}: {error}") from error

    listings = _build_listings(table, table_name, labels, resolver, group_column, split_column)
    # Regression targets and indicators have columns of their own, so this leaves the labels that are sets of names.
    has_name_sets = not labels.task.is_single_label and labels.columns is None
    if has_name_sets:
        for split in listings:
            listings[split] = _merge_rows_by_image(listings[split])
    for listing in listings.values():
        _warn_of_missing_groups(listing, table_name)
        _warn_of_conflicting_labels(listing, table_name)
    description = _describe_table(table, table_name, labels, group_column, split_column)
    note(f"{request.key}: {description}")
    return listings


def _inherit_label_columns(request: ReadRequest) -> TableSettings:
    """Return the table settings. Unless `label` is set, val and test use the same label columns as train."""
    settings = request.table
    if settings.label is not None or request.get_train_listing is None:
        return settings
    columns = request.get_train_listing().columns
    if not columns:
        return settings
    # The names 0, 1, 2... stand for the items of a list in one cell, and not for columns.
    index_names = [str(index) for index in range(len(columns))]
    if columns == index_names:
        return settings
    return replace(settings, label=list(columns))


def _find_group_column(table: Table, settings: TableSettings, is_required: bool) -> int | None:
    """Return the column that `data.table.group` gives. Only the train table is required to have it."""
    if settings.group is None:
        return None
    try:
        return table.find_column(settings.group, "group")
    except InputError:
        if is_required:
            raise
        return None


def _find_split_column(table: Table, settings: TableSettings) -> int | None:
    """Return the column that assigns the rows to splits, if there is one."""
    if settings.split is False:
        return None
    if settings.split is None:
        return _detect_split_column(table)
    return table.find_column(settings.split, "split")


def _check_split_values(table: Table, column: int) -> None:
    """Refuse a split column that holds anything but the names of splits."""
    values = set(table.columns[column])
    invalid = []
    has_train_rows = False
    for value in sorted(values):
        split = parse_split_name(value)
        if split is None:
            invalid.append(value)
        elif split == "train":
            has_train_rows = True
    # Beside train rows, an empty cell only causes its row to be skipped.
    is_tolerable = invalid == [""] and has_train_rows
    if invalid and not is_tolerable:
        quoted_values = join_names(map(repr, invalid))
        raise InputError(
            f"{table.quote_name(column)} holds {quoted_values}. "
            "Use train, val and test in every row, or set data.table.split: false to train on all rows."
        )


def _detect_split_column(table: Table) -> int | None:
    """Find a column that plainly names splits. It is used unasked, so that test rows are never trained on silently."""
    for column, name in enumerate(table.names):
        if folded(name) not in _SPLIT_COLUMN_NAMES:
            continue
        values = set(table.columns[column])
        if any(parse_split_name(value) for value in values):
            return column
    return None


def _build_listings(
    table: Table,
    table_name: str,
    labels: Labels,
    resolver: PathResolver,
    group_column: int | None,
    split_column: int | None,
) -> dict[str, Listing]:
    """Resolve every row's file, and add the row to its split's listing, or record why it is skipped."""
    split_by_cell = {}
    if split_column is not None:
        for cell in set(table.columns[split_column]):
            split_by_cell[cell] = parse_split_name(cell)
    listings = {}
    for split in split_by_cell.values() or [_ALL_ROWS]:
        if split:
            listing = Listing(task=labels.task, columns=labels.columns)
            if group_column is not None:
                listing.groups = []
            listings[split] = listing

    folders = table.location.folders
    kept_parts = table.location.kept_parts
    path_cells = table.columns[table.path_column]
    for row, cell in enumerate(path_cells):
        label = labels.values[row]
        split = _ALL_ROWS
        if split_column is not None:
            split_cell = table.columns[split_column][row]
            split = split_by_cell[split_cell]
        paths = []
        if cell:
            paths = resolver.resolve(cell, folders, kept_parts)
        if split and len(paths) == 1 and label is not None:
            listing = listings[split]
            listing.add(paths[0], label)
            if listing.groups is not None and group_column is not None:
                group = table.columns[group_column][row]
                listing.groups.append(group)
        else:
            # A row with no split is reported with val if there is one, and otherwise with train.
            listing = listings[split or max(listings)]
            line = f"line {table.line_numbers[row]} of {table_name}"
            _skip_row(listing, cell, paths, line, has_split=bool(split))
    return listings


def _skip_row(listing: Listing, cell: str, paths: list[str], line: str, has_split: bool) -> None:
    """Record why a row cannot be used. `paths` are the files that its path `cell` may mean."""
    if not paths:
        listing.skip("missing", cell or "(an empty cell)", line)
    elif len(paths) > 1:
        listing.skip("missing", cell, f"{line} may mean {join_names(paths)}")
    elif has_split:
        listing.skip("no_label", paths[0], line)
    else:
        listing.skip("no_label", paths[0], f"{line} names no split")


def _merge_rows_by_image(listing: Listing) -> Listing:
    """Merge the rows of every image. A multi-label table may have a row for each of an image's labels."""
    first_rows: dict[ImageRef, int] = {}
    for row, image in enumerate(listing.images):
        first_row = first_rows.setdefault(image, row)
        if first_row != row:
            names = set(listing.labels[first_row])
            names.update(listing.labels[row])
            listing.labels[first_row] = tuple(sorted(names))
    merged = listing.only(list(first_rows.values()))
    merged.skipped = listing.skipped
    return merged


def _warn_of_missing_groups(listing: Listing, table_name: str) -> None:
    """Warn if some rows have an empty cell in the group column."""
    if not listing.groups:
        return
    count = listing.groups.count("")
    if count:
        warn(f"{count:,} rows of {table_name} have no group, so each is on its own. Fill in merged or empty cells.")


def _warn_of_conflicting_labels(listing: Listing, table_name: str) -> None:
    """Warn if a file is listed several times with different labels."""
    if len(set(listing.images)) == len(listing.images):
        return
    first_labels: dict[ImageRef, Any] = {}
    conflicting = set()
    for image, label in zip(listing.images, listing.labels, strict=True):
        if first_labels.setdefault(image, label) != label:
            conflicting.add(str(image))
    if conflicting:
        warn(
            f"{table_name} gives {len(conflicting):,} files more than one label, such as {min(conflicting)}. "
            "If that is meant, set data.task: multilabel."
        )


def _describe_table(
    table: Table,
    table_name: str,
    labels: Labels,
    group_column: int | None,
    split_column: int | None,
) -> str:
    """Say which columns and folders were used, so that the user can check what was detected."""
    if table.sheet:
        table_name += f" ({table.sheet})"
    folders = table.location.folders
    where = folders[0]
    if len(folders) > 1:
        where = f"the folders of {Path(where).parent}"
    roles = [f"{labels.task.name} labels from {labels.description}"]
    if group_column is not None:
        roles.append(f"groups from {table.quote_name(group_column)}")
    if split_column is not None:
        roles.append(f"splits from {table.quote_name(split_column)}")
    path_column = table.quote_name(table.path_column)
    size = f"{table_name} has {table.row_count:,} rows."
    return f"{size} Files from {path_column}, found from {where}; {', '.join(roles)}."
