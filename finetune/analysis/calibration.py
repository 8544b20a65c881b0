"""Making probabilities mean what they say, and measuring whether they do."""

import numpy as np
import torch
from torch import Tensor

from finetune.tasks import MULTICLASS, Task
from finetune.utils.batching import subsample

_MOST_ROWS, _BINS = 5000, 15


def best_temperature(task: Task, logits: Tensor, labels: Tensor) -> float:
    """What the logits should be divided by, judged on images that the model has not seen.

    Squared error decides, and not log loss, which lets a few wrong labels make every other answer too unsure. Labels
    are smoothed by one image's worth, so that a set with no mistake does not ask for certainty.
    """
    logits, labels = subsample(logits, _MOST_ROWS), subsample(labels, _MOST_ROWS)
    truth = torch.nn.functional.one_hot(labels, logits.shape[1]) if task is MULTICLASS else labels
    doubt = 1 / (len(logits) + 2)
    truth = truth * (1 - doubt) + doubt / max(2, logits.shape[1])

    def error(temperature: float) -> float:
        return float((task.activate(logits / temperature) - truth).square().sum())

    return float(f"{min(np.geomspace(0.1, 10, 81).tolist(), key=error):.3g}")


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, in 15 equal ranges of confidence."""
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(bins))
