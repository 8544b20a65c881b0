"""Finds the held-out images that a model has in effect been trained on: copies, near-duplicates, and shared groups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from finetune.data.descriptors import Descriptors
from finetune.data.listing import folded

LeakKind = Literal["copy", "near-duplicate", "group"]


class Leak(NamedTuple):
    """A held-out image, by its position, and a training image that it is related to."""

    position: int
    kind: LeakKind
    training_path: str


@dataclass(frozen=True)
class ImageList:
    """What is compared of some images.

    Attributes:
        paths: The name of each image.
        digests: The hash of each image's content.
        group_names: Each image's cell in a table's group column, or "".
        descriptors: The descriptors of the images at the positions `described`. The others can no longer be read.
    """

    paths: Sequence[str]
    digests: Sequence[str]
    group_names: Sequence[str]
    descriptors: Descriptors | None
    described: np.ndarray


def find_leaks(held_out: ImageList, training: ImageList, inherited: Iterable[str] = ()) -> list[Leak]:
    """Return one leak for each held-out image that has any, of the closest kind.

    `inherited` holds the digests of what earlier runs were trained on. A copy of such an image has no training path.
    """
    path_by_digest = dict.fromkeys(inherited, "") | dict(zip(training.digests, training.paths, strict=True))
    path_by_group = {
        folded(name): path for name, path in zip(training.group_names, training.paths, strict=True) if folded(name)
    }
    near_duplicates = _find_near_duplicates(held_out, training)

    leaks = []
    for position, (digest, group_name) in enumerate(zip(held_out.digests, held_out.group_names, strict=True)):
        if digest in path_by_digest:
            leaks.append(Leak(position, "copy", path_by_digest[digest]))
        elif position in near_duplicates:
            leaks.append(Leak(position, "near-duplicate", near_duplicates[position]))
        elif folded(group_name) in path_by_group:
            leaks.append(Leak(position, "group", path_by_group[folded(group_name)]))
    return leaks


def _find_near_duplicates(held_out: ImageList, training: ImageList) -> dict[int, str]:
    """Map the position of each held-out image that has a duplicate in `training` to that duplicate's path."""
    if held_out.descriptors is None or training.descriptors is None:
        return {}
    both = training.descriptors.followed_by(held_out.descriptors)
    duplicate_ids = both.duplicates(np.arange(len(both.ids))).tolist()
    training_count = len(training.described)
    training_position_by_id = dict(zip(duplicate_ids[:training_count], training.described.tolist(), strict=True))

    found = {}
    for position, duplicate_id in zip(held_out.described.tolist(), duplicate_ids[training_count:], strict=True):
        if duplicate_id in training_position_by_id:
            found[position] = training.paths[training_position_by_id[duplicate_id]]
    return found
