"""Fits and calibrates a linear probe on the features that a stock class has."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from finetune import metrics
from finetune.analysis.calibration import best_temperature
from finetune.cache.images import ImageCache
from finetune.config.model import HeadSettings
from finetune.exporting.hub.fit_images import find_fit_images
from finetune.exporting.hub.linear_head import LinearHead
from finetune.exporting.hub.stock import StockModel
from finetune.exporting.run_images import LabelledImages, has_many_lone_classes, is_balanced
from finetune.inference.cached_features import load_features
from finetune.model.head import Head
from finetune.model.linear_probe import ProbeData, fit_probe, predict_out_of_fold, tune_and_predict_out_of_fold
from finetune.model.pooling import OUTPUT, Tap
from finetune.tasks.closed_forms import FeatureReader
from finetune.utils.batching import batched

# These bound the time and the memory, in images.
_MOST_CACHED = 200_000
_MOST_COMPUTED = 20_000
_ENOUGH_HELD_OUT = 5000
_NESTED_UP_TO = 1500
_FOLD_COUNT = 5
_BATCH_SIZE = 16
_SEED = 0


@dataclass(frozen=True)
class HeldOutPair:
    """The outputs of two heads that were not fitted on `images`: on the run's features, and on the stock ones.

    Attributes:
        original_thresholds: The decision thresholds that belong to `original`, if it has any.
    """

    images: LabelledImages
    original: Tensor
    exported: Tensor
    original_thresholds: list[float] | None
    is_out_of_fold: bool


@dataclass(frozen=True)
class _Probe:
    """A fitted head, and calibrated outputs for the images at `held_out` from probes that were not fitted on them."""

    head: Head
    temperature: float
    held_out: np.ndarray
    outputs: Tensor


class Refit:
    """A new linear probe on the images that the run's head was fitted on. Creating one fits it.

    Attributes:
        head: The result.
        fit_images: The images that it was fitted and calibrated on.
        fitted_count: The number of images that it was fitted on.
        is_calibrated: There were images to calibrate on, which neither the backbone nor the probe was fitted on.
    """

    def __init__(self, run: Path, stock: StockModel, columns: slice | None) -> None:
        """`columns` are the stock features among the run's own, which are cached, or None if they are not there."""
        self._run = run
        self._model = stock.model
        self.fit_images = find_fit_images(run, self._model, _MOST_CACHED if columns else _MOST_COMPUTED)
        images = self.fit_images.images
        if columns:
            features, self._readable = self._read_cached_features(columns)
        else:
            features, self._readable = _compute_features(stock, images)
        self._may_cross_validate = self._is_cross_validation_fair()

        width = features(self._readable[:1]).shape[1]
        self._probe = self._fit([self._describe_features(width, columns)], features)
        self.fitted_count = len(self._select(self.fit_images.is_fitted | self.fit_images.is_teacher_labelled))
        self.is_calibrated = len(self._probe.held_out) > 0
        thresholds = self._tune_thresholds(self._probe)
        self.head = LinearHead(self._probe.head, slice(None), self._probe.temperature, thresholds)

    def compare_without_test_images(self) -> HeldOutPair | None:
        """Fit a probe on the run's own features in the same way, and pair the held-out outputs of the two."""
        if not self.is_calibrated:
            return None
        features, _ = self._read_cached_features(slice(None))
        original = self._fit(self._model.fc.taps, features)
        images = self.fit_images.images.select(self._probe.held_out)
        images = replace(images, kind="training" if self._may_cross_validate else "validation")
        thresholds = self._tune_thresholds(original)
        return HeldOutPair(images, original.outputs, self._probe.outputs, thresholds, self._may_cross_validate)

    def _is_cross_validation_fair(self) -> bool:
        """Tell whether a held-out fold would be new to the backbone, and of classes that the other folds have too."""
        is_fitted = self.fit_images.is_fitted
        if not self.fit_images.is_unseen[is_fitted].all():
            return False
        fitted = self.fit_images.images.select(np.flatnonzero(is_fitted))
        return not has_many_lone_classes(self._model, fitted)

    def _read_cached_features(self, columns: slice) -> tuple[FeatureReader, np.ndarray]:
        cached = load_features(self._run, self._model, self.fit_images.images.refs)
        return lambda indices: cached.pooled(indices)[:, columns], cached.readable

    def _describe_features(self, width: int, columns: slice | None) -> Tap:
        """Describe the stock features as a tap whose square root is not taken, as no linear layer could do that."""
        last = self._model.fc.taps[-1]
        if columns and width == last.width:
            return replace(last, non_negative=False)  # the probe then knows which part is the class token
        return Tap(OUTPUT, "vector", "auto", width)

    def _select(self, mask: np.ndarray) -> np.ndarray:
        """Return the indices of the readable images in a mask."""
        return np.asarray(self._readable[mask[self._readable]])

    @torch.no_grad()
    def _fit(self, taps: list[Tap], features: FeatureReader) -> _Probe:
        task = self._model.task
        images = self.fit_images.images
        labels = torch.from_numpy(images.labels)
        fitted = self._select(self.fit_images.is_fitted)
        teacher_labelled = self._select(self.fit_images.is_teacher_labelled)
        data = ProbeData(features, images.labels, images.groups, fitted, is_balanced(self._run), teacher_labelled)
        head = Head(HeadSettings(), taps, len(self._model.classes), standardized=True, task=task).eval()
        if head.scale:
            head.scale.fit(labels[fitted])

        batches = (
            _fit_and_cross_validate(head, data) if self._may_cross_validate else self._fit_and_validate(head, data)
        )
        if not batches:
            return _Probe(head, 1.0, np.empty(0, np.int64), torch.empty(0, head.out_features))
        held_out = np.concatenate([indices for indices, _ in batches])
        outputs = torch.cat([batch_outputs for _, batch_outputs in batches])
        temperature = best_temperature(task, outputs, labels[held_out]) if task.is_classification else 1.0
        return _Probe(head, temperature, held_out, outputs / temperature)

    def _fit_and_validate(self, head: Head, data: ProbeData) -> list[tuple[np.ndarray, Tensor]]:
        """Fit the head, and return outputs for the validation images from before they join the fit, if they do."""
        is_training = self.fit_images.is_training
        training = self._select(is_training)
        validation = self._select(self.fit_images.is_unseen & ~is_training)[:_ENOUGH_HELD_OUT]
        hyperparameters = fit_probe(head, replace(data, indices=training), _SEED, validation_indices=validation)
        batches = [(indices, head(data.features(indices))) for indices in batched(validation)]
        if len(data.indices) > len(training):
            fit_probe(head, data, _SEED, hyperparameters)
        return batches

    def _tune_thresholds(self, probe: _Probe) -> list[float] | None:
        task = self._model.task
        if not task.has_thresholds or not self.is_calibrated:
            return None
        targets = torch.from_numpy(self.fit_images.images.labels[probe.held_out]) > 0.5
        return metrics.best_thresholds(task.activate(probe.outputs), targets)


def _fit_and_cross_validate(head: Head, data: ProbeData) -> list[tuple[np.ndarray, Tensor]]:
    """Fit the head, and return batches of indices with their out-of-fold outputs."""
    if len(data.indices) <= _NESTED_UP_TO:
        hyperparameters, batches = tune_and_predict_out_of_fold(head, data, _SEED, _FOLD_COUNT)
        fit_probe(head, data, _SEED, hyperparameters)
        return batches
    hyperparameters = fit_probe(head, data, _SEED)
    fold_count = max(_FOLD_COUNT, len(data.indices) // _ENOUGH_HELD_OUT)
    return list(predict_out_of_fold(head, data, _SEED, hyperparameters, fold_count=fold_count, enough=_ENOUGH_HELD_OUT))


def _compute_features(stock: StockModel, images: LabelledImages) -> tuple[FeatureReader, np.ndarray]:
    """Run the stock class on the images. Return a reader of its features, and the indices of the readable images."""
    cache = ImageCache(images.refs, stock.size, pixel_range=None, store=None)
    table = None
    for indices, pixels in cache.batches(np.arange(len(images)), _BATCH_SIZE, "Extracting features"):
        features = stock.features(pixels)
        if table is None:
            table = features.new_zeros(len(images), features.shape[1])
        table[indices] = features
    assert table is not None
    return table.__getitem__, cache.readable
