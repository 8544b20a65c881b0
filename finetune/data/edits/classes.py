"""Applies `data.rename`, and then `data.exclude`, to a listing."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from finetune.data.listing import Listing
from finetune.errors import InputError, join_names
from finetune.tasks import Task


def rename_label(task: Task, label: Any, rename: Mapping[str, str]) -> Any:
    """Return one image's raw label with the new class names."""
    if not task.is_classification:
        return label
    if task.is_single_label:
        return rename.get(label, label)
    return tuple(sorted({rename.get(name, name) for name in label}))


def rename_classes(listing: Listing, rename: Mapping[str, str]) -> Listing:
    """Return a listing with new class names. Classes that get the same name are merged."""
    columns = listing.columns and [rename.get(name, name) for name in listing.columns]
    if columns and len(set(columns)) < len(columns):
        if not listing.task.is_classification:
            raise InputError(f"data.rename: regression targets cannot be merged, as in {join_names(columns)}.")
        columns = list(dict.fromkeys(columns))
    renamed = {label: rename_label(listing.task, label, rename) for label in set(listing.labels)}
    return replace(listing, labels=[renamed[label] for label in listing.labels], columns=columns)


def exclude_classes(listing: Listing, excluded: Collection[str]) -> Listing:
    """Leave out the images of these classes. Where an image has several labels or targets, only those are left out."""
    task = listing.task
    columns = listing.columns and [name for name in listing.columns if name not in excluded]
    if task.is_single_label:
        kept = [index for index, label in enumerate(listing.labels) if label not in excluded]
        return replace(listing.only(kept), columns=columns)
    if task.is_classification:
        labels = [tuple(name for name in label if name not in excluded) for label in listing.labels]
    else:
        kept = [index for index, name in enumerate(listing.columns or []) if name not in excluded]
        labels = [tuple(label[index] for index in kept) for label in listing.labels]
    return replace(listing, labels=labels, columns=columns)
