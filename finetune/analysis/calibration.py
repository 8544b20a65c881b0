"""Calibrates probabilities by temperature scaling, and measures the expected calibration error."""

import numpy as np
from torch import Tensor

from finetune.tasks import Task
from finetune.utils.batching import subsample

_MAX_IMAGES = 5000
_BIN_COUNT = 15


def best_temperature(task: Task, logits: Tensor, labels: Tensor) -> float:
    """Return the temperature to divide logits by, given the logits for images that the model was not trained on.

    It minimises the Brier score and not the log loss, which lets a few wrong labels make every other prediction
    underconfident.
    """
    logits = subsample(logits, _MAX_IMAGES)
    labels = subsample(labels, _MAX_IMAGES)
    image_count, class_count = logits.shape
    # Smoothing the labels by one image's worth keeps a set without mistakes from asking for certainty.
    smoothing = 1 / (image_count + 2)
    targets = task.to_dense(labels, class_count)
    targets = targets * (1 - smoothing) + smoothing / max(2, class_count)

    def compute_brier_score(temperature: float) -> float:
        probabilities = task.activate(logits / temperature)
        return float((probabilities - targets).square().sum())

    candidates = np.geomspace(0.1, 10, 81).tolist()
    best = min(candidates, key=compute_brier_score)
    return float(f"{best:.3g}")


def calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy, in 15 equal-width bins."""
    bins = (confidence * _BIN_COUNT).astype(int)
    bins = np.minimum(bins, _BIN_COUNT - 1)
    gaps = np.bincount(bins, weights=confidence - is_correct)
    return float(np.abs(gaps).sum() / len(bins))
