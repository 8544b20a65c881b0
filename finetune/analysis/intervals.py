"""95% confidence intervals for a metric, and for the paired difference between two models.

Shots of one scene are right or wrong together, so they are less evidence than as many independent images. The standard
error therefore comes from a jackknife over groups: the metric is computed again with each group left out. With few or
unequal groups, that covers the truth more reliably than a bootstrap's percentiles.

`rows` are those of `Task.per_image_rows`, and `groups` holds an integer for each of them. `out_of_fold` says that
they come from cross-validation.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.tasks import Task

Interval = tuple[float, float]

MIN_GROUPS = 3
# Each fold's model is fitted on the other folds, so their errors are correlated, which a jackknife cannot see.
# This factor restores the coverage in `benchmarks/trust.py coverage`.
_OUT_OF_FOLD_VARIANCE = 1.25
_UNSEEN_MISTAKES = 2.5  # a class that happened to show no mistake may on average have this many

# These bound the time. More groups than blocks are left out several at a time, and more rows are sampled.
_MAX_BLOCKS_IF_CHEAP = 1000
_MAX_BLOCKS = 200
_MAX_BLOCKS_IF_WIDE = 40
_WIDE_ROW = 40
_MAX_VALUES = 100_000
_MIN_SAMPLED_ROWS = 2000
_Z = 1.96  # the standard normal quantile for a 95% interval
# Student's 97.5% quantile as a series in 1 / degrees of freedom. It is within 1% from two degrees of freedom on.
_T_SERIES = (_Z, 2.372, 2.823, 2.556, 1.590)


class _Uncertainty(NamedTuple):
    """A statistic's standard error, and how many of those make half of a 95% interval."""

    standard_error: float
    quantile: float


def metric_interval(
    task: Task, metric: str, rows: Tensor, groups: np.ndarray, out_of_fold: bool = False
) -> Interval | None:
    """Return the interval of one of the task's metrics, or None if there are too few groups."""
    uncertainty = _jackknife(task, lambda part: task.metrics(part)[metric], rows, groups)
    if uncertainty is None:
        return None
    score = task.metrics(rows)[metric]
    half_width = uncertainty.standard_error * uncertainty.quantile
    variance_factor = _OUT_OF_FOLD_VARIANCE if out_of_fold else 1.0
    if not task.is_classification:
        return _interval_of_r2(score, half_width * math.sqrt(variance_factor))

    # Without a mistake, nothing shows how alike the images of a group are, so each group counts as one.
    group_count = _count_effective_groups(groups)
    count = group_count
    if half_width > 1e-9 and 0 < score < 1:
        # This many independent images would give a proportion as wide an interval, as in Korn and Graubard's method.
        count = score * (1 - score) / (half_width / _Z) ** 2
    if metric == "accuracy":  # at worst a group counts as one image, and at best each of its images counts
        count = min(max(count, group_count), len(rows))
        return _wilson_interval(score, count / variance_factor)
    low, high = _wilson_interval(score, count / variance_factor)
    # A rare class that is all right or all wrong adds nothing to the jackknife, however few images it has.
    margin = _UNSEEN_MISTAKES * task.weigh_one_image(rows, metric)
    return max(0.0, min(low, score - margin)), min(1.0, max(high, score + margin))


def difference_interval(
    task: Task, metric: str, baseline_rows: Tensor, rows: Tensor, groups: np.ndarray, out_of_fold: bool = False
) -> Interval | None:
    """Return the interval of a model's metric minus a baseline's, from their rows for the same images."""

    def compute_difference(both: Tensor) -> float:
        baseline_part, part = both.chunk(2, dim=1)
        return task.metrics(part)[metric] - task.metrics(baseline_part)[metric]

    both = torch.cat([baseline_rows, rows], dim=1)
    uncertainty = _jackknife(task, compute_difference, both, groups)
    if uncertainty is None:
        return None
    variance = uncertainty.standard_error**2 * (_OUT_OF_FOLD_VARIANCE if out_of_fold else 1.0)
    # One disagreement each way is added, as a few that all go one way would otherwise look certain.
    variance += 2 * task.weigh_one_image(rows, metric) ** 2
    half_width = uncertainty.quantile * math.sqrt(variance)
    difference = compute_difference(both)
    limit = 1.0 if task.is_classification else math.inf  # its metrics are from 0 to 1, while R² has no lower limit
    return max(difference - half_width, -limit), min(difference + half_width, limit)


def _jackknife(task: Task, compute: Callable[[Tensor], float], rows: Tensor, groups: np.ndarray) -> _Uncertainty | None:
    """Estimate a statistic's standard error by leaving out one block of groups at a time."""
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < MIN_GROUPS:
        return None
    # The groups are shuffled, since they may be numbered class by class.
    order = np.random.default_rng(0).permutation(len(sizes))
    position_of_row = order.argsort()[group_of_row]
    block_count = min(len(sizes), _choose_block_limit(task, rows))

    row_limit = max(_MIN_SAMPLED_ROWS, _MAX_VALUES // rows.shape[1])
    sampled_group_count = max(block_count, int(np.searchsorted(sizes[order].cumsum(), row_limit)) + 1)
    is_sampled = position_of_row < sampled_group_count
    sample = rows[torch.from_numpy(is_sampled)]
    blocks = position_of_row[is_sampled] % block_count

    estimates = [compute(sample[torch.from_numpy(blocks != block)]) for block in range(block_count)]
    variance = (block_count - 1) * np.var(estimates) * len(sample) / len(rows)
    degrees_of_freedom = max(1.0, min(_count_effective_groups(blocks) - 1, _count_degrees_of_freedom(estimates)))
    quantile = sum(term / degrees_of_freedom**power for power, term in enumerate(_T_SERIES))
    return _Uncertainty(math.sqrt(variance), quantile)


def _choose_block_limit(task: Task, rows: Tensor) -> int:
    """Return the most times that the jackknife may compute the metric, which is fewer if that is slow."""
    if rows.shape[1] >= _WIDE_ROW:
        return _MAX_BLOCKS_IF_WIDE
    return _MAX_BLOCKS_IF_CHEAP if task.is_single_label else _MAX_BLOCKS


def _count_degrees_of_freedom(estimates: list[float]) -> float:
    """Apply Satterthwaite's approximation. A variance that is mostly due to a few groups is itself uncertain."""
    squares = np.square(np.array(estimates) - np.mean(estimates))
    spread = float(np.square(squares - squares.mean()).sum())
    return 2 * float(squares.sum()) ** 2 / spread if spread else math.inf


def _count_effective_groups(groups: np.ndarray) -> float:
    """Return the number of groups of equal size that would be as much evidence as these."""
    sizes = np.unique(groups, return_counts=True)[1].astype(float)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def _wilson_interval(proportion: float, count: float) -> Interval:
    """Return Wilson's interval of a proportion. Unlike a multiple of the standard error, it holds near 0 and 1."""
    spread = _Z**2 / count
    centre = proportion + spread / 2
    half_width = math.sqrt(spread * proportion * (1 - proportion) + spread**2 / 4)
    low = (centre - half_width) / (1 + spread)
    high = (centre + half_width) / (1 + spread)
    return max(0.0, min(low, proportion)), min(1.0, max(high, proportion))


def _interval_of_r2(r2: float, half_width: float) -> Interval:
    """Return the interval of R². It is symmetric in log(1 - R²), since 1 - R² is a ratio of two variances."""
    unexplained = 1 - r2
    if unexplained <= 0:
        return r2, r2
    factor = math.exp(min(half_width / unexplained, 20))
    return 1 - unexplained * factor, 1 - unexplained / factor
