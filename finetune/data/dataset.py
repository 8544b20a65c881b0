"""Labelled images on their way into a run: one numbering of the classes, what was skipped, and the split."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from finetune.data.descriptors import Descriptors
from finetune.data.duplicates import joined
from finetune.data.listing import SKIPPED_BECAUSE, Listing, Skipped, folded, shown_apart, spelt_alike
from finetune.data.refs import ImageRef
from finetune.data.splits import held_out, held_out_as_before
from finetune.errors import InputError, join_names
from finetune.tasks import Task
from finetune.utils.console import note, warn

UNLABELLED_KEY = "model.distill.unlabelled"
RARE = 2  # a class with no more images than this
_MOST_NAMED = 10
_TOLERATED_UNREADABLE = 10
_TOLERATED_UNREADABLE_SHARE = 0.05


def _no_indices() -> np.ndarray:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class ImageDataset:
    """One list of images from one or more sources, with their encoded labels. It never changes once it is made.

    `train`, `val` and `test` are indices into `images`. They are empty until `split` returns a dataset with them.
    So is `unlabelled`: the images that a teacher labels, which are trained on and never scored.
    """

    images: list[ImageRef]
    labels: np.ndarray
    classes: list[str]
    task: Task
    sources: dict[str, range]  # the indices from data.train, data.val, data.test and the unlabelled images
    named_groups: list[str]  # each image's cell in a table's group column, or ""
    strata: np.ndarray  # every split gets its share of each stratum
    skipped: Skipped
    train: np.ndarray = field(default_factory=_no_indices)
    val: np.ndarray = field(default_factory=_no_indices)
    test: np.ndarray = field(default_factory=_no_indices)
    unlabelled: np.ndarray = field(default_factory=_no_indices)
    groups: np.ndarray = field(default_factory=_no_indices)  # related images of one source have the same number
    leaked: int = 0  # images of a separate val source that have a copy, or a row of their group, in train
    is_split: bool = False

    @classmethod
    def from_listings(cls, listings: Mapping[str, Listing], classes: list[str], task: Task) -> Self:
        """Join the listings of the splits, and encode their labels by `classes`."""
        images: list[ImageRef] = []
        skipped: Skipped = defaultdict(list)
        sources: dict[str, range] = {}
        named_groups: list[str] = []
        encoded = []
        for split, listing in listings.items():
            for reason, entries in listing.skipped.items():
                skipped[reason] += entries
            listing = _with_known_classes(listing, split, classes, task, skipped)
            sources[split] = range(len(images), len(images) + len(listing.images))
            images += listing.images
            named_groups += listing.groups or [""] * len(listing.images)
            encoded.append(task.encode(listing.labels, classes))
        labels = np.concatenate(encoded)
        return cls(images, labels, classes, task, sources, named_groups, task.strata(labels), skipped)

    def with_unlabelled(self, images: list[ImageRef]) -> Self:
        """Return the dataset with these images at its end. Their labels and strata are 0 until a teacher sets them."""
        start = len(self.images)
        return replace(
            self,
            images=self.images + images,
            labels=append_zeros(self.labels, len(images)),
            sources=self.sources | {"unlabelled": range(start, start + len(images))},
            named_groups=self.named_groups + [""] * len(images),
            strata=append_zeros(self.strata, len(images)),
        )

    def without_unlabelled(self, reason: str, details: Mapping[int, str]) -> Self:
        """Skip the unlabelled images whose indices are the keys of `details`, and say how many they are."""
        if not details:
            return self
        note(f"Skipped {len(details):,}, {SKIPPED_BECAUSE[reason]}.")
        skipped = self.skipped.copy()
        entries = [(str(self.images[index]), detail) for index, detail in details.items()]
        skipped[reason] = skipped[reason] + entries
        return replace(self, skipped=skipped, unlabelled=np.setdiff1d(self.unlabelled, list(details)))

    def indices(self, split: str) -> np.ndarray:
        """Return the indices of `train`, `val`, `test` or `unlabelled`."""
        return {"train": self.train, "val": self.val, "test": self.test, "unlabelled": self.unlabelled}[split]

    @property
    def all_training(self) -> np.ndarray:
        """The indices of the images that the epochs train on: `train`, and then `unlabelled`."""
        return np.concatenate([self.train, self.unlabelled])

    def counts(self, indices: np.ndarray) -> np.ndarray:
        """Count the images of each class among `indices`."""
        return self.task.counts(self.labels[indices], len(self.classes))

    def split(
        self,
        problems: Mapping[int, str],
        descriptors: Descriptors,
        fraction: float,
        seed: int,
        earlier: Mapping[str, bool] | None = None,
    ) -> Self:
        """Return the dataset without its unreadable images, and with a `fraction` of train held out as val.

        `earlier` is a result of `find_held_out`, which this split then follows as far as it can.
        """
        dataset = self.without_unreadable(problems)
        dataset._report_skipped()
        dataset = dataset._with_groups(descriptors)
        if "train" in dataset.sources:
            dataset = dataset._with_held_out(fraction, seed, earlier)
        for split in ("val", "test"):
            indices = dataset.indices(split)
            absent = dataset._classes_where(dataset.counts(indices) == 0)
            if len(indices) and absent:
                those = "that class" if len(absent) == 1 else "those classes"
                note(f"No {split} images of {join_names(absent)}, so the {split} metrics say nothing of {those}.")
        return replace(dataset, is_split=True)

    def find_held_out(
        self, problems: Mapping[int, str], descriptors: Descriptors, fraction: float, seed: int
    ) -> dict[str, bool]:
        """Return, by name, whether `split` would hold each readable training image out."""
        dataset = self.without_unreadable(problems)
        train = dataset.train
        if not len(train):
            return {}
        is_held_out = held_out(dataset._with_groups(descriptors).groups[train], self.strata[train], fraction, seed)
        return dict(zip((str(self.images[index]) for index in train), is_held_out.tolist(), strict=True))

    def without_unreadable(self, problems: Mapping[int, str]) -> Self:
        """Return the dataset in which each source's readable images form its split. `problems` is by index."""
        skipped: Skipped = defaultdict(list)
        for reason, entries in self.skipped.items():
            skipped[reason] = list(entries)
        for index, why in sorted(problems.items()):
            skipped["unreadable"].append((str(self.images[index]), why))
        splits: dict[str, Any] = {}
        for split, source in self.sources.items():
            indices = np.arange(source.start, source.stop)
            splits[split] = np.setdiff1d(indices, list(problems)).astype(np.int64)
        return replace(self, skipped=skipped, **splits)

    def _report_skipped(self) -> None:
        """Name what was skipped, and refuse a source of which too much is unreadable."""
        for reason, entries in self.skipped.items():
            lines = [f"Skipped {len(entries):,}, {SKIPPED_BECAUSE[reason]}:"]
            for name, detail in entries[:_MOST_NAMED]:
                lines.append(f"{name} ({detail})" if detail else name)
            if len(entries) > _MOST_NAMED:
                lines.append(f"and {len(entries) - _MOST_NAMED:,} more")
            warn("\n  ".join(lines))
        for split, source in self.sources.items():
            failed = len(source) - len(self.indices(split))
            tolerated = max(_TOLERATED_UNREADABLE, _TOLERATED_UNREADABLE_SHARE * len(source))
            if failed == len(source) or failed > tolerated:
                key = UNLABELLED_KEY if split == "unlabelled" else f"data.{split}"
                raise InputError(
                    f"{key}: {failed:,} of {len(source):,} images cannot be read, which is too many to go on.\n"
                    "Fix or remove the files named above."
                )

    def group_numbers(self, indices: np.ndarray) -> np.ndarray:
        """Give the rows of each group that a table names one number. Every other image gets one of its own."""
        first_index: dict[str, int] = {}
        numbers = []
        for index in indices.tolist():
            name = folded(self.named_groups[index])
            numbers.append(first_index.setdefault(name, index) if name else index)
        return np.array(numbers, dtype=np.int64)

    def _with_groups(self, descriptors: Descriptors) -> Self:
        """Group the related images of each source: duplicates, and named groups or else scenes.

        A group of training images stays in one split and one fold. In any split, it counts as one for an interval.
        """
        readable = np.concatenate([self.train, self.val, self.test])
        duplicates = np.zeros_like(descriptors.ids)
        duplicates[readable] = descriptors.duplicates(readable)
        named = np.zeros(len(self.images), dtype=np.int64)
        named[readable] = self.group_numbers(readable)

        has_duplicate_in_train = np.isin(duplicates[self.val], duplicates[self.train])
        has_group_in_train = np.isin(named[self.val], named[self.train])
        leaked = int(np.count_nonzero(has_duplicate_in_train | has_group_in_train))
        if leaked:
            warn(f"{leaked:,} val images have a copy, or their group, in train. `finetune check` lists them.")

        groups = descriptors.ids.copy()
        for split in self.sources.keys() - {"unlabelled"}:  # those are never held out, so they need no groups
            indices = self.indices(split)
            # Those who name their groups know better than a guess from colours.
            if any(self.named_groups):
                related = named[indices]
            else:
                related = descriptors.scenes(indices, self.strata[indices])
            groups[indices] = joined(descriptors.ids[indices], duplicates[indices], related)
        return replace(self, groups=groups, leaked=leaked)

    def _with_held_out(self, fraction: float, seed: int, earlier: Mapping[str, bool] | None) -> Self:
        """Move a fraction of the training images to val, in whole groups."""
        self._check_class_sizes()
        train = self.train
        val = self.val
        if fraction:
            arguments = (self.groups[train], self.strata[train], fraction, seed)
            if earlier:
                vote_of = {True: 1, False: -1, None: 0}
                votes = np.array([vote_of[earlier.get(str(self.images[index]))] for index in train])
                is_held_out = held_out_as_before(*arguments, votes)
            else:
                is_held_out = held_out(*arguments)
            val = train[is_held_out]
            train = train[~is_held_out]
            if not len(val):
                warn("There are too few different images, or groups, to hold any out, so nothing is validated.")
        validating = f" and {len(val):,} validation" if len(val) else ""
        note(f"{len(self.classes):,} {self.task.output_noun}: {len(train):,} training{validating} images.")
        return replace(self, train=train, val=val)

    def _check_class_sizes(self) -> None:
        sizes = self.counts(self.train)
        if self.task.is_single_label and np.count_nonzero(sizes) < 2:
            raise InputError("data.train: fewer than two classes have a readable image. Fix the files named above.")
        empty = self._classes_where(sizes == 0)
        if empty:
            warn(f"No training images of {join_names(empty)}, so the model cannot learn that.")
        rare = self._classes_where((sizes > 0) & (sizes <= RARE))
        if rare:
            warn(f"Only one or two images of {join_names(rare)}: too few to learn well, or to measure.")

    def _classes_where(self, is_chosen: np.ndarray) -> list[str]:
        return [self.classes[index] for index in np.flatnonzero(is_chosen)]


def append_zeros(values: np.ndarray, count: int) -> np.ndarray:
    """Return the array with `count` more rows, which are all 0."""
    return np.concatenate([values, np.zeros((count, *values.shape[1:]), values.dtype)])


def _with_known_classes(listing: Listing, split: str, classes: list[str], task: Task, skipped: Skipped) -> Listing:
    """Leave out the images of classes that the model has no output for, and add them to `skipped`."""
    if listing.task is not task:
        raise InputError(f"data.{split} is for {listing.task.name}, but the model is for {task.name}.")
    if not task.is_classification:
        return _with_targets_in_order(listing, split, classes)
    known = set(classes)
    unknown = sorted(listing.class_counts.keys() - known)
    kept = [index for index, label in enumerate(listing.labels) if known.issuperset(task.names_in(label))]
    if not kept or (unknown and split == "train"):
        raise InputError(
            f"data.{split} has the classes {join_names(unknown)}, but the model has {join_names(classes)}.\n"
            "Classes must have the same names everywhere."
        )
    if not unknown:
        return listing

    for spellings in spelt_alike([*classes, *unknown]):
        if not known.issuperset(spellings):
            warn(f"data.{split}: {shown_apart(spellings)} differ only in case, spaces or Unicode form.")
    for image, label in zip(listing.images, listing.labels, strict=True):
        names = [name for name in task.names_in(label) if name not in known]
        if names:
            skipped["unknown_class"].append((str(image), f"class {join_names(names)}"))
    return listing.only(kept)


def _with_targets_in_order(listing: Listing, split: str, classes: list[str]) -> Listing:
    """Put a table's regression targets into the order of the model's outputs."""
    ordered = listing.with_columns(classes)
    if ordered is None:
        columns = join_names(listing.columns or [])
        raise InputError(f"data.{split} has the targets {columns}, but the model has {join_names(classes)}.")
    return ordered
