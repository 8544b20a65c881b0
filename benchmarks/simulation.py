"""Simulated grouped data with a known truth, for the `coverage` and `false_alarms` measures of trust.py."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.analysis.comparison.verdicts import choose_verdict
from finetune.analysis.intervals import difference_interval, metric_interval
from finetune.config.model import HeadSettings
from finetune.model import linear_probe
from finetune.model.head import Head
from finetune.model.pooling import Tap
from finetune.runs.cross_validation import choose_fold_count
from finetune.tasks import MULTICLASS, MULTILABEL, REGRESSION, Task

OUTPUTS = {MULTICLASS: 5, MULTILABEL: 3, REGRESSION: 1}
METRICS = (
    (MULTICLASS, "accuracy"),
    (MULTICLASS, "balanced_accuracy"),
    (MULTILABEL, "mean_average_precision"),
    (REGRESSION, "r2"),
)
FEATURE_COUNT = 32


@dataclass(frozen=True)
class Design:
    """How the images of a held-out set are related."""

    group_count: int
    mean_size: float  # a group's size is geometrically distributed
    correlation: float  # the share of the noise that the images of a group have in common
    class_shares: tuple[float, ...] | None = None  # of a multi-class task, if its classes are not equally common

    def __str__(self) -> str:
        text = f"{self.group_count} groups of about {self.mean_size:g}, correlation {self.correlation:g}"
        return f"{text}, rare classes" if self.class_shares else text


DESIGNS = (Design(100, 1, 0), Design(300, 3, 0.5), Design(60, 5, 0.9), Design(25, 20, 0.5))
IMBALANCED = Design(200, 2, 0.5, (0.6, 0.25, 0.09, 0.04, 0.02))


def list_designs(metric: str) -> tuple[Design, ...]:
    return (*DESIGNS, IMBALANCED) if metric == "balanced_accuracy" else DESIGNS


def draw_groups(design: Design, rng: np.random.Generator) -> np.ndarray:
    sizes = rng.geometric(1 / design.mean_size, design.group_count)
    return np.repeat(np.arange(design.group_count), sizes)


def draw_noise(groups: np.ndarray, width: int, correlation: float, rng: np.random.Generator) -> np.ndarray:
    shared = rng.normal(size=(groups.max() + 1, width))[groups]
    own = rng.normal(size=(len(groups), width))
    return correlation**0.5 * shared + (1 - correlation) ** 0.5 * own


def draw_labels(task: Task, design: Design, groups: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Give each group one label, as the shots of one scene have."""
    shape = (groups.max() + 1, OUTPUTS[task])
    if task is MULTICLASS:
        return torch.from_numpy(rng.choice(shape[1], size=shape[0], p=design.class_shares)[groups])
    values = rng.normal(size=shape)[groups]
    return torch.from_numpy(values > 0.4 if task is MULTILABEL else values).float()


def draw_two_models(task: Task, design: Design, rng: np.random.Generator) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return the per-image rows of two equally good models, which share 70% of their noise, and the groups."""
    groups = draw_groups(design, rng)
    labels = draw_labels(task, design, groups, rng)
    signal = task.to_dense(labels, OUTPUTS[task])
    common, *own = (draw_noise(groups, OUTPUTS[task], design.correlation, rng) for _ in range(3))
    noises = [torch.from_numpy(0.7**0.5 * common + 0.3**0.5 * noise) for noise in own]
    first, second = (task.per_image_rows(signal + 0.42 * noise, labels) for noise in noises)
    return first, second, groups


def find_true_score(task: Task, metric: str, rng: np.random.Generator) -> float:
    """Return the models' score on a million images. It does not depend on how they are grouped."""
    rows, _, _ = draw_two_models(task, Design(1_000_000, 1, 0), rng)
    return task.metrics(rows)[metric]


def print_coverage(trials: int) -> None:
    """Print how often the 95% interval holds the true score."""
    rng = np.random.default_rng(0)
    for task, metric in METRICS:
        truth = find_true_score(task, metric, rng)
        for design in list_designs(metric):
            draws = (draw_two_models(task, design, rng) for _ in range(trials))
            coverage = np.mean(
                [_holds(metric_interval(task, metric, rows, groups), truth) for rows, _, groups in draws]
            )
            print(f"{metric}, {design}: coverage {coverage:.1%}", flush=True)
    for design in DESIGNS[1:3]:
        coverage = np.mean([_cv_interval_holds(design, rng) for _ in range(trials // 2)])
        print(f"cross-validated accuracy, {design}: coverage {coverage:.1%}", flush=True)


def print_false_alarms(trials: int) -> None:
    """Print how often two equally good models are called different."""
    rng = np.random.default_rng(1)
    for task, metric in METRICS:
        for design in list_designs(metric):
            intervals = (difference_interval(task, metric, *draw_two_models(task, design, rng)) for _ in range(trials))
            rate = np.mean([choose_verdict(*interval) != "tie" for interval in intervals])
            print(f"{metric}, {design}: called different in {rate:.1%}", flush=True)


@torch.no_grad()
def _cv_interval_holds(design: Design, rng: np.random.Generator) -> bool:
    """Cross-validate a real probe on simulated features. The truth is the final probe's accuracy on new images."""
    class_count = OUTPUTS[MULTICLASS]

    def draw(groups: np.ndarray) -> tuple[Tensor, Tensor]:
        labels = draw_labels(MULTICLASS, design, groups, rng)
        noise = torch.from_numpy(draw_noise(groups, FEATURE_COUNT, design.correlation, rng))
        return (2.6 * MULTICLASS.to_dense(labels, FEATURE_COUNT) + noise).float(), labels

    groups = draw_groups(design, rng)
    features, labels = draw(groups)
    head = Head(HeadSettings(), [Tap("", "vector", "auto", FEATURE_COUNT)], class_count, True, MULTICLASS).eval()
    data = linear_probe.ProbeData(features.__getitem__, labels.numpy(), groups, np.arange(len(groups)))
    hyperparameters, batches = linear_probe.tune_and_predict_out_of_fold(head, data, 0, choose_fold_count(len(groups)))
    indices = np.concatenate([batch for batch, _ in batches])
    rows = MULTICLASS.per_image_rows(torch.cat([outputs for _, outputs in batches]), labels[indices])

    linear_probe.fit_probe(head, data, 0, hyperparameters)
    new_features, new_labels = draw(np.arange(20_000))
    truth = float((head(new_features).argmax(dim=1) == new_labels).float().mean())
    return _holds(metric_interval(MULTICLASS, "accuracy", rows, groups[indices], out_of_fold=True), truth)


def _holds(interval: tuple[float, float], truth: float) -> bool:
    return interval[0] <= truth <= interval[1]
