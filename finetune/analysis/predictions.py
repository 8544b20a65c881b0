"""Reads a run's held-out predictions back from its CSV files, and computes tables of metrics from them."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune import metrics, run_folder
from finetune.tasks import Task

_CONFIDENCE_CUTOFFS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95)
_COVERAGE_POINTS = 96
_MAX_SIMILAR_MISTAKES = 2  # with the same target and prediction, while there are others to show
_CANDIDATES_PER_MISTAKE = 50


@dataclass
class ClassMetrics:
    """One class's row. Precision is None if it is never predicted, and recall is None if no image has it."""

    name: str
    images: int
    precision: float | None
    recall: float | None
    f1: float


@dataclass
class TargetMetrics:
    """One regression target's row."""

    name: str
    r2: float
    mae: float
    rmse: float


@dataclass
class Confusion:
    """A cell of the confusion matrix. `fraction` is its part of the true class's images."""

    true_class: str
    predicted_class: str
    images: int
    fraction: float


@dataclass
class Cutoff:
    """The fraction of images that reach a confidence, and the accuracy on those."""

    min_confidence: float
    coverage: float
    accuracy: float


def read_predictions(folder: Path, split: str) -> list[dict[str, str]]:
    """Return the rows that a run has saved for test, val or cv."""
    return [row for row in run_folder.rows(folder, run_folder.predictions_file(split)) if row["split"] == split]


def read_whole_split(folder: Path, summary: Mapping[str, Any], split: str) -> list[dict[str, str]]:
    """Return a split's predictions, each with its image's `digest` and `group`. There are none if none were saved.

    The first release recorded no groups, so there only identical files share one.
    """
    path = folder / run_folder.predictions_file(split)
    if not summary.get(split) or not path.is_file():
        return []
    image_splits: tuple[str, ...] = (split,)
    if split == "cv":
        image_splits = ("val", "train")  # of two rows with one path, that of train stays
    images = {}
    image_count = 0
    for image_split in image_splits:
        for image in run_folder.listed_images(folder, image_split):
            images[image["path"]] = {"digest": image["digest"], "group": image.get("group", image["digest"])}
            image_count += 1

    expected_count = summary[split]["images"]
    if split != "cv" and expected_count < image_count:
        return []  # it was only evaluated in part, as with limit_test_batches
    rows = read_predictions(folder, split)
    if len(rows) < expected_count:
        raise run_folder.damaged(path, f"it has {len(rows):,} of the {expected_count:,} {split} images")
    return [row | images.get(row["path"], {"digest": row["path"], "group": row["path"]}) for row in rows]


class Predictions:
    """The predictions for one split, with one row per image.

    Attributes:
        targets: The encoded true labels.
        predicted: The encoded predicted labels.
        outputs: The probabilities if the task has thresholds, and otherwise the same as `predicted`.
        is_correct: Whether the whole predicted label equals the true one.
    """

    def __init__(self, rows: list[dict[str, str]], split: str, task: Task, classes: list[str]) -> None:
        self.split = split
        self.task = task
        self.classes = classes
        self.paths = [row["path"] for row in rows]
        self.confidence = np.array([float(row["confidence"] or 0) for row in rows])
        self.targets = self._encode_column(rows, "label")
        self.predicted = self._encode_column(rows, "predicted")

        self.outputs = self.predicted
        if task.has_thresholds:
            probabilities = [json.loads(row["probabilities"]) for row in rows]
            self.outputs = np.array(probabilities).reshape(self.targets.shape)
        self.is_correct = np.asarray(self.targets == self.predicted)
        if not task.is_single_label:
            self.is_correct = np.asarray(self.is_correct.all(axis=1))

    def compute_rows(self) -> Tensor:
        """Return the per-image rows from which the task computes its main metrics."""
        return self.task.rows_from_predictions(torch.from_numpy(self.outputs), torch.from_numpy(self.targets))

    def find_worst_mistakes(self, count: int) -> list[int]:
        """Return the indices of the most confident mistakes, or of a regression's largest errors."""
        severity = self.task.score_mistakes(self.outputs, self.targets, self.confidence)
        if severity.ndim > 1:
            is_wrong = self.targets != self.predicted
            severity = (severity * is_wrong).max(axis=1)
        worst_first = np.argsort(-severity, kind="stable")
        mistakes = worst_first[~self.is_correct[worst_first]]

        varied = []
        repeats = []
        kind_counts: Counter[bytes] = Counter()
        for index in mistakes[: _CANDIDATES_PER_MISTAKE * count].tolist():
            kind = self.targets[index].tobytes() + self.predicted[index].tobytes()
            kind_counts[kind] += 1
            if kind_counts[kind] <= _MAX_SIMILAR_MISTAKES:
                varied.append(index)
            else:
                repeats.append(index)
        return (varied + repeats)[:count]

    def compute_class_metrics(self) -> list[ClassMetrics]:
        """Return a row for each class that occurs or is predicted, with the lowest F1 first."""
        rows = []
        for name, support, predicted_count, true_positives in zip(
            self.classes,
            self._count_classes(self.targets),
            self._count_classes(self.predicted),
            self._count_true_positives(),
            strict=True,
        ):
            if not support and not predicted_count:
                continue
            rows.append(
                ClassMetrics(
                    name=name,
                    images=support,
                    precision=true_positives / predicted_count if predicted_count else None,
                    recall=true_positives / support if support else None,
                    f1=2 * true_positives / (support + predicted_count),
                )
            )
        return sorted(rows, key=lambda row: (row.f1, -row.images))

    def compute_target_metrics(self) -> list[TargetMetrics]:
        """Return a row for each of a regression's targets."""
        errors = self.predicted - self.targets
        r2 = metrics.r2(torch.from_numpy(self.predicted), torch.from_numpy(self.targets))
        mae = np.abs(errors).mean(axis=0)
        mse = np.square(errors).mean(axis=0)
        rmse = np.sqrt(mse)
        return [
            TargetMetrics(
                name=name,
                r2=float(r2[column]),
                mae=float(mae[column]),
                rmse=float(rmse[column]),
            )
            for column, name in enumerate(self.classes)
        ]

    def count_confusions(self) -> Counter[tuple[int, int]]:
        """Count the images for each pair of true and predicted class indices."""
        return Counter(zip(self.targets.tolist(), self.predicted.tolist(), strict=True))

    def compute_confusion_matrix(self) -> list[list[Confusion]]:
        """Return a row of cells for each true class."""
        counts = self.count_confusions()
        class_sizes = self._count_classes(self.targets)
        indices = range(len(self.classes))
        matrix = []
        for row in indices:
            cells = []
            for column in indices:
                images = counts[row, column]
                cells.append(self._describe_cell(row, column, images, class_sizes))
            matrix.append(cells)
        return matrix

    def find_top_confusions(self, count: int) -> list[Confusion]:
        """Return the largest cells of the confusion matrix that are off its diagonal."""
        class_sizes = self._count_classes(self.targets)
        cells = []
        for (row, column), images in self.count_confusions().most_common():
            if row != column:
                cells.append(self._describe_cell(row, column, images, class_sizes))
        return cells[:count]

    def compute_coverage_curve(self) -> list[tuple[float, float]]:
        """Return points of coverage and accuracy, as ever less confident predictions are accepted."""
        image_count = len(self.paths)
        most_confident_first = np.argsort(-self.confidence, kind="stable")
        fewest = max(1, image_count // 20)  # the accuracy of fewer images is too noisy to draw
        evenly_spaced = np.linspace(fewest, image_count, _COVERAGE_POINTS)
        accepted = np.unique(evenly_spaced.astype(int))
        correct = self.is_correct[most_confident_first].cumsum()[accepted - 1]
        return list(zip(accepted / image_count, correct / accepted, strict=True))

    def compute_cutoffs(self) -> list[Cutoff]:
        """Show what some values of `predict --min_confidence` would do."""
        cutoffs = []
        for min_confidence in _CONFIDENCE_CUTOFFS:
            is_accepted = self.confidence >= min_confidence
            if is_accepted.any():
                coverage = float(is_accepted.mean())
                accuracy = float(self.is_correct[is_accepted].mean())
                cutoffs.append(Cutoff(min_confidence, coverage, accuracy))
        return cutoffs

    def _encode_column(self, rows: list[dict[str, str]], column: str) -> np.ndarray:
        labels = [self.task.parse_label(row[column]) for row in rows]
        return self.task.encode(labels, self.classes)

    def _count_classes(self, labels: np.ndarray) -> list[int]:
        return list(self.task.counts(labels, len(self.classes)).tolist())

    def _count_true_positives(self) -> list[int]:
        if self.task.is_single_label:
            return self._count_classes(self.targets[self.is_correct])
        return self._count_classes(self.targets * self.predicted)

    def _describe_cell(self, row: int, column: int, images: int, class_sizes: list[int]) -> Confusion:
        return Confusion(
            true_class=self.classes[row],
            predicted_class=self.classes[column],
            images=images,
            fraction=images / max(1, class_sizes[row]),
        )
