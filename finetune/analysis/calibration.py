"""Calibrates probabilities by temperature scaling, and measures the expected calibration error."""

from itertools import dropwhile

import numpy as np
from torch import Tensor

from finetune.tasks import Task
from finetune.utils.batching import subsample

_MAX_IMAGES = 5000
_BIN_COUNT = 15
_TEMPERATURES: list[float] = np.geomspace(0.1, 10, 81).tolist()


def best_temperature(task: Task, logits: Tensor, labels: Tensor) -> float:
    """Return the temperature to divide logits by, given the logits for images that the model was not trained on.

    It minimises the Brier score and not the log loss, which lets a few wrong labels make every other prediction
    underconfident.

    The Brier score hardly punishes certainty, though. If the images hold no mistake, it keeps falling with the
    temperature, since that moves the least confident image towards its label. So a temperature is only considered if
    the model then still expects about one mistake among the images. That is Laplace's rule of succession: n images
    cannot show an error rate below 1 / (n + 2).
    """
    logits = subsample(logits, _MAX_IMAGES)
    labels = subsample(labels, _MAX_IMAGES)
    image_count, class_count = logits.shape
    lowest_error_rate = 1 / (image_count + 2)
    targets = task.to_dense(labels, class_count)
    targets = targets * (1 - lowest_error_rate) + lowest_error_rate / max(2, class_count)  # label smoothing

    def compute_brier_score(temperature: float) -> float:
        probabilities = task.activate(logits / temperature)
        return float((probabilities - targets).square().sum())

    def is_too_confident(temperature: float) -> bool:
        probabilities = task.activate(logits / temperature)
        return _count_expected_mistakes(task, probabilities) < image_count * lowest_error_rate

    # Confidence falls as the temperature rises, so the candidates that are too confident come first.
    candidates = list(dropwhile(is_too_confident, _TEMPERATURES))
    best = min(candidates, key=compute_brier_score, default=_TEMPERATURES[-1])
    return float(f"{best:.3g}")


def _count_expected_mistakes(task: Task, probabilities: Tensor) -> float:
    """Return how many of its own decisions a model with these probabilities expects to be wrong."""
    if task.is_single_label:
        return float((1 - probabilities.amax(dim=1)).sum())
    return float(probabilities.minimum(1 - probabilities).sum())


def calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy, in 15 equal-width bins."""
    bins = (confidence * _BIN_COUNT).astype(int)
    bins = np.minimum(bins, _BIN_COUNT - 1)
    gaps = np.bincount(bins, weights=confidence - is_correct)
    return float(np.abs(gaps).sum() / len(bins))
