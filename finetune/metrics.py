"""Metrics that need every image at once (average precision, F1, R²), and confidence intervals for them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_Z_95 = 1.96  # the standard normal quantile for a 95% interval
_MAX_BOOTSTRAP_ROWS = 2000


def standard_error(score: float, image_count: int) -> float:
    """Return the standard error of a proportion. For other scores between 0 and 1 it is a rough guide."""
    variance = max(score * (1 - score), 1 / image_count)
    return math.sqrt(variance / image_count)


def wilson_interval(proportion: float, image_count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a proportion. Unlike twice the standard error, it holds near 0 and 1."""
    spread = _Z_95**2 / image_count
    centre = proportion + spread / 2
    half_width = math.sqrt(spread * proportion * (1 - proportion) + spread**2 / 4)
    low = (centre - half_width) / (1 + spread)
    high = (centre + half_width) / (1 + spread)
    return max(0.0, low), min(1.0, high)


def bootstrap_interval(rows: Tensor, compute_metric: Callable[[Tensor], float]) -> tuple[float, float]:
    """Return the 95% bootstrap interval of a metric that is computed from one row per image.

    To bound the time, a resample has at most a few thousand rows. The interval is then narrowed to suit the real count.
    """
    resample_size = min(len(rows), _MAX_BOOTSTRAP_ROWS)
    resample_count = 200 if rows.shape[1] < 100 else 40  # wide rows are slow to score
    generator = torch.Generator().manual_seed(0)
    resamples = torch.randint(len(rows), (resample_count, resample_size), generator=generator)
    resampled_scores = torch.tensor([compute_metric(rows[indices]) for indices in resamples])
    low, high = resampled_scores.quantile(torch.tensor([0.025, 0.975])).tolist()

    score = compute_metric(rows)
    narrowing = math.sqrt(resample_size / len(rows))
    low = score + (low - score) * narrowing
    high = score + (high - score) * narrowing
    return min(score, low), max(score, high)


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
