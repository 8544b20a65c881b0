"""Finds the columns of a table that change what a row means: its split, its group, or whether its label is absent."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from finetune.config.data import TableSettings
from finetune.data.listing import folded
from finetune.data.readers.names import parse_split_name
from finetune.data.readers.tables.indicators import FALSE_VALUES, TRUE_VALUES, has_false_value
from finetune.data.readers.tables.labels import find_given_label_columns
from finetune.data.readers.tables.parsed_labels import count_values, is_spreadsheet_error
from finetune.data.readers.tables.table import Table
from finetune.errors import InputError, join_names
from finetune.utils.console import warn

_SPLIT_COLUMN_NAMES = ("split", "set", "subset", "partition", "dataset", "data_set", "usage")
_SCORE_COLUMN_NAMES = ("confidence", "score", "probability", "prob")
_SPLIT_FLAG_NAME = re.compile(r"(?:is|in)[_.-]?(train|training|val|valid|validation|test)(?:[_.-]?(?:image|set))?")
_MAX_SPLIT_SPELLINGS = 6
_PRESENCE_COLUMN_NAME = re.compile(r"confidence|(is[_.-]?)?present|presence")
# If such a column is not used, the user is warned, because its rows may not all be fit to train on.
_FILTER_COLUMN_NAME = re.compile(
    r"(is[_.-]?)?(confidence|present|absent|excluded?|ignored?|skip(ped)?|deleted|rejected|discard(ed)?|usable|verified"
    r"|uncertain|train|valid|val|test|holdout|k?fold)"
)


@dataclass(frozen=True)
class Roles:
    """The columns with a special meaning.

    Attributes:
        group: The column whose rows stay in one split.
        split: The column that assigns the rows to splits.
        split_by_cell: The split that each of that column's values means, or None for an empty cell.
        presence: A 0/1 column that says whether a row's label applies, as Open Images' Confidence does.
    """

    group: int | None
    split: int | None
    split_by_cell: dict[str, str | None]
    presence: int | None

    @property
    def columns(self) -> list[int]:
        """The columns that have one of these roles."""
        return [column for column in (self.group, self.split, self.presence) if column is not None]


def find_roles(table: Table, settings: TableSettings, requires_group: bool) -> Roles:
    """Find the columns with a special meaning. Only the train table is required to have the group column."""
    label_columns = find_given_label_columns(table, settings)
    taken_columns = {table.path_column, *label_columns}
    free_columns = [column for column in range(len(table.names)) if column not in taken_columns]
    split = None
    if settings.split is None:
        split = _detect_split_column(table, free_columns, may_be_label=not label_columns)
    elif settings.split is not False:
        split = table.find_column(settings.split, "split")
    split_by_cell = {} if split is None else _parse_split_column(table, split)
    group = _find_group_column(table, settings, requires_group)
    presence = _detect_presence_column(table, free_columns)
    return Roles(group, split, split_by_cell, presence)


def warn_of_unused_filters(table: Table, unused: Collection[int], settings: TableSettings, table_name: str) -> None:
    """Warn of unused columns whose names suggest that only some of the rows should be used."""
    for column in unused:
        name = folded(table.names[column])
        is_about_splits = name in _SPLIT_COLUMN_NAMES or _SPLIT_FLAG_NAME.fullmatch(name)
        if is_about_splits and settings.split is not None:
            continue
        may_filter_rows = is_about_splits or _FILTER_COLUMN_NAME.fullmatch(name)
        if may_filter_rows and len(set(table.columns[column])) > 1:
            warn(
                f"The column {table.quote_name(column)} of {table_name} is not used, so all rows count alike. "
                "Remove the rows that should not, or give a column of train, val and test as data.table.split."
            )


def warn_of_split_flags(table: Table, label_columns: list[int], settings: TableSettings) -> None:
    """Warn if one of several detected 0/1 columns is named like a held-out split."""
    if len(label_columns) < 2 or settings.label is not None:
        return
    for column in label_columns:
        if parse_split_name(table.names[column]) in ("val", "test"):
            warn(f"The column {table.quote_name(column)} is a class. If it gives a split, set data.table.split to it.")


def holds_predictions(table: Table, unused: Collection[int]) -> bool:
    """Return whether the labels come with a score, as a model's predictions do."""
    return any(folded(table.names[column]) in _SCORE_COLUMN_NAMES for column in unused)


def _find_group_column(table: Table, settings: TableSettings, is_required: bool) -> int | None:
    """Return the column that `data.table.group` gives. Unless it is required, the table may lack it."""
    if settings.group is None:
        return None
    try:
        return table.find_column(settings.group, "group")
    except InputError:
        if is_required:
            raise
        return None


def _detect_split_column(table: Table, columns: list[int], may_be_label: bool) -> int | None:
    """Find a column that plainly names splits. It is used unasked, so that test rows are never trained on silently.

    With `may_be_label`, the labels are still to be found among the `columns`, so the only one is left for them.
    """
    for column in columns:
        is_named_for_splits = folded(table.names[column]) in _SPLIT_COLUMN_NAMES
        if is_named_for_splits and any(map(parse_split_name, set(table.columns[column]))):
            return column
    if may_be_label and len(columns) < 2:
        return None

    found = [column for column in columns if _may_give_splits(table, column)]
    if len(found) > 1:
        names = join_names(map(table.quote_name, found))
        raise InputError(f"the columns {names} may each give the splits. Set data.table.split to one, or to false.")
    if not found:
        return None
    _check_flag_is_about_splits(table, found[0])
    return found[0]


def _find_values(table: Table, column: int) -> set[str]:
    return set(count_values(table.columns[column]))


def _may_give_splits(table: Table, column: int) -> bool:
    """Return whether a column is a flag such as `is_valid`, or holds only the names of train and other splits."""
    cells = _find_values(table, column)
    if _SPLIT_FLAG_NAME.fullmatch(folded(table.names[column])) and _is_flag(cells):
        return True
    if len(cells) > _MAX_SPLIT_SPELLINGS:
        return False
    splits = set(map(parse_split_name, cells))
    return None not in splits and "train" in splits and len(splits) > 1


def _check_flag_is_about_splits(table: Table, column: int) -> None:
    """Refuse a flag that would hold most rows out, since `is_valid` may also mean that an image is usable."""
    if not _is_flag(_find_values(table, column)):
        return
    split_by_cell = _parse_split_column(table, column)
    counts = Counter(split_by_cell[cell] for cell in table.columns[column])
    if counts["val"] > counts["train"] > 0:
        raise InputError(
            f"{table.quote_name(column)} is true in most rows, so it may mark usable images, or the validation split.\n"
            f"Set data.table.split to {table.get_name(column)} for the split, or to false to use all rows."
        )


def _is_flag(cells: set[str]) -> bool:
    """Return whether there are cells, and each is a spelling of yes or no."""
    return bool(cells) and {cell.lower() for cell in cells} <= TRUE_VALUES | FALSE_VALUES


def _parse_split_column(table: Table, column: int) -> dict[str, str | None]:
    """Return the split of every distinct cell, and refuse a column that holds anything else."""
    cells = set(table.columns[column])
    values = _find_values(table, column)
    if _is_flag(values):
        return _parse_split_flag(table, column)
    split_by_cell = {cell: parse_split_name(cell) for cell in sorted(cells)}
    invalid = [cell for cell, split in split_by_cell.items() if split is None]
    # Beside train rows, an empty cell or a spreadsheet error only causes its row to be skipped.
    is_tolerable = values.isdisjoint(invalid) and "train" in split_by_cell.values()
    if invalid and not is_tolerable:
        raise InputError(
            f"{table.quote_name(column)} holds {join_names(map(repr, invalid))}. "
            "Use train, val and test in every row, or set data.table.split: false to train on all rows."
        )
    return split_by_cell


def _parse_split_flag(table: Table, column: int) -> dict[str, str | None]:
    """Parse a yes/no column such as fastai's `is_valid`. The rows that `is_train` leaves out are the test split."""
    name = folded(table.names[column])
    match = _SPLIT_FLAG_NAME.fullmatch(name)
    marked_split = parse_split_name(match[1] if match else name)
    if marked_split is None:
        raise InputError(
            f"data.table.split: {table.quote_name(column)} holds yes and no, but does not say for which split. "
            "Call it is_valid or is_test."
        )
    other_split = "test" if marked_split == "train" else "train"
    split_by_cell: dict[str, str | None] = dict.fromkeys(table.columns[column])
    for cell in split_by_cell:
        if not is_spreadsheet_error(cell):
            split_by_cell[cell] = marked_split if cell.lower() in TRUE_VALUES else other_split
    return split_by_cell


def _detect_presence_column(table: Table, columns: list[int]) -> int | None:
    """Find a 0/1 column that marks some labels as absent, in a table with a row for each label of an image."""
    for column in columns:
        if not _PRESENCE_COLUMN_NAME.fullmatch(folded(table.names[column])):
            continue
        cells = set(table.columns[column])
        has_repeated_images = len(set(table.columns[table.path_column])) < table.row_count
        if _is_flag(cells) and has_false_value(cells) and has_repeated_images:
            return column
    return None
