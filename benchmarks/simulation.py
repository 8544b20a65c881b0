"""Simulated predictions on grouped images, with a known truth, for the coverage and comparison figures of trust.py."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.tasks import MULTICLASS, MULTILABEL, REGRESSION, Task

OUTPUTS = {MULTICLASS: 5, MULTILABEL: 3, REGRESSION: 1}


@dataclass(frozen=True)
class Design:
    """How the images of a held-out set are related."""

    group_count: int
    mean_size: float  # a group's size is geometrically distributed
    correlation: float  # the share of the noise that the images of a group have in common

    def __str__(self) -> str:
        return f"{self.group_count} groups of about {self.mean_size:g}, correlation {self.correlation:g}"


DESIGNS = (Design(100, 1, 0), Design(300, 3, 0.5), Design(60, 5, 0.9), Design(25, 20, 0.5))


def draw_groups(design: Design, rng: np.random.Generator) -> np.ndarray:
    sizes = rng.geometric(1 / design.mean_size, design.group_count)
    return np.repeat(np.arange(design.group_count), sizes)


def draw_noise(groups: np.ndarray, width: int, correlation: float, rng: np.random.Generator) -> np.ndarray:
    shared = rng.normal(size=(groups.max() + 1, width))[groups]
    own = rng.normal(size=(len(groups), width))
    return correlation**0.5 * shared + (1 - correlation) ** 0.5 * own


def draw_labels(task: Task, groups: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Give each group one label, as the shots of one scene have."""
    shape = (groups.max() + 1, OUTPUTS[task])
    if task is MULTICLASS:
        return torch.from_numpy(rng.integers(shape[1], size=shape[0])[groups])
    values = rng.normal(size=shape)[groups]
    return torch.from_numpy(values > 0.4 if task is MULTILABEL else values).float()


def draw_two_models(task: Task, design: Design, rng: np.random.Generator) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return the per-image rows of two equally good models, which share 70% of their noise, and the groups."""
    groups = draw_groups(design, rng)
    labels = draw_labels(task, groups, rng)
    signal = task.to_dense(labels, OUTPUTS[task])
    common, *own = (draw_noise(groups, OUTPUTS[task], design.correlation, rng) for _ in range(3))
    noises = [torch.from_numpy(0.7**0.5 * common + 0.3**0.5 * noise) for noise in own]
    first, second = (task.per_image_rows(signal + 0.42 * noise, labels) for noise in noises)
    return first, second, groups


def find_true_score(task: Task, metric: str, rng: np.random.Generator) -> float:
    """Return the models' score on a million images. It does not depend on how they are grouped."""
    rows, _, _ = draw_two_models(task, Design(1_000_000, 1, 0), rng)
    return task.metrics(rows)[metric]
