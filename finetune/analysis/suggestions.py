"""Finds the images worth labelling next among a user's files, for a stored run or for none."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from finetune import run_folder
from finetune.analysis.selection import MAX_LABELLED, choose_images, list_new_images
from finetune.cache.keys import hex_digest
from finetune.data.descriptors import Descriptors
from finetune.data.edits.corrections_table import read_corrections
from finetune.data.readers.stored_names import images_named
from finetune.data.refs import ImageRef
from finetune.errors import InputError
from finetune.inference.cached_features import ImageFeatures, load_features, open_images
from finetune.inference.classifier import Classifier
from finetune.utils.batching import batched
from finetune.utils.console import warn


@dataclass(frozen=True)
class Suggestions:
    """The images to label next, and how many of the others were ruled out.

    Attributes:
        rows: The path, the predicted label and the score of each image, with the best first.
        unreadable_count: The number of images that could not be read.
        labelled_count: The number of images whose content the run has a label for.
        duplicate_count: The number of other images that duplicate a labelled image or an earlier candidate.
    """

    rows: list[tuple[str, str, float]]
    unreadable_count: int
    labelled_count: int
    duplicate_count: int


@dataclass(frozen=True)
class _LabelledImages:
    """What a run knows of the images that have labels.

    Attributes:
        digests: The content hashes of all of them.
        fitted_digests: Those of the training and validation images. Test images are only kept from being suggested.
        fitted: The training and validation images that are still as they were, by their hash.
        descriptors: The descriptors of the images of all splits that are still as they were, if there are any.
    """

    digests: set[str]
    fitted_digests: set[str]
    fitted: dict[str, ImageRef]
    descriptors: Descriptors | None


def suggest_first_images(model: Classifier, features: ImageFeatures, count: int, seed: int) -> Suggestions:
    """Choose a varied first batch. The model's head is not used, and the labels are left empty."""
    images = features.images.images
    readable = _list_readable(features, len(images))
    nothing = np.arange(0)
    candidates = list_new_images(features.descriptors, readable, nothing)
    chosen = choose_images(model, features.pooled, candidates, nothing, count, seed=seed)
    rows = [(str(images[index]), "", score) for index, score in chosen]
    return Suggestions(
        rows,
        unreadable_count=len(images) - len(readable),
        labelled_count=0,
        duplicate_count=len(readable) - len(candidates),
    )


def suggest_images(run: Path, model: Classifier, images: list[ImageRef], count: int, seed: int) -> Suggestions:
    """Choose the images that would help a run's model most, and predict their labels."""
    known = _read_labelled_images(run, model)
    # Hashes in order are a random sample. A fine-tuned run has cached no features, so no more are taken than are used.
    sample_digests = sorted(known.fitted_digests)[:MAX_LABELLED]
    sample = [known.fitted[digest] for digest in sample_digests if digest in known.fitted]
    features = load_features(run, model, images + sample, may_speed_up=True)
    readable = _list_readable(features, len(images))

    # A labelled image that has moved may be among the given ones, and then stands in for itself.
    digests = [hex_digest(key) for key in features.images.keys]
    index_by_digest = {digests[index]: index for index in features.readable}
    fitted = np.array([index_by_digest[digest] for digest in sample_digests if digest in index_by_digest], np.int64)
    missing_digests = known.fitted_digests - known.fitted.keys() - index_by_digest.keys()
    _warn_of_missing_images(run, known, len(missing_digests))

    is_labelled = np.array([digests[index] in known.digests for index in readable])
    labelled = readable[is_labelled]
    descriptors = features.descriptors
    if known.descriptors:
        labelled = np.concatenate([labelled, len(digests) + np.arange(len(known.descriptors.ids))])
        descriptors = descriptors.followed_by(known.descriptors)
    unlabelled = readable[~is_labelled]
    candidates = list_new_images(descriptors, unlabelled, labelled)

    head = None if model.has_custom_forward else model.fc
    chosen = choose_images(model, features.pooled, candidates, fitted, count, head=head, seed=seed)
    labels = _predict_labels(model, features, np.array([index for index, _ in chosen], np.int64))
    rows = [(str(images[index]), label, score) for (index, score), label in zip(chosen, labels, strict=True)]
    return Suggestions(
        rows,
        unreadable_count=len(images) - len(readable),
        labelled_count=int(is_labelled.sum()),
        duplicate_count=len(unlabelled) - len(candidates),
    )


def _list_readable(features: ImageFeatures, image_count: int) -> np.ndarray:
    """Return the indices of the readable images among the first `image_count`, and warn of the others."""
    for index, problem in sorted(features.images.problems.items()):
        if index < image_count:
            warn(f"{features.images.images[index]}: {problem}")
    readable = features.readable
    readable = readable[readable < image_count]
    if not len(readable):
        raise InputError("No image could be read, for the reasons above, so there is nothing to suggest.")
    return readable


def _read_labelled_images(run: Path, model: Classifier) -> _LabelledImages:
    """Gather the images that the run has labels for, and those that a person has decided to leave out."""
    rows = list(run_folder.listed_images(run, "train", "val", "test"))
    digests = {row["digest"] for row in rows}
    fitted_digests = {row["digest"] for row in rows if row["split"] != "test"}
    # The run did not use these images, but a person has already decided about them.
    left_out = [row["path"] for row in run_folder.rows(run, run_folder.SKIPPED) if row["reason"] == "unknown_class"]
    decided = run_folder.list_edited_images(run)
    if (run / run_folder.CORRECTIONS).is_file():
        decided.update(row.path for row in read_corrections(run / run_folder.CORRECTIONS).rows)
    left_out += sorted(decided - {row["path"] for row in rows})
    try:
        images = images_named([row["path"] for row in rows] + left_out)
    except InputError:  # a shard is gone
        images = []
    if not images:
        return _LabelledImages(digests, fitted_digests, {}, None)

    image_cache = open_images(run, model, images)
    descriptors = image_cache.descriptors()
    digest_by_index = {
        index: hex_digest(key) for index, key in enumerate(image_cache.keys) if index not in image_cache.problems
    }
    digests |= {digest for index, digest in digest_by_index.items() if index >= len(rows)}  # those that were left out
    unchanged = np.array([index for index, digest in digest_by_index.items() if digest in digests], np.int64)
    fitted = {digest: images[index] for index, digest in digest_by_index.items() if digest in fitted_digests}
    return _LabelledImages(digests, fitted_digests, fitted, descriptors.only(unchanged))


def _warn_of_missing_images(run: Path, known: _LabelledImages, missing_count: int) -> None:
    if not known.digests:
        warn(f"{run} does not list its training images, so some of the suggestions may have labels already.")
    elif missing_count:
        warn(
            f"{missing_count:,} of the {len(known.fitted_digests):,} training images of {run} have moved, have changed "
            "or were no files. Identical copies of them are still left out, but near-duplicates are not. "
            "If they have moved, give their new folder as one more path."
        )


@torch.no_grad()
def _predict_labels(model: Classifier, features: ImageFeatures, indices: np.ndarray) -> list[str]:
    """Return the predicted label of each image, as a cell of a run's tables."""
    device = model.normalize.mean.device
    labels = []
    for batch in batched(indices, 16):
        if model.has_custom_forward:
            outputs = model(features.images.pixels(batch).to(device))
        else:
            outputs = model.fc(features.pooled(batch).to(device))
        for activated in model.probabilities(outputs).tolist():
            if model.architecture.target_offsets:
                label = activated  # `predict_label` would round them to float32
            else:
                label, _ = model.task.predict_label(activated, model.classes, model.architecture.thresholds)
            labels.append(run_folder.label_text(label))
    return labels
