"""Multi-class classification: every image has exactly one class."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.tasks import logistic
from finetune.tasks.base import Task, Thresholds
from finetune.tasks.closed_forms import (
    ClosedForm,
    FeatureReader,
    HeldOutScores,
    LinearDiscriminant,
    Member,
    ProbeHyperparameters,
)
from finetune.tasks.stacking import stack_members

_DEFAULT_MARGIN = 3  # in logits
_MIN_LOGISTIC_FRACTION = 0.5


class Multiclass(Task):
    """A softmax over the classes, whose linear probe weighs LDA and logistic regression.

    `accuracy` is the fraction of images that are classified correctly, and `balanced_accuracy` is the mean recall of
    the classes that are present. `log_loss` is the plain cross-entropy, whichever loss the model was trained with.
    """

    name = "multiclass"
    main_metric = "accuracy"
    balanced_metric = "balanced_accuracy"
    output_noun = "classes"
    is_single_label = True
    supports_top_k = True
    label_dtype = torch.int64
    logit_rescale = 0.1
    report_sections = ("per_class", "confusion_matrix", "coverage", "calibration")

    # Labels

    def encode(self, labels: Sequence[Any], classes: list[str]) -> np.ndarray:
        index_of = {name: index for index, name in enumerate(classes)}
        return np.fromiter(map(index_of.__getitem__, labels), np.int64, len(labels))

    def decode(self, label: Any, classes: list[str]) -> str:
        return classes[label]

    def parse_label(self, text: str) -> str:
        return text

    def format_label(self, label: Any, among: np.ndarray | None = None) -> str:
        return str(label)

    def to_dense(self, labels: Tensor, class_count: int) -> Tensor:
        return functional.one_hot(labels, class_count)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def names_in(self, label: Any) -> Iterable[str]:
        return (label,)

    def counts(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        return np.bincount(labels, minlength=class_count)

    # Losses

    def default_loss(self, smoothing: float) -> nn.Module:
        return nn.CrossEntropyLoss(label_smoothing=smoothing)

    def divergence(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        student = (student.float() / temperature).log_softmax(dim=1)
        teacher = (teacher.float() / temperature).log_softmax(dim=1)
        loss = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
        return loss * temperature**2

    # Metrics

    def per_image_rows(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Keep a few numbers per image instead of its logits: the label, correctness, the loss and a top-5 hit."""
        is_correct = outputs.argmax(dim=1) == labels
        losses = functional.cross_entropy(outputs.float(), labels, reduction="none")
        columns = [labels, is_correct, losses]
        if outputs.shape[1] > 5:
            top_five = outputs.topk(5).indices
            columns.append((top_five == labels[:, None]).any(dim=1))
        return torch.stack([column.float() for column in columns], dim=1)

    def rows_from_predictions(self, predictions: Tensor, labels: Tensor) -> Tensor:
        is_correct = predictions == labels
        unknown_losses = torch.zeros(len(labels))
        return torch.stack([labels.float(), is_correct.float(), unknown_losses], dim=1)

    def metrics(self, rows: Tensor, thresholds: Thresholds = None) -> dict[str, float]:
        labels, is_correct, losses, *in_top_five = rows.double().unbind(dim=1)
        labels = labels.long()
        class_sizes = labels.bincount()
        recalls = labels.bincount(is_correct) / class_sizes
        scores = {
            "accuracy": int(is_correct.sum()) / len(is_correct),
            "balanced_accuracy": float(recalls[class_sizes > 0].mean()),
            "log_loss": float(losses.mean()),
        }
        if in_top_five:
            scores["top5_accuracy"] = float(in_top_five[0].mean())
        return scores

    def weigh_one_image(self, rows: Tensor, metric: str) -> float:
        if metric != self.balanced_metric:
            return 1 / len(rows)
        class_sizes = rows[:, 0].unique(return_counts=True)[1]
        return 1 / (len(class_sizes) * int(class_sizes.min()))

    def format_metrics(self, scores: Mapping[str, Any]) -> str:
        return f"accuracy {scores['accuracy']:.1%} (balanced {scores['balanced_accuracy']:.1%})"

    # The linear probe

    def fit_closed_form(
        self,
        read_features: FeatureReader,
        targets: Tensor,
        indices: np.ndarray,
        class_count: int,
        balanced: bool,
    ) -> ClosedForm:
        return LinearDiscriminant(read_features, targets, indices, class_count, balanced)

    def list_probe_members(self, ranges: list[tuple[int, int]], image_count: int, output_count: int) -> list[Member]:
        """Add a logistic regression on the embedding, unless it would see too few of the images to help."""
        members = super().list_probe_members(ranges, image_count, output_count)
        start, stop = ranges[-1]
        if logistic.count_logistic_rows(stop - start, output_count) >= image_count * _MIN_LOGISTIC_FRACTION:
            members.append(Member(start, stop, logistic.PENALTY, is_logistic=True))
        return members

    def tune_probe(self, held_out: HeldOutScores, balanced: bool) -> ProbeHyperparameters:
        """Weigh the members by stacking. The weights also scale the logits, as LDA's own are overconfident."""
        class_weights = None
        if balanced:
            class_count = held_out.offsets.shape[1]
            class_sizes = held_out.targets.bincount(minlength=class_count)
            class_weights = 1 / class_sizes.clamp(min=1)
        return ProbeHyperparameters.combining(stack_members(held_out, class_weights), sharpness=1.0)

    def solve_probe(self, form: ClosedForm, hyperparameters: ProbeHyperparameters) -> tuple[Tensor, Tensor]:
        assert isinstance(form, LinearDiscriminant)
        weight, bias = form.combine(hyperparameters)
        logit_scale = hyperparameters.sharpness
        if not logit_scale:
            # There was nothing to cross-validate on, so put each class's own mean a few logits ahead.
            own_scores = (weight * form.class_means).sum(1)
            logit_scale = _DEFAULT_MARGIN / float(own_scores.mean().clamp(min=1e-6))
        scale = torch.tensor(logit_scale)
        return weight * scale, bias * scale + form.offsets

    # Predictions

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs.float().softmax(dim=1)

    def deactivate(self, activated: Tensor) -> Tensor:
        return activated.clamp(min=torch.finfo(activated.dtype).tiny).log()

    def predict_label(
        self, activated: list[float], classes: list[str], thresholds: list[float] | None
    ) -> tuple[str, float]:
        confidence = max(activated)
        return classes[activated.index(confidence)], confidence

    def measure_margins(self, logits: Tensor, thresholds: list[float] | None) -> Tensor:
        top_two = logits.topk(min(2, logits.shape[1])).values
        return top_two[:, 0] - top_two[:, -1]

    def prediction_columns(self, classes: list[str]) -> list[str]:
        """Give no class a column, since the label and its confidence say enough."""
        return []

    def predictions_agree(
        self,
        expected: np.ndarray,
        actual: np.ndarray,
        thresholds: list[float] | None,
        target_std: np.ndarray | None,
    ) -> np.ndarray:
        return np.asarray(expected.argmax(axis=1) == actual.argmax(axis=1))

    # Label issues and the report

    def score_label_issues(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Score each other class by its probability minus that of the given class."""
        probabilities = logits.double().softmax(dim=1)
        given_class = labels[:, None]
        margins = probabilities - probabilities.gather(1, given_class)
        return margins.scatter(1, given_class, -2.0)  # below every margin, so the given class is never suggested

    def suggest_label(self, label: Any, class_index: int) -> int:
        return class_index

    def score_mistakes(self, predictions: np.ndarray, targets: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        return confidence

    def describe_secondary_metric(self, scores: Mapping[str, Any], headline_metric: str) -> str:
        if headline_metric != "accuracy":
            return ""
        return f"The balanced accuracy (mean recall per class) is {scores['balanced_accuracy']:.1%}."


MULTICLASS = Multiclass()
