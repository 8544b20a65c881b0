"""Measures what an export costs in accuracy, by a paired comparison with the original on the same images."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from finetune import metrics, run_folder
from finetune.analysis.intervals import Interval, difference_interval
from finetune.errors import TrainingError
from finetune.exporting.run_images import LabelledImages, is_balanced
from finetune.model.network import Network
from finetune.tasks.multilabel import DEFAULT_THRESHOLD
from finetune.utils.units import format_difference, format_metric, name_metric

_ROUNDING = 1e-9


@dataclass(frozen=True)
class AccuracyChange:
    """The original's and the export's value of one metric.

    Attributes:
        interval: The 95% interval of the export's value minus the original's, if there are enough images for one.
        images: What was scored, such as "759 test images".
        one_image: About how far one more mistake would move the metric.
    """

    metric: str
    original: float
    exported: float
    interval: Interval | None
    images: str
    one_image: float

    @property
    def drop(self) -> float:
        return self.original - self.exported

    def describe(self) -> str:
        """Say in one sentence how the metric changes, and how sure that is."""
        metric = self.metric
        change = format_difference(metric, -self.drop)
        if self.interval:
            low, high = (format_difference(metric, end, unit="") for end in self.interval)
            change += f" (95% interval {low} to {high})"
        values = f"{format_metric(metric, self.original)} to {format_metric(metric, self.exported)}"
        return f"On {self.images}, {name_metric(metric)} goes from {values}: {change}."


def find_metric(run: Path, model: Network) -> str:
    """Return the metric by which the run chose its model."""
    task = model.task
    metric = run_folder.read_summary(run).get("metric")
    if metric in (task.main_metric, task.balanced_metric):
        return str(metric)
    return task.balanced_metric if is_balanced(run) else task.main_metric


def choose_fair_thresholds(images: LabelledImages, logits: Tensor, thresholds: list[float] | None) -> Tensor:
    """Return the thresholds to score these logits with: the model's own, unless the images may have chosen those.

    The model would be at the peak of its F1 on such images, and any other model would seem worse.
    """
    if thresholds is None or not images.may_have_tuned_model:
        return torch.tensor(thresholds or DEFAULT_THRESHOLD)
    targets = torch.from_numpy(images.labels) > 0.5
    return metrics.out_of_fold_thresholds(logits.sigmoid(), targets, images.groups)


def measure_changes(
    model: Network,
    metric: str,
    images: LabelledImages,
    outputs: tuple[Tensor, Tensor],
    thresholds: tuple[Tensor, Tensor],
    out_of_fold: bool,
) -> list[AccuracyChange]:
    """Compare the original with the export by `metric`, and a multi-label model also by macro F1.

    Mean average precision only sees how the images are ranked, and not on which side of a threshold they fall.

    Args:
        model: The run's model.
        metric: The run's metric.
        images: What the outputs are for.
        outputs: The original's and the export's calibrated logits, or a regression's values.
        thresholds: The original's and the export's decision thresholds, from `choose_fair_thresholds`.
        out_of_fold: The outputs come from cross-validation.
    """
    change = _measure_change(model, metric, images, *outputs, out_of_fold)
    if not model.task.has_thresholds:
        return [change]
    original = _decide(outputs[0], thresholds[0])
    exported = _decide(outputs[1], thresholds[1])
    f1_change = _measure_change(model, "macro_f1", images, original, exported, out_of_fold)
    # A missed label can cost up to twice as much F1 as average precision.
    return [change, replace(f1_change, one_image=2 * change.one_image)]


def _decide(logits: Tensor, thresholds: Tensor) -> Tensor:
    """Return logits whose signs are the decisions at these thresholds, for metrics that take no thresholds."""
    is_predicted = logits.sigmoid() >= thresholds
    return torch.where(is_predicted, 1.0, -1.0)


def _measure_change(
    model: Network, metric: str, images: LabelledImages, original: Tensor, exported: Tensor, out_of_fold: bool
) -> AccuracyChange:
    task = model.task
    labels = torch.from_numpy(images.labels)
    original_rows = task.per_image_rows(original, labels)
    exported_rows = task.per_image_rows(exported, labels)
    return AccuracyChange(
        metric=metric,
        original=task.metrics(original_rows)[metric],
        exported=task.metrics(exported_rows)[metric],
        interval=difference_interval(task, metric, original_rows, exported_rows, images.groups, out_of_fold),
        images=f"{len(images):,} {images.kind} images" + (", out of fold" if out_of_fold else ""),
        one_image=task.weigh_one_image(original_rows, metric),
    )


def require_small_drop(
    changes: list[AccuracyChange], max_drop: float, advice: str, allows_one_image: bool = False
) -> None:
    """Fail if a metric falls by more than `max_drop`, or is NaN.

    Args:
        changes: The metrics before and after.
        max_drop: The most that each of them may fall.
        advice: What the error says to do instead.
        allows_one_image: A metric may also fall by one image's worth, if that is more.
    """
    for change in changes:
        limit = max(max_drop, change.one_image) if allows_one_image else max_drop
        if change.drop <= limit + _ROUNDING:  # which a NaN is not
            continue
        largest_drop = np.max([other.drop for other in changes])
        needed = np.ceil(100 * (largest_drop - _ROUNDING)) / 100
        if needed < 1:  # --max_drop takes no more
            advice += f" Or allow more with, say, --max_drop {needed:g}."
        allowed = format_difference(change.metric, limit).removeprefix("+")
        raise TrainingError(
            f"The export loses more than the {allowed} that --max_drop allows, so it was not kept.\n"
            f"{change.describe()}\n{advice}"
        )


def find_agreements(model: Network, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Tell for each image whether two sets of probabilities, or of values, amount to the same prediction."""
    target_std = None
    if model.fc.scale is not None:
        target_std = model.fc.scale.deviation.numpy()
    return model.task.predictions_agree(expected, actual, model.architecture.thresholds, target_std)
