"""Turning the selected weights into the model that ships: calibration, thresholds, and the probe's final fit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from finetune import metrics
from finetune.analysis.calibration import best_temperature
from finetune.cache.keys import as_ids
from finetune.model.linear_probe import ProbeHyperparameters
from finetune.model.network import Network
from finetune.model.ood import OODDetector
from finetune.runs.model_selection import Candidate, has_held_out_fraction, refit_head_as_probe
from finetune.training.datamodule import ImageDataModule, find_datamodule
from finetune.training.evaluation import Predictions, Scores
from finetune.training.module import TransferLearningModel
from finetune.utils import distributed

_OOD_EXAMPLES = 2048
OOD_EXAMPLES_IF_COSTLY = 512  # when their features have yet to be computed


class CrossValidated(NamedTuple):
    """A linear probe's out-of-fold predictions, and the hyperparameters that suit all the folds."""

    predictions: Predictions
    hyperparameters: ProbeHyperparameters


def finalize_model(
    model: TransferLearningModel, best: Candidate, validation: Predictions | None, probe: CrossValidated | None
) -> None:
    """Calibrate the model, tune its thresholds, and refit a linear probe on the held-out fraction too.

    `validation` holds the model's outputs from before any of this. `best.scores` is updated for the new thresholds.
    `probe` is given if the model is the very probe that was cross-validated.
    """
    data = find_datamodule(model.trainer)
    architecture = model.architecture
    out_of_fold = probe.predictions if probe else None
    has_separate_validation = bool(validation) and not has_held_out_fraction(data)
    if model.task.is_classification:
        # Out-of-fold predictions already cover a held-out fraction.
        held_out = [out_of_fold, validation] if has_separate_validation else [out_of_fold or validation]
        architecture.temperature = distributed.on_rank_zero(lambda: _choose_temperature(model, held_out))
    if model.task.has_thresholds and validation:
        architecture.thresholds, scores = tune_thresholds(model, validation)
        best.scores = (best.scores or {}) | scores
    if model.task.has_thresholds and out_of_fold and not has_separate_validation:
        architecture.thresholds, _ = tune_thresholds(model, out_of_fold)
    if data and best.is_linear_probe and has_held_out_fraction(data):
        dataset = data.fit_data.dataset
        hyperparameters = probe.hyperparameters if probe else best.probe_hyperparameters
        refit_head_as_probe(model, data, np.union1d(dataset.train, dataset.val), hyperparameters)
        model.history.saw_validation = True


def _choose_temperature(network: Network, held_out: Sequence[Predictions | None]) -> float:
    present = [predictions for predictions in held_out if predictions]
    if not present:
        return 1.0
    logits = torch.cat([predictions.outputs for predictions in present])
    labels = torch.cat([predictions.labels for predictions in present])
    return best_temperature(network.task, logits, labels)


def tune_thresholds(
    network: Network, predictions: Predictions, groups: np.ndarray | None = None
) -> tuple[list[float], Scores]:
    """Return the decision thresholds that suit these images best, and the scores that can be expected with them."""
    task = network.task
    logits = predictions.outputs / network.architecture.temperature
    probabilities = task.activate(logits)
    targets = predictions.labels > 0.5
    out_of_fold_thresholds = metrics.out_of_fold_thresholds(probabilities, targets, groups)

    scores: Scores = {"images": len(logits)}
    scores.update(task.metrics(task.per_image_rows(logits, predictions.labels), out_of_fold_thresholds))
    return metrics.best_thresholds(probabilities, targets), scores


def fit_ood_detector(model: TransferLearningModel, data: ImageDataModule) -> OODDetector:
    """Keep the features of some training images, by which `predict --unknown` tells how unusual an image is."""
    stage_data = data.fit_data
    cache = stage_data.feature_cache
    is_costly = model.freeze_plan.trains_backbone and not cache.has_features
    count = OOD_EXAMPLES_IF_COSTLY if is_costly else _OOD_EXAMPLES

    train = stage_data.dataset.train
    order = np.argsort(as_ids(stage_data.images.keys[train]), kind="stable")  # by content hash, so as good as random
    chosen = np.sort(train[order[:count]])
    features = cache.extract_features(chosen).pooled(chosen)
    output_width = model.fc.taps[-1].width
    groups = torch.from_numpy(stage_data.dataset.groups[chosen].astype(np.int64))
    return OODDetector.fit(features[:, -output_width:], groups)
