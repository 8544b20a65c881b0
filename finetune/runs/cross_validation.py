"""Scoring a linear probe out of fold, on every image that it is fitted on. The features are cached, so that is cheap.

Hyperparameters flatter the images that they were chosen on, by about a point of accuracy with 300 images. So on a small
data set each fold gets its own, chosen on the other folds. On a larger one the effect is too small to be worth the
memory, and the run's own are used. `benchmarks/trust.py bias` measures both cases.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.analysis.intervals import difference_interval
from finetune.data.splits import count_images_of_lone_classes
from finetune.model import linear_probe
from finetune.model.linear_probe import ProbeData, ProbeHyperparameters
from finetune.runs.finalize import tune_thresholds
from finetune.runs.held_out import HeldOut, describe_uncertainty
from finetune.runs.model_selection import Candidate, has_held_out_fraction
from finetune.runs.stored_images import Decoding, describe_inherited_leak
from finetune.training import evaluation
from finetune.training.datamodule import ImageDataModule
from finetune.training.module import TransferLearningModel
from finetune.utils import distributed
from finetune.utils.console import note

_FOLD_COUNT = 5
# With few images the result depends much on how the folds fall. More folds steady it, and are cheap there.
_FEW_IMAGES = 600
_IMAGES_TIMES_FOLDS = 9000  # bounds the time
_SMALLEST_FOLD = 10  # images
_NESTED_UP_TO = 1500  # images; with at most this many, each fold gets its own hyperparameters
# Past either of these, no further fold is scored. The interval is narrow by then, and the outputs are held in memory.
_ENOUGH_IMAGES = 100_000
_ENOUGH_OUTPUTS = 2**26
_CURVE_QUARTERS = (1, 2)  # the learning curve's probes are fitted on this many quarters of the images
_ENOUGH_FOR_A_CURVE = 2000  # held-out images


class CrossValidation:
    """Cross-validates a run's linear probe on the training images and any held-out fraction, with groups kept whole.

    `hyperparameters` are the initial probe's, until `predict` has chosen them again on all the folds.
    """

    def __init__(
        self, model: TransferLearningModel, data: ImageDataModule, hyperparameters: ProbeHyperparameters, folder: Path
    ) -> None:
        self.model = model
        self.data = data
        self.folder = folder
        self.hyperparameters = hyperparameters
        dataset = data.fit_data.dataset
        self.indices = dataset.train if data.sources.has("val") else np.union1d(dataset.train, dataset.val)
        group_count = len(np.unique(dataset.groups[self.indices]))
        self.fold_count = min(choose_fold_count(len(self.indices)), group_count)

    def predict(self) -> HeldOut | None:
        """Return the out-of-fold outputs, or None if cross-validation is impossible or would mislead."""
        obstacle = distributed.on_rank_zero(self._find_obstacle)
        if obstacle:
            note(f"The linear probe is not cross-validated, as {obstacle}.")
            return None
        if len(self.indices) > _NESTED_UP_TO:
            enough = min(_ENOUGH_IMAGES, _ENOUGH_OUTPUTS // len(self.model.classes))
            return self._predict(fitted_quarters=4, enough=enough)
        arguments = (self.model.fc, self._gather_probe_data(), self.data.split_seed, self.fold_count)
        self.hyperparameters, batches = distributed.on_rank_zero(
            lambda: linear_probe.tune_and_predict_out_of_fold(*arguments)
        )
        return HeldOut(self.data.fit_data, *_join_in_order(batches))

    def describe(self, out_of_fold: HeldOut, metric: str, saved: Candidate) -> dict[str, Any]:
        """Make the `cv` entry of `summary.json` from the result of `predict`, once the model is calibrated."""
        model = self.model
        scores = evaluation.score(model, out_of_fold.predictions, model.metrics)
        if model.task.has_thresholds:
            scores |= tune_thresholds(model, out_of_fold.predictions, out_of_fold.groups)[1]
        method = f"each scored by a linear probe that was not fitted on it, in {self.fold_count} folds"
        lone_count = self._count_images_of_lone_classes()
        if lone_count:
            method += f" (for {lone_count:,}, that probe had no other image of the class)"
        if not saved.is_linear_probe:
            method += f", while the saved model is {saved.description}, which validated better than such a probe"
        return {
            "images": scores["images"],
            "method": method,
            **scores,
            "joined": model.history.saw_validation or not has_held_out_fraction(self.data),
            "folds": self.fold_count,
            "kind": "saved_probe" if saved.is_linear_probe else "initial_probe",
            **describe_uncertainty(model, metric, out_of_fold, out_of_fold=True),
        }

    def measure_learning_curve(self, full: HeldOut, metric: str) -> list[dict[str, Any]]:
        """Score probes that are fitted on a part of the other folds. `full` is the result of `predict`.

        Each point has the interval of what fitting on all the images gains over it.
        """
        task = self.model.task
        points = []
        for quarters in _CURVE_QUARTERS:
            part = self._predict(quarters, min(_ENOUGH_FOR_A_CURVE, len(full.indices)))
            rows = part.compute_rows(self.model)
            full_rows = full.compute_rows(self.model)[np.searchsorted(full.indices, part.indices)]
            gain = difference_interval(task, metric, rows, full_rows, part.groups, out_of_fold=True)
            points.append({"fraction": quarters / 4, metric: task.metrics(rows)[metric], "gain": gain and list(gain)})
        return [*points, {"fraction": 1.0, metric: task.metrics(full_rows)[metric]}]

    def _find_obstacle(self) -> str | None:
        """Return a clause that says why the probe cannot be cross-validated, or None if it can."""
        if self.fold_count < 2:
            return "all the images are in one group"
        if self._count_images_of_lone_classes() > linear_probe.MOST_LONE * len(self.indices):
            return "many classes have only one image, or one group of related images"
        splits = ("train",) if self.data.sources.has("val") else ("train", "val")
        decoding = Decoding.of_model(self.model.architecture, self.model.settings)
        return describe_inherited_leak(self.folder, splits, decoding)

    def _count_images_of_lone_classes(self) -> int:
        """Count the images whose class is a single group. The probe that scores them has never seen that class."""
        dataset = self.data.fit_data.dataset
        if not dataset.task.is_single_label:
            return 0
        return count_images_of_lone_classes(dataset.labels[self.indices], dataset.groups[self.indices])

    def _gather_probe_data(self) -> ProbeData:
        return self.data.fit_data.probe_data(self.indices, balanced=self.data.settings.balance != "none")

    def _predict(self, fitted_quarters: int, enough: int) -> HeldOut:
        """Predict fold by fold until `enough` images are scored, fitting on that many quarters of the other folds."""
        probe_data = self._gather_probe_data()

        def predict() -> tuple[np.ndarray, Tensor]:
            batches = linear_probe.predict_out_of_fold(
                self.model.fc,
                probe_data,
                self.data.split_seed,
                self.hyperparameters,
                fold_count=self.fold_count,
                fitted_quarters=fitted_quarters,
                enough=enough,
            )
            return _join_in_order(batches)

        return HeldOut(self.data.fit_data, *distributed.on_rank_zero(predict))


def choose_fold_count(image_count: int) -> int:
    """Return the number of folds: five, or more for a small data set."""
    if image_count > _FEW_IMAGES:
        return _FOLD_COUNT
    return max(_FOLD_COUNT, min(_IMAGES_TIMES_FOLDS // image_count, image_count // _SMALLEST_FOLD))


def _join_in_order(batches: Iterable[tuple[np.ndarray, Tensor]]) -> tuple[np.ndarray, Tensor]:
    """Concatenate batches of indices and their outputs, sorted by index."""
    index_batches, output_batches = zip(*batches, strict=True)
    indices = np.concatenate(index_batches)
    order = indices.argsort()
    return indices[order], torch.cat(output_batches)[order]
