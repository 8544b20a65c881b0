"""The images of a review: a run's training and validation images, and unlabelled ones. An index is an image's id."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from finetune import run_folder
from finetune.analysis.selection import list_new_images
from finetune.cache.keys import as_ids, hex_digest
from finetune.data import splits
from finetune.data.readers.stored_names import images_named
from finetune.data.refs import ImageRef
from finetune.errors import InputError, join_names
from finetune.inference.cached_features import ImageFeatures, load_features, open_images
from finetune.inference.classifier import Classifier
from finetune.inference.image_inputs import list_unlabelled
from finetune.model.backbones.loading import load_backbone
from finetune.review.quick_probe import FOLD_COUNT, CompactFeatures
from finetune.tasks import Task
from finetune.utils.console import note, warn


@dataclass(frozen=True)
class ReviewImages:
    """The images of a review and their features. The run's own images come first.

    Attributes:
        given_labels: The run's raw label for each of its own images.
        is_readable: Whether an image has features.
        is_trainable: Whether a probe may be fitted on an image. It is False for a separate validation set.
        folds: Each image's fold. Related images share one.
        duplicates: Copies of one picture have the same number.
        unlabelled: The ids of those worth labelling, which are no copies of another image.
    """

    refs: list[ImageRef]
    given_labels: list[Any]
    features: CompactFeatures
    is_readable: np.ndarray
    is_trainable: np.ndarray
    folds: np.ndarray
    duplicates: np.ndarray
    unlabelled: np.ndarray


def read_given_labels(run: Path, task: Task) -> dict[str, Any]:
    """Return the raw label of each of the run's training and validation images, by name."""
    labels = {row["path"]: task.parse_label(row["label"]) for row in run_folder.listed_images(run, "train", "val")}
    if not labels:
        raise InputError(f"{run} does not list its images. Give the folder of a run that `finetune fit` wrote.")
    return labels


def load_images(
    run: Path, model: Classifier, given_labels: dict[str, Any], decided: Iterable[str], unlabelled: Sequence[str]
) -> ReviewImages:
    """Load the features of the run's images, of those that earlier decisions name, and of the `unlabelled` paths."""
    rows = list({row["path"]: row for row in run_folder.listed_images(run, "train", "val")}.values())
    refs = {str(image): image for image in images_named([*given_labels, *decided])}
    listed_count = len(refs)
    decided_earlier = run_folder.list_edited_images(run)
    for image in list_unlabelled(unlabelled, "--unlabelled"):
        if str(image) not in decided_earlier:
            refs.setdefault(str(image), image)
    count = len(refs)

    model = _with_untouched_backbone(run, model)
    loaded = load_features(run, model, list(refs.values()), may_speed_up=count > listed_count)
    own_count = len(rows)
    readable = loaded.readable
    _report_unreadable(loaded.images.problems, list(refs), own_count)
    changed = [
        row["path"]
        for row, key in zip(rows, loaded.images.keys, strict=False)
        if key and hex_digest(key) != row["digest"]
    ]
    if changed:
        warn(f"{len(changed):,} images have changed since the run, such as {changed[0]}.")

    duplicates = np.zeros(count, dtype=np.uint64)
    duplicates[readable] = loaded.descriptors.duplicates(readable)
    new = _select_new(run, model, loaded, listed_count)
    if unlabelled:
        note(f"--unlabelled: {len(new):,} images are neither labelled already nor copies of another.")

    folds = (as_ids(loaded.images.keys) % FOLD_COUNT).astype(np.int64)
    groups = duplicates[:own_count]
    if "group" in rows[0]:
        groups = np.array([int(row["group"], 16) for row in rows], dtype=np.uint64)
    strata = model.task.strata(model.task.encode(list(given_labels.values()), model.classes))
    folds[:own_count] = splits.folds(groups, strata, FOLD_COUNT, seed=0)

    is_trainable = np.ones(count, dtype=bool)
    if not isinstance(run_folder.read_config(run).get("data", {}).get("val"), int | float):
        is_trainable[:own_count] = [row["split"] == "train" for row in rows]
    added_by_decisions = readable[(readable >= own_count) & (readable < listed_count)]
    return ReviewImages(
        refs=list(refs.values()),
        given_labels=list(given_labels.values()),
        features=CompactFeatures(loaded.pooled, model.fc.taps, readable, count, model.task),
        is_readable=np.isin(np.arange(count), readable),
        is_trainable=is_trainable,
        folds=folds,
        duplicates=duplicates,
        unlabelled=np.union1d(new, added_by_decisions).astype(np.int64),
    )


def _select_new(run: Path, model: Classifier, loaded: ImageFeatures, listed_count: int) -> np.ndarray:
    """Return the images after the listed ones that are no copy of a listed image, a test image or each other."""
    candidates = loaded.readable[loaded.readable >= listed_count]
    known = loaded.readable[loaded.readable < listed_count]
    descriptors = loaded.descriptors
    test_names = [row["path"] for row in run_folder.listed_images(run, "test")]
    if len(candidates) and test_names:
        test_images = open_images(run, model, images_named(test_names))
        descriptors = descriptors.followed_by(test_images.descriptors())
        known = np.concatenate([known, len(loaded.descriptors.ids) + test_images.readable])
    return list_new_images(descriptors, candidates, known)


def _report_unreadable(problems: dict[int, str], names: list[str], own_count: int) -> None:
    """Warn of unreadable images, and fail if they are most of the run's own, which are the first `own_count`."""
    described = [f"{names[index]} ({why})" for index, why in sorted(problems.items())]
    if sum(index < own_count for index in problems) > own_count / 2:
        raise InputError(
            f"Most of the run's images cannot be read, such as {described[0]}.\n"
            "A review needs them as files, where they were during the fit."
        )
    if described:
        warn(f"{len(described):,} images cannot be read, and are left out: {join_names(described, 3)}.")


def _with_untouched_backbone(run: Path, model: Classifier) -> Classifier:
    """Return the model with its pretrained backbone, since a fine-tuned one has memorised the wrong labels too."""
    stored = run_folder.read_config(run).get("model") or {}
    if not run_folder.has_trained_backbone(run) and not stored.get("init_from"):
        return model
    info = model.architecture.backbone
    backbone = None
    if stored.get("pretrained") and not (info.is_own_code or model.architecture.subclass or stored.get("init_from")):
        with suppress(InputError):  # the weights may be gone, or need a connection
            backbone, _ = load_backbone(info.name, stored["pretrained"])
    if backbone is None:
        warn("The backbone may have been trained on these labels. It then hides wrong ones, and flatters a refit.")
        return model
    note("The backbone may have been fine-tuned on these labels, so the review uses its pretrained weights instead.")
    return Classifier(backbone, model.architecture).to(model.normalize.mean.device).eval()
