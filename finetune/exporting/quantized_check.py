"""Scores a quantised file beside the original, on the best evidence that the run has."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import torch
from torch import Tensor

from finetune import run_folder
from finetune.data import splits
from finetune.errors import InputError
from finetune.exporting.accuracy import (
    AccuracyChange,
    choose_fair_thresholds,
    find_agreements,
    find_metric,
    measure_changes,
)
from finetune.exporting.correction import OutputCorrection
from finetune.exporting.graph import FEATURES, EndToEndModel, reporting_failures
from finetune.exporting.quantization import CALIBRATION_IMAGES
from finetune.exporting.run_images import (
    LabelledImages,
    encode_labels,
    find_fitted_images,
    find_scored_images,
    has_many_lone_classes,
    is_balanced,
    list_sample_images,
)
from finetune.exporting.running import make_runner, predict_readable, require_agreement, run_file
from finetune.inference.classifier import Classifier
from finetune.inference.onnx_model import open_session
from finetune.model.linear_probe import ProbeData, fit_probe
from finetune.utils.console import Progress

MOST_CHECKED = 1000
_FOLD_COUNT = 5
_FEWEST_PER_CLASS = 4  # in the mean; with fewer images, a fold's probe would be nothing like the saved one


@dataclass(frozen=True)
class Evidence:
    """The images to check a file on, and what the original predicts for them.

    Attributes:
        images: If they had no labels, the original's predictions stand in for those.
        method: held_out and fitted say whether the model was fitted on the images. out_of_fold scores each image with a
            probe that was not.
        expected: The original's probabilities or values. For out_of_fold, its features.
    """

    images: LabelledImages
    method: Literal["held_out", "out_of_fold", "fitted", "unlabelled"]
    expected: np.ndarray


def gather_evidence(model: Classifier, run: Path, given: list[Any] | None) -> Evidence:
    """Choose the images, and run the original on them. `given` are unlabelled images, in place of the run's."""
    if given is not None:
        return _label_with_original(model, given, "given")
    held_out = find_scored_images(run, model, MOST_CHECKED)
    images = held_out or find_fitted_images(run, model, MOST_CHECKED)
    if images is None:
        return _label_with_original(model, list_sample_images(model.image_size), "sample")
    if held_out is None and _can_cross_validate(model, run, images):
        return _extract_features(model, images)
    readable, expected = predict_readable(model, images.refs)
    return Evidence(images.select(readable), "held_out" if held_out else "fitted", expected)


def score_file(path: Path, model: EndToEndModel, run: Path, evidence: Evidence) -> tuple[list[AccuracyChange], float]:
    """Run the file as it was written. Return how the metrics change, and the fraction of predictions that stay."""
    classifier = model.classifier
    images = evidence.images
    is_out_of_fold = evidence.method == "out_of_fold"
    if is_out_of_fold:
        features = _read_features(path, model, images)
        original, exported = _cross_validate(model, run, images, torch.from_numpy(evidence.expected), features)
    else:
        (actual,) = _open_and_run(path, model, images)
        original = _recover_outputs(classifier, evidence.expected)
        exported = _recover_outputs(classifier, actual)
    metric = find_metric(run, classifier)
    thresholds = choose_fair_thresholds(images, original, classifier.architecture.thresholds)
    changes = measure_changes(
        classifier, metric, images, (original, exported), (thresholds, thresholds), is_out_of_fold
    )
    activate = classifier.task.activate
    agrees = find_agreements(classifier, activate(original).numpy(), activate(exported).numpy())
    return changes, float(agrees.mean())


def _open_and_run(file: Path | bytes, model: EndToEndModel, images: LabelledImages) -> list[np.ndarray]:
    with reporting_failures(model.classifier):
        session = open_session(file)
    return run_file(make_runner(session), model, images.refs)


def _label_with_original(model: Classifier, images: list[Any], kind: str) -> Evidence:
    readable, expected = predict_readable(model, images)
    if model.task.is_classification:
        thresholds = model.architecture.thresholds
        predicted = [model.task.predict_label(row, model.classes, thresholds)[0] for row in expected.tolist()]
        labels = encode_labels(model, predicted)
    else:
        labels = _recover_outputs(model, expected).numpy()
    labelled = LabelledImages([images[index] for index in readable], labels, np.arange(len(readable)), kind)
    return Evidence(labelled, "unlabelled", expected)


def _recover_outputs(model: Classifier, activated: np.ndarray) -> Tensor:
    """Turn what a file gives back into the calibrated logits or the values that metrics are computed from."""
    without_offsets = model.task.subtract_offsets(activated, model.architecture.target_offsets)
    return model.task.deactivate(torch.from_numpy(without_offsets).float())


def _can_cross_validate(model: Classifier, run: Path, images: LabelledImages) -> bool:
    """Tell whether out-of-fold scores would be fair, and would say something about the saved head."""
    if run_folder.has_trained_backbone(run) or has_many_lone_classes(model, images):
        return False
    # A Hub folder gets a new probe, and so needs no more than that. Here the folds' probes stand in for the saved head,
    # so they must be like it. It may not be if it was inherited from an earlier run, or fitted on a teacher's labels.
    is_probe = model.fc.is_linear and model.fc.standardize is not None and not model.architecture.subclass
    has_enough = len(images) >= _FEWEST_PER_CLASS * len(model.classes) and len(set(images.groups)) >= _FOLD_COUNT
    return is_probe and has_enough and not run_folder.list_earlier_runs(run)


def _extract_features(model: Classifier, images: LabelledImages) -> Evidence:
    indices = []
    vectors = []
    with Progress("Running the original", len(images)) as progress:
        for index, embedding in enumerate(model.embed(images.refs, features="all")):
            if embedding.vector is not None:
                indices.append(index)
                vectors.append(embedding.vector)
            progress.advance()
    if not vectors:
        raise InputError("None of the run's images can be read. Give some with --images FOLDER.")
    return Evidence(images.select(indices), "out_of_fold", np.stack(vectors))


@torch.no_grad()
def _read_features(path: Path, model: EndToEndModel, images: LabelledImages) -> Tensor:
    """Return what the file's backbone gives, after checking that the rest of the file does right by that."""
    graph = onnx.load(path, format="protobuf")
    graph.graph.output.append(onnx.helper.make_empty_tensor_value_info(FEATURES))
    actual, features = _open_and_run(graph.SerializeToString(), model, images)
    require_agreement(model.classifier, model.head(torch.from_numpy(features)).numpy(), actual)
    return torch.from_numpy(features)


@torch.no_grad()
def _cross_validate(
    model: EndToEndModel, run: Path, images: LabelledImages, original: Tensor, quantized: Tensor
) -> tuple[Tensor, Tensor]:
    """Return out-of-fold outputs for both sets of features. Like the saved probe, each is fitted on the original's.

    The saved probe is too sure of the images that it was fitted on for quantisation to change their labels.
    """
    classifier = model.classifier
    head = copy.deepcopy(classifier.fc)
    everything = np.arange(len(images))
    data = ProbeData(original.__getitem__, images.labels, images.groups, everything, is_balanced(run))
    hyperparameters = fit_probe(head, data, seed=0)
    folds = splits.folds(images.groups, classifier.task.strata(images.labels), _FOLD_COUNT, seed=0)

    outputs = torch.empty(2, len(images), head.out_features)
    for fold in np.unique(folds):
        fitted = everything[folds != fold]
        held_out = everything[folds == fold]
        fit_probe(head, replace(data, indices=fitted), 0, hyperparameters)
        outputs[0, held_out] = head(original[held_out])
        outputs[1, held_out] = head(quantized[held_out])
        if isinstance(model.head.correction, OutputCorrection):
            # The file's own shift suits only the saved probe, so this probe's is measured in the same way.
            calibration = fitted[:CALIBRATION_IMAGES]
            correction = OutputCorrection(head(original[calibration]), head(quantized[calibration]))
            outputs[1, held_out] = correction(outputs[1, held_out])
    outputs /= classifier.architecture.temperature
    return outputs[0], outputs[1]
