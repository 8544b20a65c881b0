"""What is in a data set, and what is wrong with it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from finetune.cache.images import ImageCache
from finetune.data.dataset import RARE, ImageDataset
from finetune.data.decoding import PixelRange, upright_size
from finetune.data.descriptors import SIZE_FOR_SIGNATURES
from finetune.data.listing import spelt_alike
from finetune.data.refs import content
from finetune.data.sources import SPLITS, Sources
from finetune.tasks import MULTICLASS, REGRESSION
from finetune.utils.console import Progress

FORMAT_VERSION = 1
# What would make a run lose images or misreport. The rest is worth a look, but may be as it should be.
PROBLEMS = ("unreadable", "missing", "conflicts", "leaks", "label_variants", "unknown_class")
WARNINGS = ("duplicates", "no_label", "rare_classes", "absent_classes", "empty_class_folder")


def audit(sources: Sources, pixel_range: PixelRange | None) -> dict[str, Any]:
    """Every image is decoded. Nothing is written but temporary files."""
    listings = {split: sources.listing(split) for split in SPLITS if sources.has(split)}
    task, known = sources.task, sources.classes
    others = sorted({name for listing in listings.values() for name in listing.class_counts} - set(known))
    images = ImageDataset.from_listings(listings, [*known, *others], task)
    pixels = ImageCache(images.images, SIZE_FOR_SIGNATURES, pixel_range, None)
    signatures = pixels.descriptors()
    images = images.without_unreadable(pixels.problems)
    splits = {split: getattr(images, split) for split in listings}
    split_of = {at: split for split, positions in splits.items() for at in positions.tolist()}
    readable = np.concatenate(list(splits.values()))

    def described(members: np.ndarray) -> list[dict[str, Any]]:
        labels = (task.decode(images.labels[at], images.classes) for at in members)
        return [
            {"path": str(images.images[at]), "label": label, "split": split_of[at]}
            for at, label in zip(members.tolist(), labels, strict=True)
        ]

    duplicates = [
        {"kind": "exact" if len(set(pixels.keys[members])) == 1 else "near", "images": described(members)}
        for members in (_sets(readable, signatures.duplicates(readable)) if len(readable) else ())
    ]
    groups = [
        {"kind": "group", "group": images.named_groups[members[0]], "images": described(members)}
        for members in _sets(readable, images.group_numbers(readable))
        if split_of[members[0]] != split_of[members[-1]]
    ]
    counts = {split: dict(zip(images.classes, images.counts(at).tolist(), strict=True)) for split, at in splits.items()}
    skipped = {reason: [{"path": name, "detail": why} for name, why in each] for reason, each in images.skipped.items()}
    found: dict[str, list[Any]] = {
        **{reason: skipped.get(reason, []) for reason in ("unreadable", "missing", "no_label", "not_an_image")},
        "empty_class_folder": skipped.get("empty_class_folder", []),
        "duplicates": duplicates,
        "conflicts": [each for each in duplicates if _differ(each, "label")],
        "leaks": [each for each in duplicates if _differ(each, "split")] + groups,
        "label_variants": spelt_alike(images.classes),
        "unknown_class": others,
        "rare_classes": [name for name in known if task is not REGRESSION and counts["train"][name] <= RARE],
        "absent_classes": [
            {"class": name, "split": split} for split in list(counts)[1:] for name in known if not counts[split][name]
        ],
    }
    return {
        "format_version": FORMAT_VERSION,
        "task": task.name,
        "images": {split: len(positions) for split, positions in splits.items()},
        "classes": {name: {split: counts[split][name] for split in splits} for name in images.classes},
        **({} if task is MULTICLASS or not len(readable) else {"columns": _columns(images, readable)}),
        "sizes": _sizes(images, readable),
        "pixel_range": pixel_range,
        "problems": {kind: len(found[kind]) for kind in PROBLEMS if found[kind]},
        "warnings": {kind: len(found[kind]) for kind in WARNINGS if found[kind]},
        **found,
    }


def _sets(positions: np.ndarray, groups: np.ndarray) -> Iterator[np.ndarray]:
    """The positions of each group that has more than one, in the order of their first."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    shared = np.flatnonzero(sizes[group_of] > 1)
    order = shared[group_of[shared].argsort(kind="stable")]
    sets = np.split(positions[order], np.flatnonzero(np.diff(group_of[order])) + 1) if len(order) else []
    return iter(sorted(sets, key=lambda members: members[0]))


def _differ(duplicate: dict[str, Any], key: str) -> bool:
    return len({image[key] for image in duplicate["images"]}) > 1


def _columns(images: ImageDataset, positions: np.ndarray) -> dict[str, dict[str, float]]:
    return {
        name: {"min": float(column.min()), "mean": float(column.mean()), "max": float(column.max())}
        for name, column in zip(images.classes, images.labels[positions].T, strict=True)
    }


def _sizes(images: ImageDataset, positions: np.ndarray) -> dict[str, Any]:
    counts: Counter[tuple[int, int]] = Counter()
    with Progress("Measuring", len(positions)) as progress:
        for at in positions.tolist():
            counts.update(filter(None, [upright_size(content(images.images[at]))]))
            progress.advance()
    by_area = sorted(counts.elements(), key=lambda size: size[0] * size[1])
    if not by_area:
        return {}
    chosen = {"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]}
    return {name: {"height": size[0], "width": size[1]} for name, size in chosen.items()} | {"different": len(counts)}
