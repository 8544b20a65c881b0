"""Regression: every image has one or more numeric targets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune import metrics
from finetune.tasks.base import Task, Thresholds
from finetune.utils.units import format_number

_STRATUM_COUNT = 5
_AGREEMENT_TOLERANCE = 0.05  # in standard deviations of the target
_COARSEST_STEP = 1e-3  # between neighbouring float32 values of a target without an offset, in standard deviations
_ROUNDING_STEPS = 4  # values that are only this many float64 steps apart, like 0.3 and 0.1 + 0.2, count as equal


class Regression(Task):
    """One output for each target, with plain ridge regression as the linear probe.

    Each metric is a mean over the targets. `mae` and `rmse` are in the targets' own units.
    """

    name = "regression"
    main_metric = "r2"
    balanced_metric = main_metric
    output_noun = "targets"
    export_output_name = "values"
    is_classification = False
    standardizes_targets = True
    logit_rescale = 1.0
    report_sections = ("per_target",)

    # Labels

    def encode(self, labels: Sequence[Any], classes: list[str]) -> np.ndarray:
        return np.array(labels, dtype=np.float64).reshape(len(labels), len(classes))

    def decode(self, label: Any, classes: list[str]) -> tuple[float, ...]:
        # Going through text keeps a float32 0.1 as 0.1.
        return tuple(float(str(value)) for value in label)

    def format_label(self, label: Any, among: np.ndarray | None = None) -> str:
        spreads = np.zeros(len(label)) if among is None else np.ptp(among, axis=0)
        return ", ".join(format_number(value, spread) for value, spread in zip(label, spreads, strict=True))

    def choose_offsets(self, labels: np.ndarray) -> list[float] | None:
        """Take a target's smallest value if float32 is too coarse for its spread, and otherwise 0."""
        smallest = labels.min(axis=0)
        magnitude = np.abs(labels).max(axis=0)
        deviation = (labels - smallest).std(axis=0)
        varies = deviation > _ROUNDING_STEPS * np.spacing(magnitude)
        is_too_coarse = np.spacing(magnitude.astype(np.float32)) > _COARSEST_STEP * deviation
        offsets: list[float] = np.where(varies & is_too_coarse, smallest, 0.0).tolist()
        return offsets if any(offsets) else None

    def subtract_offsets(self, labels: np.ndarray, offsets: list[float] | None) -> np.ndarray:
        if offsets:
            labels = labels - np.array(offsets)
        return labels.astype(np.float32)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Stratify by quantiles of the first target."""
        values = labels[:, 0]
        quantiles = np.arange(1, _STRATUM_COUNT) / _STRATUM_COUNT
        return np.searchsorted(np.quantile(values, quantiles), values)

    # Losses

    def default_loss(self, smoothing: float) -> nn.Module:
        return nn.MSELoss()

    def divergence(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        return functional.mse_loss(student.float(), teacher.float())

    # Metrics

    def rows_from_predictions(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Keep float64, as the values in `scored.csv` include their offsets."""
        return torch.cat([predictions, labels], dim=1)

    def metrics(self, rows: Tensor, thresholds: Thresholds = None) -> dict[str, float]:
        predictions, targets = rows.double().chunk(2, dim=1)
        errors = predictions - targets
        return {
            "r2": float(metrics.r2(predictions, targets).mean()),
            "mae": float(errors.abs().mean()),
            "rmse": float(errors.square().mean(0).sqrt().mean()),
        }

    def format_metrics(self, scores: Mapping[str, Any]) -> str:
        return f"R² {scores['r2']:.3f} (mean absolute error {scores['mae']:.4g})"

    # Predictions

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs.float()

    def predict_label(
        self, activated: list[float], classes: list[str], thresholds: list[float] | None
    ) -> tuple[Any, None]:
        return self.decode(np.array(activated, np.float32), classes), None

    def predictions_agree(
        self,
        expected: np.ndarray,
        actual: np.ndarray,
        thresholds: list[float] | None,
        target_std: np.ndarray | None,
    ) -> np.ndarray:
        assert target_std is not None
        is_close = np.abs(expected - actual) <= _AGREEMENT_TOLERANCE * target_std
        return np.asarray(is_close.all(axis=1))

    # The report

    def score_mistakes(self, predictions: np.ndarray, targets: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        """Measure errors in standard deviations, so that targets of different sizes compare."""
        target_std = targets.std(axis=0).clip(min=1e-12)
        return np.asarray(np.abs(predictions - targets) / target_std)

    def describe_secondary_metric(self, scores: Mapping[str, Any], headline_metric: str) -> str:
        return f"The mean absolute error is {scores['mae']:.4g}."


REGRESSION = Regression()
