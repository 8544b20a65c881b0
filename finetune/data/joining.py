"""Joins the listings of several sources by class name, and unifies the spellings of a class's number."""

import re
from collections.abc import Sequence
from dataclasses import replace

from finetune.data.listing import Listing, list_classes
from finetune.errors import InputError, join_names
from finetune.utils.console import warn

_WHOLE_NUMBER_WITH_ZEROS = re.compile(r"(-?\d+)[.,]0+")


def join_listings(listings: list[Listing], names: list[str], key: str) -> Listing:
    """Join listings of one task. `names` says what each came from. An image that several label alike counts once."""
    if len(listings) == 1:
        return listings[0]
    task = listings[0].task
    joined = Listing(task=task, columns=_join_columns(listings, names))
    if any(listing.groups is not None for listing in listings):
        joined.groups = []
    _warn_of_numbered_classes(listings, names)

    earlier: set[tuple[object, object]] = set()
    for listing, name in zip(listings, names, strict=True):
        if not task.is_classification:
            listing = _with_targets(listing, joined.columns or [], f"{key}: {name}")
        examples = list(zip(listing.images, listing.labels, strict=True))
        listing = listing.only([index for index, example in enumerate(examples) if example not in earlier])
        earlier.update(examples)
        joined.images += listing.images
        joined.labels += listing.labels
        if joined.groups is not None:
            joined.groups += listing.groups or [""] * len(listing.images)
        for reason, entries in listing.skipped.items():
            joined.skipped[reason] += entries

    conflicting = joined.find_conflicts()
    if conflicting:
        warn(f"{key}: the sources give {len(conflicting):,} files different labels, such as {min(conflicting)}.")
    return joined


def unify_numbers(listing: Listing, known_classes: Sequence[str], key: str) -> Listing:
    """Give one name to a class that is written both as 1 and as 1.0, as pandas does once a column has a gap."""
    if not listing.task.is_classification or listing.columns:
        return listing
    names = listing.class_counts.keys()
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys([*known_classes, *sorted(names, key=len)]):
        match = _WHOLE_NUMBER_WITH_ZEROS.fullmatch(name)
        spellings.setdefault(match[1] if match else name, []).append(name)
    renames = {}
    for first, *others in spellings.values():
        renames.update({name: first for name in others if name not in known_classes})
    if not renames:
        return listing

    pairs = join_names(f"{old!r} as {new!r}" for old, new in renames.items())
    warn(f"{key}: one number is written in two ways, which are taken as one class: {pairs}.")
    if listing.task.is_single_label:
        return replace(listing, labels=[renames.get(label, label) for label in listing.labels])
    labels = [tuple(sorted({renames.get(name, name) for name in label})) for label in listing.labels]
    return replace(listing, labels=labels)


def _join_columns(listings: list[Listing], names: list[str]) -> list[str] | None:
    """Return the outputs of the joined listing, if some source has a column for each of its own."""
    if not listings[0].task.is_classification:
        return listings[0].columns
    if not any(listing.columns for listing in listings):
        return None
    columns: dict[str, None] = {}
    for listing in listings:
        columns.update(dict.fromkeys(list_classes(listing)))
    for listing, name in zip(listings, names, strict=True):
        lacking = [column for column in columns if listing.columns and column not in listing.columns]
        if lacking:
            warn(f"{name} has no column for {join_names(lacking)}, so its images count as not having that.")
    return list(columns)


def _with_targets(listing: Listing, targets: list[str], subject: str) -> Listing:
    ordered = listing.with_columns(targets)
    if ordered is None:
        own_targets = join_names(listing.columns or [])
        raise InputError(f"{subject} has the targets {own_targets}, but the first source has {join_names(targets)}.")
    return ordered


def _warn_of_numbered_classes(listings: list[Listing], names: list[str]) -> None:
    """Warn if one source numbers its classes and another names them, as they cannot be matched then."""
    is_numbered = {}
    for listing, name in zip(listings, names, strict=True):
        if listing.class_counts:
            is_numbered[all(map(str.isdigit, listing.class_counts))] = name
    if len(is_numbered) == 2:
        warn(f"{is_numbered[True]} numbers its classes, and {is_numbered[False]} names them, so none are joined.")
