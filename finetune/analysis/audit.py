"""Audits a data set for `finetune check`: what it contains, and what is wrong with it."""

from collections import Counter
from typing import Any

import numpy as np

from finetune.cache.images import ImageCache
from finetune.data.dataset import RARE, ImageDataset
from finetune.data.decoding import PixelRange, Size, upright_size
from finetune.data.descriptors import DESCRIPTOR_IMAGE_SIZE
from finetune.data.listing import spelt_alike
from finetune.data.refs import content
from finetune.data.sources import SPLITS, Sources
from finetune.utils.console import Progress

FORMAT_VERSION = 1
# Problems would make a run lose images or report wrong metrics. Warnings are worth a look, but may be intended.
PROBLEMS = ("unreadable", "missing", "conflicts", "leaks", "label_variants", "unknown_class")
WARNINGS = ("duplicates", "no_label", "rare_classes", "absent_classes", "empty_class_folder")
_SKIP_REASONS = ("unreadable", "missing", "no_label", "not_an_image", "empty_class_folder")

_Record = dict[str, Any]


def audit(sources: Sources, pixel_range: PixelRange | None) -> dict[str, Any]:
    """Decode every image, and return the findings as JSON-ready values. Only temporary files are written."""
    auditor = _Auditor(sources, pixel_range)
    findings = auditor.collect_findings()
    result: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "task": sources.task.name,
        "images": {split: len(indices) for split, indices in auditor.splits.items()},
        "classes": auditor.class_counts,
    }
    if not sources.task.is_single_label and len(auditor.readable):
        result["columns"] = auditor.summarize_label_columns()
    result["sizes"] = auditor.summarize_image_sizes()
    result["pixel_range"] = pixel_range
    result["problems"] = _count_findings(findings, PROBLEMS)
    result["warnings"] = _count_findings(findings, WARNINGS)
    return result | findings


class _Auditor:
    """Decodes the images of every split once, and answers the audit's questions about them.

    Attributes:
        train_classes: The classes that a run would have.
        unknown_classes: The classes that occur only outside the training data.
        splits: The indices of the readable images in each split that was given.
        readable: Those of all splits together.
        class_counts: The number of images by class, and then by split.
    """

    def __init__(self, sources: Sources, pixel_range: PixelRange | None) -> None:
        listings = {split: sources.listing(split) for split in SPLITS if sources.has(split)}
        self.task = sources.task
        self.train_classes = sources.classes
        listed_classes: set[str] = set()
        for listing in listings.values():
            listed_classes.update(listing.class_counts)
        self.unknown_classes = sorted(listed_classes.difference(self.train_classes))

        all_classes = [*self.train_classes, *self.unknown_classes]
        dataset = ImageDataset.from_listings(listings, all_classes, self.task)
        self.image_cache = ImageCache(dataset.images, DESCRIPTOR_IMAGE_SIZE, pixel_range, None)
        self.descriptors = self.image_cache.descriptors()
        self.dataset = dataset.without_unreadable(self.image_cache.problems)

        self.splits: dict[str, np.ndarray] = {}
        self.split_of_image: dict[int, str] = {}
        for split in listings:
            indices = getattr(self.dataset, split)
            self.splits[split] = indices
            self.split_of_image.update(dict.fromkeys(indices.tolist(), split))
        self.readable = np.concatenate(list(self.splits.values()))
        self.class_counts = self._count_classes()

    def collect_findings(self) -> dict[str, list[Any]]:
        """Return a list for every kind of finding, which is empty if there is none."""
        findings: dict[str, list[Any]] = {}
        for reason in _SKIP_REASONS:
            skipped = self.dataset.skipped.get(reason, [])
            findings[reason] = [{"path": path, "detail": detail} for path, detail in skipped]

        duplicates = self._find_duplicates()
        leaked_duplicates = [group for group in duplicates if _images_differ_in(group, "split")]
        findings["duplicates"] = duplicates
        findings["conflicts"] = [group for group in duplicates if _images_differ_in(group, "label")]
        findings["leaks"] = leaked_duplicates + self._find_leaked_groups()
        findings["label_variants"] = spelt_alike(self.dataset.classes)
        findings["unknown_class"] = self.unknown_classes
        findings["rare_classes"] = self._find_rare_classes()
        findings["absent_classes"] = self._find_absent_classes()
        return findings

    def summarize_label_columns(self) -> dict[str, dict[str, float]]:
        """Return the range and the mean of each label or target."""
        columns = self.dataset.labels[self.readable].T
        summaries = {}
        for name, column in zip(self.dataset.classes, columns, strict=True):
            summaries[name] = {
                "min": float(column.min()),
                "mean": float(column.mean()),
                "max": float(column.max()),
            }
        return summaries

    def summarize_image_sizes(self) -> dict[str, Any]:
        """Return the smallest, median and largest image size by area, and the number of different sizes."""
        size_counts: Counter[Size] = Counter()
        with Progress("Measuring", len(self.readable)) as progress:
            for index in self.readable.tolist():
                size = upright_size(content(self.dataset.images[index]))
                if size:
                    size_counts[size] += 1
                progress.advance()
        if not size_counts:
            return {}
        by_area = sorted(size_counts.elements(), key=lambda size: size[0] * size[1])
        return {
            "smallest": _describe_size(by_area[0]),
            "median": _describe_size(by_area[len(by_area) // 2]),
            "largest": _describe_size(by_area[-1]),
            "different": len(size_counts),
        }

    def _count_classes(self) -> dict[str, dict[str, int]]:
        classes = self.dataset.classes
        class_counts: dict[str, dict[str, int]] = {name: {} for name in classes}
        for split, indices in self.splits.items():
            counts = self.dataset.counts(indices).tolist()
            for name, count in zip(classes, counts, strict=True):
                class_counts[name][split] = count
        return class_counts

    def _find_duplicates(self) -> list[_Record]:
        """Return each set of identical or nearly identical images."""
        if not len(self.readable):
            return []
        group_ids = self.descriptors.duplicates(self.readable)
        duplicates = []
        for members in _list_groups(self.readable, group_ids):
            content_hashes = set(self.image_cache.keys[members])
            kind = "exact" if len(content_hashes) == 1 else "near"
            duplicates.append({"kind": kind, "images": self._describe_images(members)})
        return duplicates

    def _find_leaked_groups(self) -> list[_Record]:
        """Return each of the user's named groups that has images in more than one split."""
        group_ids = self.dataset.group_numbers(self.readable)
        leaks = []
        for members in _list_groups(self.readable, group_ids):
            # The members are in the order of the splits, so it is enough to compare the ends.
            first = members[0]
            last = members[-1]
            if self.split_of_image[first] != self.split_of_image[last]:
                leaks.append(
                    {
                        "kind": "group",
                        "group": self.dataset.named_groups[first],
                        "images": self._describe_images(members),
                    }
                )
        return leaks

    def _find_rare_classes(self) -> list[str]:
        if not self.task.is_classification:
            return []
        return [name for name in self.train_classes if self.class_counts[name]["train"] <= RARE]

    def _find_absent_classes(self) -> list[_Record]:
        """Return the training classes that a held-out split has no image of."""
        absent = []
        for split in list(self.splits)[1:]:
            for name in self.train_classes:
                if not self.class_counts[name][split]:
                    absent.append({"class": name, "split": split})
        return absent

    def _describe_images(self, indices: np.ndarray) -> list[_Record]:
        dataset = self.dataset
        return [
            {
                "path": str(dataset.images[index]),
                "label": self.task.decode(dataset.labels[index], dataset.classes),
                "split": self.split_of_image[index],
            }
            for index in indices.tolist()
        ]


def _list_groups(indices: np.ndarray, group_ids: np.ndarray) -> list[np.ndarray]:
    """Return the indices in each group that has more than one member, ordered by the groups' first members."""
    _, group_of_row, group_sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
    rows = np.flatnonzero(group_sizes[group_of_row] > 1)
    if not len(rows):
        return []
    by_group = group_of_row[rows].argsort(kind="stable")
    rows = rows[by_group]
    group_changes = np.diff(group_of_row[rows])
    group_starts = np.flatnonzero(group_changes) + 1
    groups = np.split(indices[rows], group_starts)
    return sorted(groups, key=lambda members: members[0])


def _images_differ_in(group: _Record, key: str) -> bool:
    values = {image[key] for image in group["images"]}
    return len(values) > 1


def _describe_size(size: Size) -> dict[str, int]:
    height, width = size
    return {"height": height, "width": width}


def _count_findings(findings: dict[str, list[Any]], kinds: tuple[str, ...]) -> dict[str, int]:
    return {kind: len(findings[kind]) for kind in kinds if findings[kind]}
