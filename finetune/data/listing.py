"""The `Listing` that every reader returns, and helpers that compare class names."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from finetune.data.refs import ImageRef
from finetune.errors import join_names
from finetune.tasks import MULTICLASS, Task

# The keys are stored in summary.json and skipped.csv. The values complete the sentence "Skipped 3, ...".
SKIPPED_BECAUSE = {
    "unreadable": "cannot be read",
    "missing": "no such file",
    "not_an_image": "not an image",
    "no_label": "with no label",
    "empty_class_folder": "a class folder with no images",
    "unknown_class": "of a class that the model does not have",
    "held_out": "unlabelled, and a duplicate of a validation or test image",
    "teacher_class": "unlabelled, and to the teacher of a class that the model does not have",
    "removed": "unlabelled, and a duplicate of an excluded or dropped image",
    "already_labelled": "unlabelled, and a duplicate of a training image",
}
Skipped = defaultdict[str, list[tuple[str, str]]]  # maps a reason to pairs of a name and a detail


@dataclass
class Listing:
    """The examples of one split, before any image is decoded.

    Attributes:
        images: Where every image is.
        labels: Every image's label: a class name, a tuple of class names, or a tuple of numbers.
        task: The task that the labels are for.
        columns: The names of the classes or targets, if the source has a column for every one.
        groups: Every image's group, such as its patient, if the source names any. A group stays in one split.
        skipped: What the source holds that cannot be used, by reason.
        details: Sentences about how the source was interpreted, which the user can check.
        has_named_labels: Whether the source itself calls these the labels, as a column named `class` does.
        label_column: The name of the one column that the labels came from, if the source is such a table.
        has_other_splits: Whether the source is a label file that also assigns images to other splits.
    """

    images: list[ImageRef] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    task: Task = MULTICLASS
    columns: list[str] | None = None
    groups: list[str] | None = None
    skipped: Skipped = field(default_factory=lambda: defaultdict(list))
    details: list[str] = field(default_factory=list)
    has_named_labels: bool = False
    label_column: str | None = None
    has_other_splits: bool = False

    def add(self, image: ImageRef, label: Any) -> None:
        """Append one example."""
        self.images.append(image)
        self.labels.append(label)

    def skip(self, reason: str, name: str, detail: str = "") -> None:
        """Record something that cannot be used. `reason` is a key of `SKIPPED_BECAUSE`."""
        self.skipped[reason].append((name, detail))

    def skip_missing(self, name: str, candidates: list[str], where: str) -> None:
        """Record a name that matches no file, or several `candidates`. `where` says where the name stands."""
        if candidates:
            where += f" may mean {join_names(candidates)}"
        self.skip("missing", name or "(an empty cell)", where)

    def without(self, is_unlabelled: Callable[[Any], bool]) -> Self:
        """Return a listing in which the images with some labels are skipped, as having no label."""
        kept = []
        for index, label in enumerate(self.labels):
            if is_unlabelled(label):
                self.skip("no_label", str(self.images[index]))
            else:
                kept.append(index)
        return self.only(kept)

    def only(self, indices: list[int], keep_skipped: bool = True) -> Self:
        """Return a listing of the examples at `indices`."""
        images = [self.images[index] for index in indices]
        labels = [self.labels[index] for index in indices]
        groups = self.groups
        if groups:
            groups = [groups[index] for index in indices]
        skipped = self.skipped if keep_skipped else defaultdict(list)
        return replace(self, images=images, labels=labels, groups=groups, skipped=skipped)

    def find_conflicts(self) -> set[str]:
        """Return the images that are listed several times with different labels."""
        if len(set(self.images)) == len(self.images):
            return set()
        first_labels: dict[ImageRef, Any] = {}
        conflicting = set()
        for image, label in zip(self.images, self.labels, strict=True):
            if first_labels.setdefault(image, label) != label:
                conflicting.add(str(image))
        return conflicting

    def with_columns(self, names: list[str]) -> Self | None:
        """Return the listing with its regression targets in the order of `names`, or None if it has other targets."""
        columns = [folded(name) for name in self.columns or []]
        wanted = [folded(name) for name in names]
        if len(columns) == len(wanted) == 1:
            return self
        if sorted(columns) != sorted(wanted):
            return None
        order = [columns.index(name) for name in wanted]
        labels = [tuple(label[column] for column in order) for label in self.labels]
        return replace(self, labels=labels, columns=names)

    @property
    def class_counts(self) -> Counter[str]:
        """The number of images of every class."""
        counts: Counter[str] = Counter()
        for label, image_count in Counter(self.labels).items():
            class_names = self.task.names_in(label)
            counts.update(dict.fromkeys(class_names, image_count))
        return counts


def list_classes(listing: Listing) -> list[str]:
    """Return the names of a listing's classes or targets, in the order of a model's outputs."""
    return listing.columns or sorted(listing.class_counts)


def folded(text: str) -> str:
    """Normalize text for comparison, so that letter case, Unicode form and whitespace make no difference."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    words = text.casefold().split()
    return "".join(words)


def spelt_alike(names: Iterable[str]) -> list[list[str]]:
    """Find the sets of names that differ only in letter case, whitespace or Unicode form."""
    by_folded_name = defaultdict(list)
    for name in sorted(set(names)):
        by_folded_name[folded(name)].append(name)
    return [spellings for spellings in by_folded_name.values() if len(spellings) > 1]


def shown_apart(names: list[str]) -> str:
    """Quote names for a message, with escapes if they would otherwise look the same on the screen."""
    appearances = {unicodedata.normalize("NFKC", name) for name in names}
    look_the_same = len(appearances) < len(names)
    quote = ascii if look_the_same else repr
    return " and ".join(quote(name) for name in names)
