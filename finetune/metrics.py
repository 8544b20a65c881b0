"""Metrics that need every image at once (average precision, F1, R²)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_THRESHOLD_FOLDS = 5


def standard_error(score: float, image_count: int) -> float:
    """Return the standard error of a proportion. For other scores between 0 and 1 it is a rough guide."""
    variance = max(score * (1 - score), 1 / image_count)
    return math.sqrt(variance / image_count)


def average_precision(scores: Tensor, targets: Tensor) -> float:
    """Return the average precision for one label, which at least one image must have."""
    counts = _count_by_threshold(scores, targets)
    true_positives = counts.true_positives
    new_positives = true_positives.diff(prepend=true_positives.new_zeros(1))
    weighted_precisions = new_positives * true_positives / counts.predicted_positives
    return float(weighted_precisions.sum() / true_positives[-1])


def f1(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the F1 score of each column of two boolean tables."""
    true_positives = (predictions & targets).sum(0).double()
    total = predictions.sum(0) + targets.sum(0)
    return 2 * true_positives / total.clamp(min=1)


def best_thresholds(probabilities: Tensor, targets: Tensor) -> list[float]:
    """Return, for each label, the decision threshold with the best F1 score."""
    columns = zip(probabilities.T, targets.T, strict=True)
    return [_find_best_threshold(scores, has_label) for scores, has_label in columns]


def out_of_fold_thresholds(probabilities: Tensor, targets: Tensor, groups: np.ndarray | None = None) -> Tensor:
    """Return each image's thresholds, chosen on the other folds. Thresholds flatter the images that chose them."""
    numbers = np.arange(len(targets)) if groups is None else np.unique(groups, return_inverse=True)[1]
    fold_of_image = torch.from_numpy(numbers % _THRESHOLD_FOLDS)
    thresholds = torch.empty_like(probabilities)
    for fold in fold_of_image.unique():
        others = fold_of_image != fold
        thresholds[~others] = torch.tensor(best_thresholds(probabilities[others], targets[others]))
    return thresholds


def r2(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the fraction of each column's variance that is explained, or 0 for a constant column."""
    variance = targets.var(dim=0, correction=0)
    squared_error = (predictions - targets).square().mean(0)
    return torch.where(variance > 0, 1 - squared_error / variance, 0.0)


def _find_best_threshold(scores: Tensor, has_label: Tensor) -> float:
    """Return the best threshold for one label, halfway between the scores of two images."""
    if has_label.all() or not has_label.any():
        return 0.5  # there is no evidence for another
    counts = _count_by_threshold(scores, has_label)
    positive_count = counts.true_positives[-1]
    half_f1 = counts.true_positives / (counts.predicted_positives + positive_count)
    best = int(half_f1.argmax())
    if best == len(counts.thresholds) - 1:
        return float(counts.thresholds[best]) / 2
    return float(counts.thresholds[best] + counts.thresholds[best + 1]) / 2


class _ThresholdCounts(NamedTuple):
    """The distinct scores, highest first, with the counts of images that score at least that much."""

    thresholds: Tensor
    true_positives: Tensor
    predicted_positives: Tensor


def _count_by_threshold(scores: Tensor, targets: Tensor) -> _ThresholdCounts:
    """Count the positives at every threshold. Tied scores share one, so their order does not matter."""
    scores, order = scores.double().sort(descending=True)
    thresholds, tie_sizes = scores.unique_consecutive(return_counts=True)
    predicted_positives = tie_sizes.cumsum(0)
    running_positives = targets[order].double().cumsum(0)
    return _ThresholdCounts(
        thresholds=thresholds,
        true_positives=running_positives[predicted_positives - 1],
        predicted_positives=predicted_positives.double(),
    )
