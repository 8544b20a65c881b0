"""Chooses the images of a run that an export is fitted and calibrated on."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from finetune import run_folder
from finetune.data.readers.stored_names import images_named
from finetune.errors import InputError
from finetune.exporting.run_images import LabelledImages, drop_missing, encode_labels, list_images
from finetune.inference.classifier import Classifier
from finetune.utils.console import warn

_MOST_OUTPUTS = 2**26  # images times classes, in a table that is held in memory
_FEWEST_PER_CLASS = 20  # kept in a sample, however rare the class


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
    listed = list_images(run, model, "train", "val", most=None if model.task.is_single_label else limit_rows(model))
    if listed is None:
        what = "a checkpoint" if run.is_file() else run
        raise InputError(f"{need} {what} lists none.\nGive the folder of a finished run, {instead}")

    sample = _sample_every_class(model, listed, most)
    images, problem = drop_missing(run, model, sample)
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
    if run_folder.has_trained_backbone(run):
        is_unseen &= ~is_training
    is_fitted = is_labelled if run_folder.was_refitted_on_validation(run) else is_training
    return FitImages(images, is_training, is_fitted, is_unseen, ~is_labelled, is_sample=len(sample) < len(listed))


def limit_rows(model: Classifier) -> int:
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
    room = max(0, min(most, limit_rows(model)) - len(images))
    rows = list(islice(run_folder.listed_images(run, "unlabelled"), room))
    if not rows:
        return images
    labels = encode_labels(model, [model.task.parse_label(row["label"]) for row in rows])
    groups = np.zeros(len(rows), np.int64)  # they are never split into folds
    listed = LabelledImages(images_named(row["path"] for row in rows), labels, groups, "teacher-labelled")
    added, problem = drop_missing(run, model, listed)
    if added is None:
        warn(f"The images that the teacher labelled are left out, as {problem}.")
        return images
    return LabelledImages(
        refs=images.refs + added.refs,
        labels=np.concatenate([images.labels, added.labels]),
        groups=np.concatenate([images.groups, added.groups]),
        kind=images.kind,
    )


def _list_inherited_names(run: Path) -> set[str]:
    """Name the run's images that an earlier run, which it took weights from, was trained on."""
    digests = run_folder.inherited_by(run)
    if not digests:
        return set()
    return {row["path"] for row in run_folder.listed_images(run, "train", "val") if row["digest"] in digests}
