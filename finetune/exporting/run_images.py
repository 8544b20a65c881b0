"""Finds a run's labelled images again, to calibrate, refit or score an export on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from finetune import run_folder
from finetune.cache.keys import hex_digest
from finetune.data.decoding import Size, decode
from finetune.data.readers.stored_names import images_named
from finetune.data.refs import ImageRef
from finetune.data.splits import count_images_of_lone_classes
from finetune.errors import InputError
from finetune.inference.cached_features import open_images
from finetune.inference.classifier import Classifier
from finetune.inference.image_inputs import each_image
from finetune.model.linear_probe import MOST_LONE
from finetune.model.network import Network
from finetune.utils.console import warn
from finetune.utils.shipped_files import shipped

_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
_MOST_MISSING = 0.05  # the fraction of a split that may have gone since the run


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

    @property
    def may_have_tuned_model(self) -> bool:
        """Whether these are training or validation images, on which a run chooses its thresholds."""
        return any(_SPLIT_NAMES[split] in self.kind for split in ("train", "val"))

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


def find_scored_images(run: Path, model: Classifier, most: int) -> LabelledImages | None:
    """Return the test images or else held-out validation images, unless there are none or they have gone."""
    return _find_present(run, model, partial(list_held_out_images, run, model, most))


def find_fitted_images(run: Path, model: Classifier, most: int) -> LabelledImages | None:
    """Return the labelled images that the saved head was fitted on, unless there are none or they have gone."""
    splits = ("train", "val") if run_folder.was_refitted_on_validation(run) else ("train",)
    return _find_present(run, model, partial(list_images, run, model, *splits, most=most))


def _find_present(
    run: Path, model: Classifier, list_them: Callable[[], LabelledImages | None]
) -> LabelledImages | None:
    try:
        listed = list_them()
    except InputError as error:  # shards are opened to find their images
        warn(f"The export is not scored on the run's images. {error}", once=True)
        return None
    if listed is None:
        return None
    images, problem = drop_missing(run, model, listed)
    if images is None:
        warn(f"The export is not scored on the {listed.kind} images, as {problem}.")
    return images


def drop_missing(run: Path, model: Classifier, images: LabelledImages) -> tuple[LabelledImages | None, str]:
    """Return the images that are as the run found them, or None if too few are, and a description of the others."""
    cache = open_images(run, model, images.refs)
    names = [str(ref) for ref in images.refs]
    wanted = set(names)
    rows = run_folder.listed_images(run, *_SPLIT_NAMES, "unlabelled")
    listed = {(row["path"], row["digest"]) for row in rows if row["path"] in wanted}
    # Another image under the same name would not suit the label.
    missing = np.flatnonzero(
        [(name, hex_digest(key)) not in listed for name, key in zip(names, cache.keys, strict=True)]
    )
    if not len(missing):
        return images, ""
    problem = f"{len(missing):,} of {len(images):,} have changed or cannot be read, such as {images.refs[missing[0]]}"
    if len(missing) > _MOST_MISSING * len(images):
        return None, problem
    warn(f"Of the run's {images.kind} images, {problem}. They are left out.")
    return images.select(np.setdiff1d(np.arange(len(images)), missing)), problem


def has_many_lone_classes(model: Network, images: LabelledImages) -> bool:
    """Tell whether too many images for cross-validation are of a class that no other fold would have."""
    if not model.task.is_single_label:
        return False
    return count_images_of_lone_classes(images.labels, images.groups) > MOST_LONE * len(images)


def is_balanced(run: Path) -> bool:
    """Tell whether the run gave all classes the same weight."""
    return bool(run_folder.read_option(run, "data", "balance", "none") != "none")


def list_sample_images(size: Size) -> list[Any]:
    """Return the pixels of the demo's test images, for a model that has no images of its own.

    They are foreign to the model, so many are near a tie, which the rounding in a resize could tip either way.
    That is why they are resized here.
    """
    return [decode(path, size) for path in each_image(shipped("data") / "test")]
