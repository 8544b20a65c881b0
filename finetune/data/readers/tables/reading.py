"""A table as a listing for each split that it holds."""

from pathlib import Path
from typing import Any

from finetune.config.data import TableSettings
from finetune.data.listing import Listing, folded
from finetune.data.readers.folders import split_named
from finetune.data.readers.tables.labels import read_labels
from finetune.data.readers.tables.layout import Table, find_table
from finetune.data.readers.tables.locating import Locator
from finetune.errors import InputError, join_names
from finetune.tasks import MULTILABEL, Task
from finetune.utils.console import note, warn

_WHOLE = "all"  # stands for the split of a table that names none
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "dataset", "data_set", "usage")


def read_table(source: Any, key: str, settings: TableSettings, task: Task | None) -> dict[str, Listing]:
    """`source` is a Path or a DataFrame. Only the train table must have the group column."""
    name = source.name if isinstance(source, Path) else "the DataFrame"
    try:
        locator = Locator(source if isinstance(source, Path) else None, settings.images)
        table = find_table(source, locator, settings.path)
        group, split = _group_column(table, settings, key), _split_column(table, settings)
        labels = read_labels(table, settings, task, {table.path, *(at for at in (group, split) if at is not None)})
    except InputError as error:
        raise InputError(f"{key}: {name}: {error}") from error

    splits = {cell: split_named(cell) for cell in set(table.cells[split])} if split is not None else {}
    listings = {
        each: Listing(task=labels.task, columns=labels.columns, groups=None if group is None else [])
        for each in (filter(None, splits.values()) if splits else [_WHOLE])
    }
    folders, tail = table.place.folders, table.place.tail
    for row, (cell, label) in enumerate(zip(table.cells[table.path], labels.rows, strict=True)):
        side = _WHOLE if split is None else splits[table.cells[split][row]]
        listing = listings[side or max(listings)]
        found = locator.find(cell, folders, tail) if cell else []
        if len(found) == 1 and label is not None and side:
            listing.add(found[0], label)
            if listing.groups is not None and group is not None:
                listing.groups.append(table.cells[group][row])
            continue
        where = f"line {table.lines[row]} of {name}"
        if len(found) == 1:
            listing.skip("no_label", found[0], where if side else f"{where} names no split")
        else:
            listing.skip(
                "missing", cell or "(an empty cell)", f"{where} may mean {join_names(found)}" if found else where
            )
    if labels.task is MULTILABEL and labels.columns is None:
        listings = {side: _one_row_each(listing) for side, listing in listings.items()}

    _warn_of_doubts(listings, name)

    roles = {"groups": group, "splits": split}
    more = "".join(f", {role} from {table.title(at)}" for role, at in roles.items() if at is not None)
    sheet = f" ({table.sheet})" if table.sheet else ""
    inside = folders[0] if len(folders) == 1 else f"the folders of {Path(folders[0]).parent}"
    note(
        f"{key}: {name}{sheet} has {len(table.lines):,} rows. "
        f"Files from {table.title(table.path)}, found from {inside}; "
        f"{labels.task.name} labels from {labels.source}{more}."
    )
    return listings


def _warn_of_doubts(listings: dict[str, Listing], name: str) -> None:
    for listing in listings.values():
        if listing.groups and (blank := listing.groups.count("")):
            warn(f"{blank:,} rows of {name} have no group, so each is on its own. Fill in merged or empty cells.")
        if len(set(listing.images)) < len(listing.images):
            first: dict[Any, Any] = {}
            pairs = zip(listing.images, listing.labels, strict=True)
            if twice := {image for image, label in pairs if first.setdefault(image, label) != label}:
                warn(
                    f"{name} gives {len(twice):,} files more than one label, such as {min(map(str, twice))}. "
                    "If that is meant, set data.task: multilabel."
                )


def _group_column(table: Table, settings: TableSettings, key: str) -> int | None:
    try:
        return None if settings.group is None else table.column(settings.group, "group")
    except InputError:
        if key == "data.train":
            raise
        return None


def _split_column(table: Table, settings: TableSettings) -> int | None:
    """Test rows must not be trained on in silence, so a column that plainly names splits is honoured."""

    if settings.split is False:
        return None
    if settings.split is None:
        named = (at for at, name in enumerate(table.names) if folded(name) in _SPLIT_COLUMNS)
        at = next((at for at in named if any(map(split_named, set(table.cells[at])))), None)
    else:
        at = table.column(settings.split, "split")
    cells = set() if at is None else set(table.cells[at])
    odd = sorted(cell for cell in cells if not split_named(cell))
    if at is not None and (any(odd) or (odd and "train" not in map(split_named, cells))):
        raise InputError(
            f"{table.title(at)} holds {join_names(map(repr, odd))}. Use train, val and test in every row, "
            "or set data.table.split: false to train on all rows."
        )
    return at


def _one_row_each(listing: Listing) -> Listing:
    """A table may give an image's labels in a row each."""
    first: dict[Any, int] = {}
    for at, image in enumerate(listing.images):
        if (earlier := first.setdefault(image, at)) != at:
            listing.labels[earlier] = tuple(sorted({*listing.labels[earlier], *listing.labels[at]}))
    merged = listing.only(list(first.values()))
    merged.skipped = listing.skipped
    return merged
