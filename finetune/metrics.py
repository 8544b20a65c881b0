"""Metrics that need every image at once: average precision, F1 and its thresholds, R², and intervals."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def standard_error(score: float, images: int) -> float:
    """That of a share of images. For other scores between 0 and 1 it is a rough guide."""
    return math.sqrt(max(score * (1 - score), 1 / images) / images)


def wilson_interval(share: float, images: int) -> tuple[float, float]:
    """At 95%. Unlike twice the standard error, it stays honest near 0 and 1."""
    spread = 1.96**2 / images
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max(0.0, (share + spread / 2 - half) / (1 + spread)), min(1.0, (share + spread / 2 + half) / (1 + spread))


def bootstrap_interval(rows: Tensor, measure: Callable[[Tensor], float]) -> tuple[float, float]:
    """At 95%. Many rows are drawn a few thousand at a time, and the interval is narrowed to suit their number."""
    drawn, generator = min(len(rows), 2000), torch.Generator().manual_seed(0)
    draws = torch.randint(len(rows), (200 if rows.shape[1] < 100 else 40, drawn), generator=generator)
    low, high = torch.tensor([measure(rows[each]) for each in draws]).quantile(torch.tensor([0.025, 0.975])).tolist()
    score, narrowed = measure(rows), math.sqrt(drawn / len(rows))
    return min(score, score + (low - score) * narrowed), max(score, score + (high - score) * narrowed)


def average_precision(scores: Tensor, truth: Tensor) -> float:
    """For one label that some image has. Tied scores count as one step, so their order does not matter."""
    _, hits, chosen = _steps(scores, truth)
    return float((hits.diff(prepend=hits.new_zeros(1)) * hits / chosen).sum() / hits[-1])


def f1(chosen: Tensor, truth: Tensor) -> Tensor:
    """For each column of two boolean tables."""
    return 2 * (chosen & truth).sum(0).double() / (chosen.sum(0) + truth.sum(0)).clamp(min=1)


def best_thresholds(probabilities: Tensor, truth: Tensor) -> list[float]:
    """For each label, the threshold with the best F1: halfway between two images. 0.5 where there is no evidence."""
    thresholds = []
    for scores, has in zip(probabilities.T, truth.T, strict=True):
        if has.all() or not has.any():
            thresholds.append(0.5)
            continue
        values, hits, chosen = _steps(scores, has)
        best = int((hits / (chosen + hits[-1])).argmax())
        below = values[best + 1] if best + 1 < len(values) else 0.0
        thresholds.append(float(values[best] + below) / 2)
    return thresholds


def r2(predicted: Tensor, truth: Tensor) -> Tensor:
    """For each column, the share of its variance that is explained. 0 for a column that does not vary."""
    variance = truth.var(dim=0, correction=0)
    return torch.where(variance > 0, 1 - (predicted - truth).square().mean(0) / variance, 0.0)


def _steps(scores: Tensor, truth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each distinct score, highest first, with how many images at or above it have the label, and how many are."""
    scores, order = scores.double().sort(descending=True)
    values, counts = scores.unique_consecutive(return_counts=True)
    chosen = counts.cumsum(0)
    return values, truth[order].double().cumsum(0)[chosen - 1], chosen.double()
