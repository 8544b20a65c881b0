"""Labels that the other images speak against."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.tasks import MULTICLASS, Task


def find_label_issues(
    task: Task, classes: list[str], labels: np.ndarray, out_of_fold: Iterable[tuple[np.ndarray, Tensor]]
) -> Iterator[tuple[int, Any, float]]:
    """Each image's position, the label to suggest instead, and a score; the worst first.

    The score is the suggestion's probability less the given label's, so above 0 the suggestion is the likelier.
    For multi-label, the suggestion adds or drops the one label that is most in doubt.
    """
    parts = []
    for positions, logits in out_of_fold:
        given = torch.from_numpy(labels[positions])
        if task is MULTICLASS:
            chances = logits.double().softmax(dim=1)
            against = (chances - chances.gather(1, given[:, None])).scatter(1, given[:, None], -2.0)
        else:
            against = 2 * (logits.double().sigmoid() - given).abs() - 1
        parts.append((positions, *(each.numpy() for each in against.max(dim=1))))
    if not parts:
        return
    positions, scores, columns = map(np.concatenate, zip(*parts, strict=True))
    for at in np.lexsort((positions, -scores)):
        other = columns[at] if task is MULTICLASS else labels[positions[at]] != (np.arange(len(classes)) == columns[at])
        yield int(positions[at]), task.decode(other, classes), float(scores[at])
