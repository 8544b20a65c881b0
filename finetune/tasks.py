"""What differs between multi-class, multi-label and regression: labels, the loss, the metrics, and the answers.

As read, a label is a class name, a tuple of class names, or a tuple of numbers. Encoded, labels are class numbers, or
a float table with a column for each class or target.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune import metrics

_REGRESSION_STRATA = 5


class Task(ABC):
    name: str
    main_metric: str  # higher is better
    balanced_metric: str  # takes the main metric's place when `data.balance` is set
    output_noun: str  # what the model's outputs are called, in the plural
    is_classification = True
    is_single_label = False  # a label is one class number, and not a row with a value for each output
    has_thresholds = False  # each output has a decision threshold, which is tuned on validation images
    label_dtype = torch.float32
    logit_rescale: float  # what a solved head's outputs are multiplied by before a backbone trains under it

    def __reduce__(self) -> str:
        """There is one of each, also in a copied or pickled model."""
        return self.name.upper()

    @abstractmethod
    def encode(self, labels: Sequence[Any], classes: list[str]) -> np.ndarray: ...

    @abstractmethod
    def decode(self, label: Any, classes: list[str]) -> Any:
        """One encoded label as it was read."""

    @abstractmethod
    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A number for each image, of which every split should get its share."""

    def names_in(self, label: Any) -> Iterable[str]:
        """The classes that one label, as read, names."""
        return ()

    def counts(self, labels: np.ndarray, classes: int) -> np.ndarray:
        """How many images there are of each class, or with each target."""
        return np.full(classes, len(labels))

    @abstractmethod
    def default_loss(self, smoothing: float) -> nn.Module: ...

    @abstractmethod
    def divergence(self, own: Tensor, taught: Tensor, temperature: float) -> Tensor:
        """From a teacher's outputs. The temperature's square keeps the gradient's size the same at any."""

    @abstractmethod
    def activate(self, outputs: Tensor) -> Tensor:
        """The network's outputs as probabilities, or as values."""

    @abstractmethod
    def predict_label(
        self, answers: list[float], classes: list[str], thresholds: list[float] | None
    ) -> tuple[Any, Any]:
        """One image's answers as a label, with the confidence in it where there is one."""

    def interval(self, outcomes: Tensor, metric: str | None = None) -> tuple[float, float]:
        """The 95% interval of the main metric, or of another."""
        if (metric or self.main_metric) == "accuracy":
            return metrics.wilson_interval(self.metrics(outcomes)["accuracy"], len(outcomes))
        return metrics.bootstrap_interval(outcomes, lambda rows: self.metrics(rows)[metric or self.main_metric])

    def per_image_rows(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """A row for each image, with all that `metrics` needs to know of it."""
        return torch.cat([outputs.float(), labels.float()], dim=1)

    @abstractmethod
    def metrics(self, outcomes: Tensor, thresholds: Sequence[float] | Tensor | None = None) -> dict[str, float]: ...

    @abstractmethod
    def format_metrics(self, scores: Mapping[str, Any]) -> str:
        """The figures that matter most, in words."""


class Multiclass(Task):
    """`accuracy` is the share of images that are right; `balanced_accuracy` is the mean of that share over the classes
    that are present. `log_loss` is the plain cross-entropy, whatever loss was trained on."""

    name, main_metric, label_dtype, logit_rescale = "multiclass", "accuracy", torch.int64, 0.1
    balanced_metric = "balanced_accuracy"
    output_noun = "classes"
    is_single_label = True

    def encode(self, labels: Sequence[Any], classes: list[str]) -> np.ndarray:
        number = {name: at for at, name in enumerate(classes)}
        return np.fromiter(map(number.__getitem__, labels), np.int64, len(labels))

    def decode(self, label: Any, classes: list[str]) -> str:
        return classes[label]

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def names_in(self, label: Any) -> Iterable[str]:
        return (label,)

    def counts(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(labels, minlength=classes)

    def default_loss(self, smoothing: float) -> nn.Module:
        return nn.CrossEntropyLoss(label_smoothing=smoothing)

    def divergence(self, own: Tensor, taught: Tensor, temperature: float) -> Tensor:
        own, taught = ((each.float() / temperature).log_softmax(dim=1) for each in (own, taught))
        return functional.kl_div(own, taught, reduction="batchmean", log_target=True) * temperature**2

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs.float().softmax(dim=1)

    def predict_label(
        self, answers: list[float], classes: list[str], thresholds: list[float] | None
    ) -> tuple[str, float]:
        return classes[answers.index(best := max(answers))], best

    def per_image_rows(self, outputs: Tensor, labels: Tensor) -> Tensor:
        columns = [labels, outputs.argmax(dim=1) == labels]
        columns.append(functional.cross_entropy(outputs.float(), labels, reduction="none"))
        if outputs.shape[1] > 5:
            columns.append((outputs.topk(5).indices == labels[:, None]).any(dim=1))
        return torch.stack([column.float() for column in columns], dim=1)

    def metrics(self, outcomes: Tensor, thresholds: Sequence[float] | Tensor | None = None) -> dict[str, float]:
        labels, right, losses, *top_five = outcomes.double().unbind(dim=1)
        seen = labels.long().bincount()
        return {
            "accuracy": int(right.sum()) / len(right),
            "balanced_accuracy": float((labels.long().bincount(right) / seen)[seen > 0].mean()),
            "log_loss": float(losses.mean()),
            **({"top5_accuracy": float(top_five[0].mean())} if top_five else {}),
        }

    def format_metrics(self, scores: Mapping[str, Any]) -> str:
        return f"accuracy {scores['accuracy']:.1%} (balanced {scores['balanced_accuracy']:.1%})"


class _SmoothedBinaryLoss(nn.BCEWithLogitsLoss):
    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        # Towards an even share of one label, as for multi-class. Towards a half would drown the rare labels.
        return super().forward(input, target * (1 - self.smoothing) + self.smoothing / max(2, target.shape[1]))


class Multilabel(Task):
    """`mean_average_precision` and `macro_f1` are means over the labels that some image has. `accuracy` is the share of
    images with every label right."""

    name, main_metric, logit_rescale = "multilabel", "mean_average_precision", 0.3
    balanced_metric = main_metric
    output_noun = "labels"
    has_thresholds = True

    def encode(self, labels: Sequence[Any], classes: list[str]) -> np.ndarray:
        number, table = {name: at for at, name in enumerate(classes)}, np.zeros((len(labels), len(classes)), np.float32)
        rows = [at for at, label in enumerate(labels) for _ in label]
        table[rows, [number[name] for label in labels for name in label]] = 1
        return table

    def decode(self, label: Any, classes: list[str]) -> tuple[str, ...]:
        return tuple(classes[at] for at in np.flatnonzero(label))

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Each image's rarest label. Images with none are a stratum of their own."""
        order = labels.sum(axis=0).argsort(kind="stable")
        return np.where(labels.any(axis=1), order[labels.astype(bool)[:, order].argmax(axis=1)], labels.shape[1])

    def names_in(self, label: Any) -> Iterable[str]:
        return tuple(label)

    def counts(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return np.asarray(np.count_nonzero(labels, axis=0))

    def default_loss(self, smoothing: float) -> nn.Module:
        return _SmoothedBinaryLoss(smoothing)

    def divergence(self, own: Tensor, taught: Tensor, temperature: float) -> Tensor:
        own, taught = own.float() / temperature, taught.float() / temperature
        loss, least = (functional.binary_cross_entropy_with_logits(each, taught.sigmoid()) for each in (own, taught))
        return (loss - least) * temperature**2

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs.float().sigmoid()

    def predict_label(
        self, answers: list[float], classes: list[str], thresholds: list[float] | None
    ) -> tuple[Any, float]:
        """Its confidence is that of its least sure yes or no."""
        chosen = np.array(answers) >= (thresholds or 0.5)
        return self.decode(chosen, classes), float(np.where(chosen, answers, 1 - np.array(answers)).min())

    def metrics(self, outcomes: Tensor, thresholds: Sequence[float] | Tensor | None = None) -> dict[str, float]:
        logits, labels = outcomes.chunk(2, dim=1)
        chosen, truth = logits.sigmoid() >= torch.as_tensor(0.5 if thresholds is None else thresholds), labels > 0.5
        present = truth.any(dim=0).nonzero()[:, 0].tolist()
        precisions = [metrics.average_precision(logits[:, at], truth[:, at]) for at in present]
        return {
            "mean_average_precision": sum(precisions) / max(len(present), 1),
            "macro_f1": float(metrics.f1(chosen, truth)[present].sum()) / max(len(present), 1),
            "micro_f1": float(metrics.f1(chosen.flatten(), truth.flatten())),
            "accuracy": float((chosen == truth).all(dim=1).double().mean()),
            "log_loss": float(functional.binary_cross_entropy_with_logits(logits, labels)),
        }

    def format_metrics(self, scores: Mapping[str, Any]) -> str:
        return f"mean average precision {scores['mean_average_precision']:.3f} (macro F1 {scores['macro_f1']:.3f})"


class Regression(Task):
    """Each metric is a mean over the targets. `mae` and `rmse` are in the targets' own units."""

    name, main_metric, logit_rescale = "regression", "r2", 1.0
    balanced_metric = main_metric
    output_noun = "targets"
    is_classification = False

    def encode(self, labels: Sequence[Any], classes: list[str]) -> np.ndarray:
        return np.array(labels, dtype=np.float32).reshape(len(labels), len(classes))

    def decode(self, label: Any, classes: list[str]) -> tuple[float, ...]:
        return tuple(float(str(each)) for each in label)  # by way of text, so that a float32 0.1 stays 0.1

    def strata(self, labels: np.ndarray) -> np.ndarray:
        edges = np.quantile(labels[:, 0], np.arange(1, _REGRESSION_STRATA) / _REGRESSION_STRATA)
        return np.searchsorted(edges, labels[:, 0])

    def default_loss(self, smoothing: float) -> nn.Module:
        return nn.MSELoss()

    def divergence(self, own: Tensor, taught: Tensor, temperature: float) -> Tensor:
        return functional.mse_loss(own.float(), taught.float())

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs.float()

    def predict_label(
        self, answers: list[float], classes: list[str], thresholds: list[float] | None
    ) -> tuple[Any, None]:
        return self.decode(np.array(answers, np.float32), classes), None

    def metrics(self, outcomes: Tensor, thresholds: Sequence[float] | Tensor | None = None) -> dict[str, float]:
        predicted, truth = outcomes.double().chunk(2, dim=1)
        return {
            "r2": float(metrics.r2(predicted, truth).mean()),
            "mae": float((predicted - truth).abs().mean()),
            "rmse": float((predicted - truth).square().mean(0).sqrt().mean()),
        }

    def format_metrics(self, scores: Mapping[str, Any]) -> str:
        return f"R² {scores['r2']:.3f} (mean absolute error {scores['mae']:.4g})"


MULTICLASS, MULTILABEL, REGRESSION = Multiclass(), Multilabel(), Regression()
TASKS: dict[str, Task] = {task.name: task for task in (MULTICLASS, MULTILABEL, REGRESSION)}


class Classes(list[str]):
    """Class names that know their task, so that `classes=data.classes` tells a model all that it needs."""

    task = MULTICLASS.name
