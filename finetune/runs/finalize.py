"""Turning the selected weights into the model that ships: calibration, thresholds, and the probe's final fit."""

import numpy as np
import torch

from finetune import metrics
from finetune.analysis.calibration import best_temperature
from finetune.cache.keys import as_ids
from finetune.model import linear_probe
from finetune.model.network import Network
from finetune.model.ood import OODDetector
from finetune.runs.model_selection import Candidate, has_held_out_fraction, refit_head_as_probe
from finetune.training.datamodule import ImageDataModule, find_datamodule
from finetune.training.evaluation import Predictions, Scores
from finetune.training.module import TransferLearningModel
from finetune.utils import distributed

_SMALL_CLASS = 20
_ENOUGH_TO_CALIBRATE = 50
_THRESHOLD_FOLDS = 5
_OOD_EXAMPLES = 2048
OOD_EXAMPLES_IF_COSTLY = 512  # when their features have yet to be computed


def finalize_model(model: TransferLearningModel, best: Candidate, validation: Predictions | None) -> None:
    """Calibrate the model, tune its thresholds, and refit a linear probe on the held-out fraction too.

    `validation` holds the model's outputs from before any of this. `best.scores` is updated for the new thresholds.
    """
    data = find_datamodule(model.trainer)
    architecture = model.architecture
    if model.task.is_classification:
        architecture.temperature = _choose_temperature(model, data, best, validation)
    if model.task.has_thresholds and validation:
        architecture.thresholds, scores = tune_thresholds(model, validation)
        best.scores = (best.scores or {}) | scores
    if data and best.is_linear_probe and has_held_out_fraction(data):
        dataset = data.fit_data.dataset
        refit_head_as_probe(model, data, np.union1d(dataset.train, dataset.val), best.probe_hyperparameters)
        model.history.saw_validation = True


def _choose_temperature(
    model: TransferLearningModel, data: ImageDataModule | None, best: Candidate, validation: Predictions | None
) -> float:
    probe_data = None
    if data and _can_calibrate_out_of_fold(model, data, best):
        stage_data = data.fit_data
        probe_data = stage_data.probe_data(stage_data.dataset.train, balanced=data.settings.balance != "none")

    def choose() -> float:
        held_out = [validation] if validation else []
        if data and probe_data:
            folds = linear_probe.predict_out_of_fold(
                model.fc, probe_data, data.split_seed, best.probe_hyperparameters, predict_all=False
            )
            held_out += [Predictions(logits, stage_data.labels(indices)) for indices, logits in folds]
        if not held_out:
            return 1.0
        logits = torch.cat([predictions.outputs for predictions in held_out])
        labels = torch.cat([predictions.labels for predictions in held_out])
        return best_temperature(model.task, logits, labels)

    return distributed.on_rank_zero(choose)


def _can_calibrate_out_of_fold(model: TransferLearningModel, data: ImageDataModule, best: Candidate) -> bool:
    """A probe on a backbone that never saw the training images can be judged on them, which are far more than val.

    That fails where classes are so small that a fold takes much of one away, which makes its probes too unsure.
    """
    stage_data = data.fit_data
    dataset = stage_data.dataset
    if (
        not best.is_linear_probe
        or best.epoch is not None
        or stage_data.count_among("train", model.list_inherited_images())
    ):
        return False
    has_small_classes = np.median(dataset.counts(dataset.train)) < _SMALL_CLASS
    return not (has_small_classes and len(dataset.val) >= _ENOUGH_TO_CALIBRATE)


def tune_thresholds(network: Network, predictions: Predictions) -> tuple[list[float], Scores]:
    """Return the decision thresholds that suit these images best, and the scores that can be expected with them.

    Thresholds flatter the images that chose them, so each fold is scored with those that the other folds would choose.
    """
    task = network.task
    logits = predictions.outputs / network.architecture.temperature
    probabilities = task.activate(logits)
    targets = predictions.labels > 0.5

    fold_of_image = torch.arange(len(logits)) % _THRESHOLD_FOLDS
    out_of_fold_thresholds = torch.empty_like(probabilities)
    for fold in fold_of_image.unique():
        others = fold_of_image != fold
        out_of_fold_thresholds[~others] = torch.tensor(metrics.best_thresholds(probabilities[others], targets[others]))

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
