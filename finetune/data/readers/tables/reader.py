"""The reader of tables, which turns a table's rows into a listing for every split."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from finetune.config.data import TableSettings
from finetune.data.listing import Listing
from finetune.data.readers.base import ALL_ROWS, LabelFileReader, ReadRequest
from finetune.data.readers.names import is_sample_submission
from finetune.data.readers.tables.detection import detect_table
from finetune.data.readers.tables.formats import TABLE_SUFFIXES, RawTable, is_dataframe, parse_source
from finetune.data.readers.tables.indicators import FALSE_VALUES
from finetune.data.readers.tables.labels import read_labels
from finetune.data.readers.tables.numbers import is_number
from finetune.data.readers.tables.parsed_labels import Labels
from finetune.data.readers.tables.paths import NAMED_FILE_SETTINGS, PathResolver
from finetune.data.readers.tables.roles import (
    Roles,
    find_roles,
    holds_predictions,
    warn_of_split_flags,
    warn_of_unused_filters,
)
from finetune.data.readers.tables.table import Table
from finetune.data.refs import ImageRef
from finetune.errors import InputError
from finetune.tasks import MULTILABEL
from finetune.utils.console import warn

COLUMN_SETTINGS = tuple(
    f"table.{name}" for name in ("path", "label", "group", "split", "delimiter", "uncertain", "empty")
)


class TableReader(LabelFileReader):
    """Reads a file or a DataFrame that has a column of image paths and one or more columns of labels.

    The reader of a format that is a kind of table overrides the steps in which that format differs.
    """

    name = "table"
    description = "a table"
    suffixes: ClassVar[tuple[str, ...]] = TABLE_SUFFIXES
    uses: ClassVar[tuple[str, ...]] = (*NAMED_FILE_SETTINGS, *COLUMN_SETTINGS)

    def accepts(self, source: Any) -> bool:
        # A subclass reads one tool's export, which is always a file.
        takes_dataframes = type(self) is TableReader
        return (takes_dataframes and is_dataframe(source)) or super().accepts(source)

    def load(self, source: Any, request: ReadRequest) -> dict[str, Listing]:
        settings = request.settings.table
        path = source if isinstance(source, Path) else None
        if path and is_sample_submission(path.stem) and request.settings.format != self.name:
            raise InputError(
                "it is named like a sample submission, whose labels are made up.\n"
                "Give the table of true labels. If this is that table, set data.format: table."
            )
        resolver = self.make_resolver(path, settings.images)
        table = detect_table(self.parse(source, request), resolver, settings.path)
        location = table.location
        where = resolver.confirm(location)
        cells = table.columns[table.path_column]
        images = (resolver.resolve(cell, location.folders, location.kept_parts) if cell else [] for cell in cells)
        table_name = path.name if path else "the DataFrame"
        return self.list_table(table, table_name, images, f", {where}", request)

    # ---- The steps that a subclass may override

    def make_resolver(self, path: Path | None, image_folder: str | None) -> PathResolver:
        """Create the object that finds the files that the cells name."""
        return PathResolver(path, image_folder)

    def parse(self, source: Any, request: ReadRequest) -> list[RawTable]:
        """Parse the source into rows of text, in every way that it might be meant."""
        return parse_source(source, request.settings.table.encoding)

    def find_labels(self, table: Table, request: ReadRequest, reserved: Collection[int | None]) -> Labels:
        """Find and parse the labels, which are in none of the `reserved` columns."""
        settings = _inherit_label_columns(table, request, reserved)
        return read_labels(table, settings, request.task, reserved)

    def resolve_repeats(self, listing: Listing, table_name: str) -> Listing:
        """Merge an image's rows if their labels are sets of names, and otherwise warn if they disagree."""
        # Regression targets and indicators have columns of their own, so this leaves the labels that are sets of names.
        if not listing.task.is_single_label and listing.columns is None:
            return _merge_rows_by_image(listing)
        _warn_of_conflicting_labels(listing, table_name)
        return listing

    def list_table(
        self, table: Table, table_name: str, images: Iterable[Sequence[ImageRef]], where: str, request: ReadRequest
    ) -> dict[str, Listing]:
        """Build a listing for every split.

        Args:
            table: The table, whose structure is known.
            table_name: What messages call the table.
            images: For every row, the images that its cell may mean. A row is used only if there is exactly one.
            where: A phrase that says where the images were found, to follow the name of the path column.
            request: What the reader was asked to list.
        """
        settings = request.settings.table
        roles = find_roles(table, settings, requires_group=request.split == "train")
        if roles.presence is not None and request.task is None:
            request = replace(request, task=MULTILABEL)
        labels = self.find_labels(table, request, [table.path_column, *roles.columns])
        if roles.presence is not None:
            _remove_absent_labels(table, roles.presence, labels)

        used = {table.path_column, *roles.columns, *labels.source_columns}
        unused = [column for column, cells in enumerate(table.columns) if column not in used and any(cells)]
        warn_of_unused_filters(table, unused, settings, table_name)
        warn_of_split_flags(table, labels.source_columns, settings)
        details = _describe_table(table, where, labels, roles, unused)
        listings = {}
        for split, listing in _build_listings(table, table_name, images, labels, roles).items():
            listing.details = details
            listing.has_named_labels = labels.has_label_name and not holds_predictions(table, unused)
            if len(labels.source_columns) == 1:
                listing.label_column = table.get_name(labels.source_columns[0])
            listings[split] = self.resolve_repeats(listing, table_name)
            _warn_of_missing_groups(listings[split], table_name)
        return listings


def _inherit_label_columns(table: Table, request: ReadRequest, reserved: Collection[int | None]) -> TableSettings:
    """Return the table settings. Unless `label` is set, val and test use the same label columns as train."""
    settings = request.settings.table
    train = request.train_listing
    if settings.label is not None or train is None:
        return settings
    columns = train.columns or []
    # The names 0, 1, 2... stand for the items of a list in one cell, and not for columns.
    index_names = [str(index) for index in range(len(columns))]
    if columns != index_names:
        return replace(settings, label=list(columns))
    column = _find_column_like_train(table, train.label_column, request.known_classes, reserved)
    if column is None:
        return settings
    return replace(settings, label=column)


def _find_column_like_train(
    table: Table, train_column_name: str | None, known_classes: Sequence[str], reserved: Collection[int | None]
) -> int | None:
    """Find the column that is named like train's label column, or else the only one that holds just known classes."""
    filled_columns = [column for column, cells in enumerate(table.columns) if any(cells)]
    for column in filled_columns:
        if table.get_name(column) == train_column_name and column not in reserved:
            return column
    # Numbers are too common to tell a column by.
    if any(map(is_number, known_classes)):
        return None
    known_cells = {"", *known_classes}
    matching = [column for column in filled_columns if known_cells.issuperset(table.columns[column])]
    if len(matching) == 1 and matching[0] not in reserved:
        return matching[0]
    return None


def _remove_absent_labels(table: Table, column: int, labels: Labels) -> None:
    """Remove the label of every row that says it is absent. For multi-label, the image stays as a negative."""
    if labels.columns is not None:
        raise InputError(
            f"{table.quote_name(column)} says which labels apply, but they are not in one column of names. "
            "Set data.table.label."
        )
    no_label = None if labels.task.is_single_label else ()
    for row, cell in enumerate(table.columns[column]):
        if cell.lower() in FALSE_VALUES:
            labels.values[row] = no_label


def _build_listings(
    table: Table, table_name: str, images: Iterable[Sequence[ImageRef]], labels: Labels, roles: Roles
) -> dict[str, Listing]:
    """Add every row to its split's listing, or record why it is skipped."""
    splits = sorted({split for split in roles.split_by_cell.values() if split})
    listings = {}
    for split in splits or [ALL_ROWS]:
        listings[split] = Listing(task=labels.task, columns=labels.columns)
        if roles.group is not None:
            listings[split].groups = []
    # A row that lacks a split is reported with the first of these that the table has.
    fallback_split = next(split for split in ("val", "train", "test", ALL_ROWS) if split in listings)

    for row, candidates in enumerate(images):
        label = labels.values[row]
        row_split: str | None = ALL_ROWS
        if roles.split is not None:
            row_split = roles.split_by_cell[table.columns[roles.split][row]]
        listing = listings[row_split or fallback_split]
        if row_split and len(candidates) == 1 and label is not None:
            listing.add(candidates[0], label)
            if listing.groups is not None and roles.group is not None:
                listing.groups.append(table.columns[roles.group][row])
            continue
        line = f"line {table.line_numbers[row]} of {table_name}"
        if len(candidates) != 1:
            path_cell = table.columns[table.path_column][row]
            listing.skip_missing(path_cell, list(map(str, candidates)), line)
        else:
            detail = line if row_split else f"{line} names no split"
            listing.skip("no_label", str(candidates[0]), detail)
    return listings


def _merge_rows_by_image(listing: Listing) -> Listing:
    """Merge the rows of every image. A multi-label table may have a row for each of an image's labels."""
    first_rows: dict[ImageRef, int] = {}
    for row, image in enumerate(listing.images):
        first_row = first_rows.setdefault(image, row)
        if first_row != row:
            names = set(listing.labels[first_row])
            names.update(listing.labels[row])
            listing.labels[first_row] = tuple(sorted(names))
    return listing.only(list(first_rows.values()))


def _warn_of_missing_groups(listing: Listing, table_name: str) -> None:
    """Warn if some rows have an empty cell in the group column."""
    if not listing.groups:
        return
    count = listing.groups.count("")
    if count:
        warn(f"{count:,} rows of {table_name} have no group, so each is on its own. Fill in merged or empty cells.")


def _warn_of_conflicting_labels(listing: Listing, table_name: str) -> None:
    """Warn if a file is listed several times with different labels."""
    conflicting = listing.find_conflicts()
    if conflicting:
        warn(
            f"{table_name} gives {len(conflicting):,} files more than one label, such as {min(conflicting)}. "
            "If that is meant, set data.task: multilabel."
        )


def _describe_table(table: Table, where: str, labels: Labels, roles: Roles, unused: list[int]) -> list[str]:
    """Say which columns and folders were used, so that the user can check what was detected."""
    size = f"{table.row_count:,} rows"
    if table.sheet:
        size += f" on the sheet {table.sheet!r}"
    uses = [f"Labels from {labels.description}"]
    for purpose, column in (("groups", roles.group), ("splits", roles.split), ("absent labels", roles.presence)):
        if column is not None:
            uses.append(f"{purpose} from {table.quote_name(column)}")
    columns = f"{', '.join(uses)}."
    if unused:
        columns += f" Not used: {table.quote_names(unused)}."
    return [f"{size}. Files from {table.quote_name(table.path_column)}{where}.", columns]
