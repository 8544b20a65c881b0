"""Measures what an export costs in accuracy, by a paired comparison with the original on the same images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from finetune import run_folder
from finetune.analysis.intervals import Interval, difference_interval
from finetune.exporting.run_images import LabelledImages, is_balanced
from finetune.model.network import Network
from finetune.utils.units import format_difference, format_metric, name_metric


@dataclass(frozen=True)
class AccuracyChange:
    """The original's and the export's value of one metric.

    Attributes:
        interval: The 95% interval of the export's value minus the original's, if there are enough images for one.
        agreement: The fraction of the images for which both give the same prediction.
        images: What was scored, such as "759 test images".
        one_image: About how far one more mistake would move the metric.
    """

    metric: str
    original: float
    exported: float
    interval: Interval | None
    agreement: float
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


def measure_change(
    model: Network, metric: str, images: LabelledImages, original: Tensor, exported: Tensor, out_of_fold: bool = False
) -> AccuracyChange:
    """Compare two sets of outputs for the images. Both are calibrated logits, or a regression's values."""
    task = model.task
    labels = torch.from_numpy(images.labels)
    original_rows = task.per_image_rows(original, labels)
    exported_rows = task.per_image_rows(exported, labels)
    agrees = find_agreements(model, task.activate(original).numpy(), task.activate(exported).numpy())
    return AccuracyChange(
        metric=metric,
        original=task.metrics(original_rows)[metric],
        exported=task.metrics(exported_rows)[metric],
        interval=difference_interval(task, metric, original_rows, exported_rows, images.groups, out_of_fold),
        agreement=float(agrees.mean()),
        images=f"{len(images):,} {images.kind} images" + (", out of fold" if out_of_fold else ""),
        one_image=task.weigh_one_image(original_rows, metric),
    )


def find_agreements(model: Network, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Tell for each image whether two sets of probabilities, or of values, amount to the same prediction."""
    target_std = None
    if model.fc.scale is not None:
        target_std = model.fc.scale.deviation.numpy()
    return model.task.predictions_agree(expected, actual, model.architecture.thresholds, target_std)
