"""Multi-label classification: an image has any number of the labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune import metrics
from finetune.tasks.base import Task, Thresholds
from finetune.tasks.closed_forms import ClosedForm, HeldOutScores, ProbeHyperparameters

DEFAULT_THRESHOLD = 0.5  # of a model whose thresholds were not tuned
_DEFAULT_LOGIT_SCALE = 8.0  # turns a least-squares score for a 0/1 label into about its logit
_BIAS_LIMIT = 100.0
_BISECTION_STEPS = 16


class Multilabel(Task):
    """A sigmoid for each label, with ridge regression and Platt scaling as the linear probe.

    `mean_average_precision` and `macro_f1` are means over the labels that at least one image has. `accuracy` is the
    fraction of images whose labels are all correct.
    """

    name = "multilabel"
    main_metric = "mean_average_precision"
    balanced_metric = main_metric
    output_noun = "labels"
    has_thresholds = True
    logit_rescale = 0.3
    report_sections = ("per_class", "coverage")

    # Labels

    def encode(self, labels: Sequence[Any], classes: list[str]) -> np.ndarray:
        index_of = {name: index for index, name in enumerate(classes)}
        rows = []
        columns = []
        for row, label in enumerate(labels):
            for name in label:
                rows.append(row)
                columns.append(index_of[name])
        table = np.zeros((len(labels), len(classes)), np.float32)
        table[rows, columns] = 1
        return table

    def decode(self, label: Any, classes: list[str]) -> tuple[str, ...]:
        return tuple(classes[index] for index in np.flatnonzero(label))

    def format_label(self, label: Any, among: np.ndarray | None = None) -> str:
        return ", ".join(label) or "none"

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Stratify by each image's rarest label. Images without a label form a stratum of their own."""
        rarest_first = labels.sum(axis=0).argsort(kind="stable")
        first_present = labels.astype(bool)[:, rarest_first].argmax(axis=1)
        unlabelled_stratum = labels.shape[1]
        return np.where(labels.any(axis=1), rarest_first[first_present], unlabelled_stratum)

    def names_in(self, label: Any) -> Iterable[str]:
        return tuple(label)

    def counts(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        return np.asarray(np.count_nonzero(labels, axis=0))

    # Losses

    def default_loss(self, smoothing: float) -> nn.Module:
        return _SmoothedBinaryLoss(smoothing)

    def divergence(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        student = student.float() / temperature
        teacher = teacher.float() / temperature
        cross_entropy = functional.binary_cross_entropy_with_logits(student, teacher.sigmoid())
        teacher_entropy = functional.binary_cross_entropy_with_logits(teacher, teacher.sigmoid())
        return (cross_entropy - teacher_entropy) * temperature**2

    # Metrics

    def metrics(self, rows: Tensor, thresholds: Thresholds = None) -> dict[str, float]:
        if thresholds is None:
            thresholds = torch.tensor(DEFAULT_THRESHOLD)
        logits, labels = rows.chunk(2, dim=1)
        predictions = logits.sigmoid() >= torch.as_tensor(thresholds)
        targets = labels > 0.5

        present = targets.any(dim=0).nonzero()[:, 0].tolist()
        present_count = max(len(present), 1)
        precisions = []
        for index in present:
            precision = metrics.average_precision(logits[:, index], targets[:, index])
            precisions.append(precision)
        f1_scores = metrics.f1(predictions, targets)[present]
        is_exact_match = (predictions == targets).all(dim=1)
        return {
            "mean_average_precision": sum(precisions) / present_count,
            "macro_f1": float(f1_scores.sum()) / present_count,
            "micro_f1": float(metrics.f1(predictions.flatten(), targets.flatten())),
            "accuracy": float(is_exact_match.double().mean()),
            "log_loss": float(functional.binary_cross_entropy_with_logits(logits, labels)),
        }

    def weigh_one_image(self, rows: Tensor, metric: str) -> float:
        counts = (rows.chunk(2, dim=1)[1] > 0.5).sum(dim=0)
        counts = counts[counts > 0]
        # An image that is ranked too low still keeps about half of its precision.
        return 0.5 / (len(counts) * int(counts.min())) if len(counts) else 0.0

    def format_metrics(self, scores: Mapping[str, Any]) -> str:
        return f"mean average precision {scores['mean_average_precision']:.3f} (macro F1 {scores['macro_f1']:.3f})"

    # The linear probe

    def tune_probe(self, held_out: HeldOutScores, balanced: bool) -> ProbeHyperparameters:
        """Choose a member by squared error, then fit Platt scaling, as ridge regression does not give logits."""
        member = held_out.find_least_squared_error()
        scores = held_out.by_member[member] + held_out.offsets
        scales, biases = _fit_platt_scaling(scores, held_out.targets)
        return replace(ProbeHyperparameters.combining({member: 1.0}), sharpness=scales.tolist(), shift=biases.tolist())

    def solve_probe(self, form: ClosedForm, hyperparameters: ProbeHyperparameters) -> tuple[Tensor, Tensor]:
        weight, bias = super().solve_probe(form, hyperparameters)
        scales = torch.tensor(hyperparameters.sharpness or [_DEFAULT_LOGIT_SCALE] * len(bias))
        platt_biases = -scales / 2  # maps a score of 0.5 to a probability of 0.5
        if hyperparameters.shift:
            platt_biases = torch.tensor(hyperparameters.shift)
        return weight * scales[:, None], bias * scales + platt_biases

    # Predictions

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs.float().sigmoid()

    def deactivate(self, activated: Tensor) -> Tensor:
        limits = torch.finfo(activated.dtype)
        return activated.clamp(limits.tiny, 1 - limits.eps).logit()

    def predict_label(
        self, activated: list[float], classes: list[str], thresholds: list[float] | None
    ) -> tuple[Any, float]:
        """Return the labels that reach their thresholds. The confidence is that of the least certain decision."""
        probabilities = np.array(activated)
        is_predicted = probabilities >= (thresholds or DEFAULT_THRESHOLD)
        confidences = np.where(is_predicted, probabilities, 1 - probabilities)
        return self.decode(is_predicted, classes), float(confidences.min())

    def measure_margins(self, logits: Tensor, thresholds: list[float] | None) -> Tensor:
        cutoffs = logits.new_tensor(thresholds or DEFAULT_THRESHOLD).logit()
        return (logits - cutoffs).abs().amin(dim=1)

    def predictions_agree(
        self,
        expected: np.ndarray,
        actual: np.ndarray,
        thresholds: list[float] | None,
        target_std: np.ndarray | None,
    ) -> np.ndarray:
        cutoffs = np.array(thresholds or DEFAULT_THRESHOLD)
        is_same_decision = (expected >= cutoffs) == (actual >= cutoffs)
        return np.asarray(is_same_decision.all(axis=1))

    # Label issues and the report

    def score_label_issues(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Score each label by the probability of its opposite minus that of its given value."""
        opposite_probability = (logits.double().sigmoid() - labels).abs()
        return 2 * opposite_probability - 1

    def suggest_label(self, label: Any, class_index: int) -> np.ndarray:
        """Add the class if the label lacks it, and drop it otherwise."""
        is_flipped = np.arange(len(label)) == class_index
        return np.asarray(label != is_flipped)

    def score_mistakes(self, predictions: np.ndarray, targets: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(predictions - targets))

    def describe_secondary_metric(self, scores: Mapping[str, Any], headline_metric: str) -> str:
        return f"Every label is correct for {scores['accuracy']:.0%} of them (exact match)."


class _SmoothedBinaryLoss(nn.BCEWithLogitsLoss):
    """Binary cross-entropy with label smoothing."""

    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        # Smooth towards 1 / labels, as multi-class does. Smoothing towards 0.5 would drown the rare labels.
        floor = self.smoothing / max(2, target.shape[1])
        smoothed = target * (1 - self.smoothing) + floor
        return super().forward(input, smoothed)


def _fit_platt_scaling(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each column, the scale and the bias that turn its scores into logits with the least log loss."""
    image_count = len(targets)
    smoothed = (targets * image_count + 0.5) / (image_count + 1)  # by one image's worth
    scales = _DEFAULT_LOGIT_SCALE * torch.logspace(-1, 1, 21)
    biases = []
    losses = []
    for scale in scales:
        scaled_scores = scores * scale
        bias = _find_matching_bias(scaled_scores, smoothed)
        loss = functional.binary_cross_entropy_with_logits(scaled_scores + bias, smoothed, reduction="none")
        biases.append(bias)
        losses.append(loss.mean(dim=0))
    best = torch.stack(losses).argmin(dim=0)
    best_biases = torch.stack(biases).gather(0, best[None])[0]
    return scales[best], best_biases


def _find_matching_bias(logits: Tensor, targets: Tensor) -> Tensor:
    """Find by bisection the bias at which each column's probabilities add up to the sum of its targets."""
    target_sums = targets.sum(0)
    low = torch.full((targets.shape[1],), -_BIAS_LIMIT)
    high = -low
    for _ in range(_BISECTION_STEPS):
        bias = (low + high) / 2
        is_too_high = (logits + bias).sigmoid().sum(0) > target_sums
        low = torch.where(is_too_high, low, bias)
        high = torch.where(is_too_high, bias, high)
    return bias


MULTILABEL = Multilabel()
