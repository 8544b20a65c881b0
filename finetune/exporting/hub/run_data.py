"""Chooses the images of a run that an export is fitted on, calibrated on and scored on."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from finetune import run_folder
from finetune.data.readers.stored_names import images_named
from finetune.errors import InputError
from finetune.exporting.run_images import LabelledImages, encode_labels, list_held_out_images, list_images
from finetune.inference.cached_features import open_images
from finetune.inference.classifier import Classifier
from finetune.utils.console import warn

_MOST_SCORED = 5000
_MOST_OUTPUTS = 2**26  # images times classes, in a table that is held in memory
_FEWEST_PER_CLASS = 20  # kept in a sample, however rare the class
_MOST_MISSING = 0.05  # the fraction of a split that may have gone since the run


@dataclass(frozen=True)
class FitImages:
    """A sample of a run's training and validation images. The arrays are masks over `images`.

    Attributes:
        is_training: The image is in the training split.
        is_fitted: The run's head was fitted on the image, so the new one is too.
        is_unseen: The backbone was not trained on the image, in this run or in one that it started from.
        is_teacher_labelled: A teacher gave the image its label. The other masks leave such images out.
        is_sample: The run has more images than these.
    """

    images: LabelledImages
    is_training: np.ndarray
    is_fitted: np.ndarray
    is_unseen: np.ndarray
    is_teacher_labelled: np.ndarray
    is_sample: bool


def find_fit_images(run: Path, model: Classifier, most: int) -> FitImages:
    """Return about `most` of the images at most, or explain why the probe cannot be fitted again."""
    need = "--format hub: the linear probe has to be fitted again on the run's training images, but"
    instead = "or use --format onnx, which exports the model as it is."
    listed = list_images(run, model, "train", "val", most=None if model.task.is_single_label else _limit_rows(model))
    if listed is None:
        what = "a checkpoint" if run.is_file() else run
        raise InputError(f"{need} {what} lists none.\nGive the folder of a finished run, {instead}")

    sample = _sample_every_class(model, listed, most)
    images, problem = _drop_missing(run, model, sample)
    if images is None:
        raise InputError(f"{need} {problem}.\nPut them back where {run_folder.IMAGES} says, {instead}")

    labelled_count = len(images)
    images = _add_teacher_labelled(run, model, images, most)
    is_labelled = np.arange(len(images)) < labelled_count
    names = [str(ref) for ref in images.refs]
    validation_names = {row["path"] for row in run_folder.listed_images(run, "val")}
    is_training = is_labelled & np.array([name not in validation_names for name in names])
    inherited_names = _list_inherited_names(run)
    is_unseen = is_labelled & np.array([name not in inherited_names for name in names])
    if _trained_backbone(run):
        is_unseen &= ~is_training
    is_fitted = is_labelled if run_folder.was_refitted_on_validation(run) else is_training
    return FitImages(images, is_training, is_fitted, is_unseen, ~is_labelled, is_sample=len(sample) < len(listed))


def find_scored_images(run: Path, model: Classifier) -> LabelledImages | None:
    """Return the test images or else held-out validation images, unless there are none or they have gone."""
    try:
        listed = list_held_out_images(run, model, min(_MOST_SCORED, _limit_rows(model)))
    except InputError as error:  # shards are opened to find their images
        warn(f"The export is not scored on held-out images. {error}")
        return None
    if listed is None:
        return None
    images, problem = _drop_missing(run, model, listed)
    if images is None:
        warn(f"The export is not scored on the {listed.kind} images, as {problem}.")
    return images


def read_option(run: Path, section: str, name: str, default: Any) -> Any:
    """Return a setting from the run's config. A bare checkpoint has none, and gives the default."""
    stored = run_folder.read_config(run).get(section) or {}
    return stored.get("init_args", stored).get(name, default)


def is_balanced(run: Path) -> bool:
    """Tell whether the run gave all classes the same weight."""
    return bool(read_option(run, "data", "balance", "none") != "none")


def _limit_rows(model: Classifier) -> int:
    """Return for how many images a table with a column for each class fits in memory."""
    return _MOST_OUTPUTS // len(model.classes)


def _sample_every_class(model: Classifier, images: LabelledImages, most: int) -> LabelledImages:
    """Take the first `most` images, and a few of each class that is too rare to be among them."""
    if len(images) <= most:
        return images
    strata = model.task.strata(images.labels)
    order = np.argsort(strata, kind="stable")
    sorted_strata = strata[order]
    position_in_stratum = np.arange(len(order)) - np.searchsorted(sorted_strata, sorted_strata)
    return images.select(np.union1d(np.arange(most), order[position_in_stratum < _FEWEST_PER_CLASS]))


def _add_teacher_labelled(run: Path, model: Classifier, images: LabelledImages, most: int) -> LabelledImages:
    """Append the images that a distilled run's teacher labelled, until there are `most` in all."""
    room = max(0, min(most, _limit_rows(model)) - len(images))
    rows = list(islice(run_folder.listed_images(run, "unlabelled"), room))
    if not rows:
        return images
    labels = encode_labels(model, [model.task.parse_label(row["label"]) for row in rows])
    groups = np.zeros(len(rows), np.int64)  # they are never split into folds
    listed = LabelledImages(images_named(row["path"] for row in rows), labels, groups, "teacher-labelled")
    added, problem = _drop_missing(run, model, listed)
    if added is None:
        warn(f"The images that the teacher labelled are left out, as {problem}.")
        return images
    return LabelledImages(
        refs=images.refs + added.refs,
        labels=np.concatenate([images.labels, added.labels]),
        groups=np.concatenate([images.groups, added.groups]),
        kind=images.kind,
    )


def _drop_missing(run: Path, model: Classifier, images: LabelledImages) -> tuple[LabelledImages | None, str]:
    """Return the images that are still there, or None if too many have gone, and a description of those that have."""
    cache = open_images(run, model, images.refs)
    missing = np.flatnonzero(cache.keys == np.zeros((), cache.keys.dtype))
    if not len(missing):
        return images, ""
    problem = f"{len(missing):,} of {len(images):,} cannot be read, such as {images.refs[missing[0]]}"
    if len(missing) > _MOST_MISSING * len(images):
        return None, problem
    warn(f"Of the run's {images.kind} images, {problem}. They are left out.")
    return images.select(np.setdiff1d(np.arange(len(images)), missing)), problem


def _trained_backbone(run: Path) -> bool:
    """Tell whether the saved backbone may have been trained in this run."""
    summary = run_folder.read_summary(run)
    if summary.get("kept") == run_folder.INITIAL_PROBE:
        return False
    backbone_blocks = summary.get("blocks", [])[:-1]  # the last row is the head
    return not backbone_blocks or any(block["trains"] != "no" for block in backbone_blocks)


def _list_inherited_names(run: Path) -> set[str]:
    """Name the run's images that an earlier run, which it took weights from, was trained on."""
    digests = run_folder.inherited_by(run)
    if not digests:
        return set()
    return {row["path"] for row in run_folder.listed_images(run, "train", "val") if row["digest"] in digests}
