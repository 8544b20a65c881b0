"""Checks and describes the classes of the training data."""

from finetune import limits
from finetune.data.listing import Listing, folded, shown_apart, spelt_alike
from finetune.errors import InputError, join_names
from finetune.utils.console import warn

_PLACEHOLDERS = ("nan", "null", "n/a", "<na>", "?", "-", "todo", "tbd", "no_label", "unlabeled", "unlabelled")
_MOST_SHOWN = 20


def check_classes(classes: list[str], listing: Listing) -> None:
    """Refuse too few or too many classes, and warn of classes that look like a mistake."""
    is_single_label = listing.task.is_single_label
    min_classes = 2 if is_single_label else 1
    if len(classes) < min_classes:
        found = "no labels"
        if classes:
            found = f"only one class, {classes[0]!r}"
        raise InputError(
            f"data.train has {found}, and a classifier needs more.\n"
            "Give the folder that holds a folder for each class, or a table. For labels in file names, set "
            "data.label_pattern."
        )
    if len(classes) > limits.CLASSES:
        raise InputError(
            f"data.train has {len(classes):,} classes, and the limit is {limits.CLASSES:,}.\n"
            "Check that the labels are not ids. For numbers to predict, set data.task: regression."
        )
    for spellings in spelt_alike(classes):
        warn(f"{shown_apart(spellings)} are separate classes, but differ only in case, spaces or Unicode form.")
    placeholders = [repr(name) for name in classes if folded(name) in _PLACEHOLDERS]
    if placeholders:
        warn(f"{join_names(placeholders)} is read as a class. If it stands for a missing label, remove it.")
    image_count = len(listing.labels)
    max_plausible_classes = max(20, image_count / 2)
    if is_single_label and len(classes) > max_plausible_classes:
        warn(f"There are {len(classes):,} classes for {image_count:,} images. Is data.task regression?")


def describe_classes(classes: list[str], listing: Listing) -> str:
    """Name the task, and the classes with their counts. Of many classes, show the largest and the smallest."""
    task = listing.task
    heading = f"Task: {task.name}. {task.output_noun.capitalize()}"
    if not task.is_classification:
        return f"{heading}: {join_names(classes, _MOST_SHOWN)}."
    counts = listing.class_counts
    if len(classes) <= _MOST_SHOWN:
        return f"{heading}: {', '.join(f'{name} ({counts[name]:,})' for name in classes)}."
    largest_first = [f"{name} ({counts[name]:,})" for name in sorted(classes, key=lambda name: -counts[name])]
    shown = _MOST_SHOWN // 4
    largest = ", ".join(largest_first[:shown])
    smallest = ", ".join(largest_first[-shown:])
    return f"{heading}: {len(classes):,}, from {largest} down to {smallest}."
