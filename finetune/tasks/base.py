"""The interface that every task implements.

A label has two forms. A *raw* label is what a data source gives: a class name, a tuple of class names, or a tuple of
numbers. *Encoded* labels are an array: class indices, or a float table with one column for each class or target.

The model's *outputs* are logits, or a regression's values. *Activated* outputs are probabilities, or the same values.

A regression's encoded labels are float64, but a model computes in float32. A target whose values float32 cannot tell
apart, such as a timestamp, therefore has an *offset*. The labels in a batch and the model's outputs are relative to it.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from finetune.tasks.closed_forms import ClosedForm, FeatureReader, HeldOutScores, Member, ProbeHyperparameters, Ridge

ReportSection = Literal["per_class", "per_target", "confusion_matrix", "coverage", "calibration"]
Thresholds = Sequence[float] | Tensor | None

_SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


class Task(ABC):
    """One kind of prediction problem. The default methods suit labels that are encoded as a float table.

    Attributes:
        name: The value of `data.task`. The task's module holds its one instance under this name in upper case.
        main_metric: The metric that selects the best model. Higher is better.
        balanced_metric: The metric that replaces the main one when `data.balance` is set.
        output_noun: What the model's outputs are called, in the plural.
        export_output_name: The name of the output in an exported ONNX graph.
        is_classification: The outputs are logits of classes.
        is_single_label: An encoded label is one class index, and not a row with a value for each output.
        has_thresholds: Each output has a decision threshold, which is tuned on validation images.
        standardizes_targets: The head predicts each target in units of its standard deviation.
        supports_top_k: The classes compete, so `predict --top_k` can rank them.
        label_dtype: The dtype of encoded labels in a batch.
        logit_rescale: What a linear probe's outputs are multiplied by before the backbone is fine-tuned under it.
        report_sections: The optional parts of `report.html` that apply to this task.
    """

    name: str
    main_metric: str
    balanced_metric: str
    output_noun: str
    export_output_name = "probabilities"
    is_classification = True
    is_single_label = False
    has_thresholds = False
    standardizes_targets = False
    supports_top_k = False
    label_dtype = torch.float32
    logit_rescale: float
    report_sections: tuple[ReportSection, ...] = ()

    def __reduce__(self) -> str:
        """Pickle by name, so that a copied or unpickled model refers to the same instance."""
        return self.name.upper()

    # Labels

    @abstractmethod
    def encode(self, labels: Sequence[Any], classes: list[str]) -> np.ndarray:
        """Turn raw labels into an array with one row per image."""

    @abstractmethod
    def decode(self, label: Any, classes: list[str]) -> Any:
        """Turn one encoded label back into a raw one."""

    def parse_label(self, text: str) -> Any:
        """Read a raw label from a cell of one of a run's CSV files."""
        return tuple(json.loads(text))

    @abstractmethod
    def format_label(self, label: Any, among: np.ndarray | None = None) -> str:
        """Write one raw label for a person to read, who should be able to tell it from the encoded labels `among`."""

    def choose_offsets(self, labels: np.ndarray) -> list[float] | None:
        """Return the offset of each target, or None if float32 is precise enough for all these encoded labels."""
        return None

    def subtract_offsets(self, labels: np.ndarray, offsets: list[float] | None) -> np.ndarray:
        """Return encoded labels as a model with these offsets is trained on them."""
        return labels

    def to_dense(self, labels: Tensor, class_count: int) -> Tensor:
        """Return encoded labels as a table with one column per output: what perfect activated outputs would be."""
        return labels

    @abstractmethod
    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Return each image's stratum, as an integer, for stratified splits."""

    def names_in(self, label: Any) -> Iterable[str]:
        """Return the class names in one raw label."""
        return ()

    def counts(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        """Count the images that have each class or target."""
        return np.full(class_count, len(labels))

    # Losses

    @abstractmethod
    def default_loss(self, smoothing: float) -> nn.Module:
        """Build the loss that is used unless the config names another."""

    @abstractmethod
    def divergence(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """Return the distillation loss between a student's outputs and a teacher's.

        A loss that uses the temperature is multiplied by its square, so that the gradient's size does not depend on it.
        """

    # Metrics

    def per_image_rows(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return one row per image, with everything that `metrics` needs to know about it."""
        return torch.cat([outputs.float(), labels.float()], dim=1)

    def rows_from_predictions(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Like `per_image_rows`, but from the predictions in `scored.csv`. Only the main metrics need be right."""
        return self.per_image_rows(predictions, labels)

    @abstractmethod
    def metrics(self, rows: Tensor, thresholds: Thresholds = None) -> dict[str, float]:
        """Compute every metric from the result of `per_image_rows`."""

    def weigh_one_image(self, rows: Tensor, metric: str) -> float:
        """Return about how far one more mistake could move a metric. In a mean over classes, the rarest decides."""
        return 0.0

    @abstractmethod
    def format_metrics(self, scores: Mapping[str, Any]) -> str:
        """Summarise the most important metrics in one phrase."""

    # The linear probe

    def fit_closed_form(
        self,
        read_features: FeatureReader,
        targets: Tensor,
        indices: np.ndarray,
        class_count: int,
        balanced: bool,
    ) -> ClosedForm:
        """Fit this task's kind of linear model on the images with these indices."""
        return Ridge(read_features, targets.float(), indices)

    def list_probe_members(self, ranges: list[tuple[int, int]], image_count: int, output_count: int) -> list[Member]:
        """List the linear models to cross-validate. `ranges` are those of all the features, and of the embedding."""
        return [Member(start, stop, shrinkage) for start, stop in ranges for shrinkage in _SHRINKAGES]

    def tune_probe(self, held_out: HeldOutScores, balanced: bool) -> ProbeHyperparameters:
        """Choose the probe's hyperparameters. The default takes the one member with the least squared error."""
        return ProbeHyperparameters.combining({held_out.find_least_squared_error(): 1.0})

    def solve_probe(self, form: ClosedForm, hyperparameters: ProbeHyperparameters) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of the linear layer that gives this task's outputs."""
        weight, bias = form.combine(hyperparameters)
        return weight, bias + form.offsets

    # Predictions

    @abstractmethod
    def activate(self, outputs: Tensor) -> Tensor:
        """Turn the network's outputs into probabilities, or a regression's values."""

    def deactivate(self, activated: Tensor) -> Tensor:
        """Return outputs that `activate` turns into these, up to rounding."""
        return activated

    @abstractmethod
    def predict_label(
        self, activated: list[float], classes: list[str], thresholds: list[float] | None
    ) -> tuple[Any, Any]:
        """Turn one image's activated outputs into a raw label and a confidence, which is None if the task has none."""

    def measure_margins(self, logits: Tensor, thresholds: list[float] | None) -> Tensor:
        """Return how far each image's logits are from giving another label. It is 0 if any change matters."""
        return logits.new_zeros(len(logits))

    def prediction_columns(self, classes: list[str]) -> list[str]:
        """Return the outputs that get a column of their own in the table that `predict` writes."""
        return classes

    @abstractmethod
    def predictions_agree(
        self,
        expected: np.ndarray,
        actual: np.ndarray,
        thresholds: list[float] | None,
        target_std: np.ndarray | None,
    ) -> np.ndarray:
        """Return, for each image, whether two models' activated outputs amount to the same prediction.

        `target_std` holds each target's standard deviation if the task standardises its targets.
        """

    # Label issues and the report

    def score_label_issues(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return, for each image and class, how strongly out-of-fold logits speak for changing that class.

        A score above 0 means that the changed label is more probable than the given one.
        """
        raise NotImplementedError(f"The {self.name} task does not look for label issues.")

    def suggest_label(self, label: Any, class_index: int) -> Any:
        """Return an encoded label with the change that `score_label_issues` scores in that class's column."""
        raise NotImplementedError(f"The {self.name} task does not look for label issues.")

    @abstractmethod
    def score_mistakes(self, predictions: np.ndarray, targets: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        """Return how bad each image's prediction is, if it is wrong. The report shows the worst.

        `predictions` are probabilities if the task has thresholds, and encoded labels otherwise. The result has one
        score per image, or one per image and output.
        """

    def describe_secondary_metric(self, scores: Mapping[str, Any], headline_metric: str) -> str:
        """Return a sentence about a second metric, which the report puts under the headline. It may be empty."""
        return ""
