"""What every kind of source becomes: images with their labels as read, and what was left out."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from finetune.data.refs import ImageRef
from finetune.tasks import MULTICLASS, Task

SKIPPED_BECAUSE = {
    "unreadable": "cannot be read",
    "missing": "no such file",
    "not_an_image": "not an image",
    "no_label": "with no label",
    "empty_class_folder": "a class folder with no images",
    "unknown_class": "of a class that the model does not have",
}
Skipped = defaultdict[str, list[tuple[str, str]]]  # for each reason, pairs of a name and what is wrong with it


@dataclass
class Listing:
    """`columns` name the classes or targets where a table's columns do. Images of one `group` stay in one split."""

    images: list[ImageRef] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    task: Task = MULTICLASS
    columns: list[str] | None = None
    groups: list[str] | None = None
    skipped: Skipped = field(default_factory=lambda: defaultdict(list))

    def add(self, image: ImageRef, label: Any) -> None:
        self.images.append(image)
        self.labels.append(label)

    def skip(self, reason: str, name: str, detail: str = "") -> None:
        self.skipped[reason].append((name, detail))

    def only(self, positions: list[int]) -> "Listing":
        images, labels = [self.images[at] for at in positions], [self.labels[at] for at in positions]
        groups = self.groups and [self.groups[at] for at in positions]
        return replace(self, images=images, labels=labels, groups=groups, skipped=defaultdict(list))

    @property
    def class_counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for label, count in Counter(self.labels).items():
            counts.update(dict.fromkeys(self.task.names_in(label), count))
        return counts


def folded(text: str) -> str:
    """Text without its letter case, its Unicode form and its spaces."""
    return "".join((text if text.isascii() else unicodedata.normalize("NFKC", text)).casefold().split())


def spelt_alike(names: Iterable[str]) -> list[list[str]]:
    """The sets of names that differ only in case, spaces or Unicode form."""
    spellings = defaultdict(list)
    for name in sorted(set(names)):
        spellings[folded(name)].append(name)
    return [each for each in spellings.values() if len(each) > 1]


def shown_apart(names: list[str]) -> str:
    """Names that may look the same on screen, in a way that does not."""
    looks_same = len({unicodedata.normalize("NFKC", name) for name in names}) < len(names)
    return " and ".join(map(ascii if looks_same else repr, names))
