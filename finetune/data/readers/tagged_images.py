"""Builds a listing from image names that each have a set of tags, as COCO and CVAT files give them."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from finetune.data.listing import Listing
from finetune.data.readers.base import ReadRequest
from finetune.data.readers.label_values import build_listing
from finetune.data.readers.tables.paths import resolve_names
from finetune.errors import InputError
from finetune.tasks import MULTICLASS, MULTILABEL, Task
from finetune.utils.console import warn


class TaggedImage(NamedTuple):
    """An image as a label file names it, with its class names."""

    name: str
    tags: set[str]


def choose_task(images: Iterable[TaggedImage], request: ReadRequest) -> Task:
    """Return the task that was asked for, or else multi-label if any image has several tags."""
    if request.task:
        return request.task
    with_several = [image.name for image in images if len(image.tags) > 1]
    if len(with_several) == 1:
        warn(f"The task is multilabel only because {with_several[0]} has several labels.")
    return MULTILABEL if with_several else MULTICLASS


def list_tagged_images(images: list[TaggedImage], task: Task, path: Path, request: ReadRequest) -> Listing:
    """List the images that the label file at `path` names, with their tags as labels.

    An image with no tag is a negative example for multi-label classification, and is otherwise skipped.
    """
    found = resolve_names([image.name for image in images], path, request.settings.table.images)
    keeps_untagged = task.is_classification and not task.is_single_label
    raw = Listing()
    for image, candidates in zip(images, found.paths, strict=True):
        if len(candidates) != 1:
            raw.skip_missing(image.name, candidates, path.name)
        elif image.tags or keeps_untagged:
            raw.add(candidates[0], tuple(sorted(image.tags)))
        else:
            raw.skip("no_label", candidates[0], path.name)
    if not raw.images:
        raise InputError("no image has both a file and a label. If the files are elsewhere, set data.table.images.")

    details = [f"Files {found.description}."]
    if keeps_untagged:
        listing = Listing(raw.images, raw.labels, task)
        untagged_count = raw.labels.count(())
        if untagged_count:
            details.append(f"{untagged_count:,} images have no annotation, and count as having none of the classes.")
    else:
        listing = build_listing(raw.images, raw.labels, key=request.key, task=task)
    listing.skipped = raw.skipped
    listing.details = details
    listing.has_named_labels = True
    return listing
