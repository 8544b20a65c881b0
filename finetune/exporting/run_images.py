"""Finds a run's labelled images again, to calibrate, refit or score an export on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from finetune import run_folder
from finetune.data.readers.stored_names import images_named
from finetune.data.refs import ImageRef
from finetune.model.network import Network

_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class LabelledImages:
    """Images in an order that is as good as random, so that the first few are a fair sample.

    Attributes:
        labels: The encoded labels, as the model is trained on them.
        groups: Related images, such as shots of one scene, have the same number.
        kind: What a message calls the images, such as "test".
    """

    refs: list[ImageRef]
    labels: np.ndarray
    groups: np.ndarray
    kind: str

    def __len__(self) -> int:
        return len(self.refs)

    def select(self, indices: Iterable[int]) -> "LabelledImages":
        """Return the images with these indices."""
        chosen = np.fromiter(indices, dtype=np.int64)
        refs = [self.refs[index] for index in chosen]
        return replace(self, refs=refs, labels=self.labels[chosen], groups=self.groups[chosen])


def list_images(run: Path, model: Network, *splits: str, most: int | None = None) -> LabelledImages | None:
    """Return at most `most` of the run's images in these splits, or None if it lists none."""
    rows = sorted(run_folder.listed_images(run, *splits), key=lambda row: row["digest"])[:most]
    if not rows:
        return None
    return LabelledImages(
        refs=images_named(row["path"] for row in rows),
        labels=encode_labels(model, [model.task.parse_label(row["label"]) for row in rows]),
        groups=np.unique([row.get("group") or row["digest"] for row in rows], return_inverse=True)[1],
        kind=" and ".join(_SPLIT_NAMES[split] for split in splits),
    )


def list_fitted_images(run: Path, model: Network, most: int | None = None) -> LabelledImages | None:
    """Return the labelled images that the saved head was fitted on."""
    splits = ("train", "val") if run_folder.was_refitted_on_validation(run) else ("train",)
    return list_images(run, model, *splits, most=most)


def list_held_out_images(run: Path, model: Network, most: int | None = None) -> LabelledImages | None:
    """Return the test images, or else validation images that the saved model was not fitted on."""
    test = list_images(run, model, "test", most=most)
    if test or run_folder.was_refitted_on_validation(run):
        return test
    return list_images(run, model, "val", most=most)


def encode_labels(model: Network, labels: list[Any]) -> np.ndarray:
    """Turn raw labels into those that the model is trained on."""
    encoded = model.task.encode(labels, model.classes)
    return model.task.subtract_offsets(encoded, model.architecture.target_offsets)
