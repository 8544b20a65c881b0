"""Finds labels that may be wrong, by comparing them with out-of-fold predictions."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.tasks import Task


def find_label_issues(
    task: Task,
    classes: list[str],
    labels: np.ndarray,
    out_of_fold: Iterable[tuple[np.ndarray, Tensor]],
) -> Iterator[tuple[int, Any, float]]:
    """Yield each image's index, the raw label to suggest instead, and a score, with the highest score first.

    The score is the suggestion's probability minus the given label's, so above 0 the suggestion is the more probable.
    For multi-label, the suggestion adds or drops the one label that is most in doubt.
    """
    batches = []
    for batch_indices, logits in out_of_fold:
        given_labels = torch.from_numpy(labels[batch_indices])
        best = task.score_label_issues(logits, given_labels).max(dim=1)
        batches.append((batch_indices, best.values.numpy(), best.indices.numpy()))
    if not batches:
        return

    indices, scores, class_indices = map(np.concatenate, zip(*batches, strict=True))
    for row in np.lexsort((indices, -scores)):  # ties go by index
        index = int(indices[row])
        suggestion = task.suggest_label(labels[index], class_indices[row])
        yield index, task.decode(suggestion, classes), float(scores[row])
