"""Predictions for held-out images, and what they add to a split's entry in `summary.json`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.analysis.intervals import metric_interval
from finetune.analysis.leaks import ImageList, Leak
from finetune.cache.keys import hex_digest
from finetune.model.network import Network
from finetune.training.evaluation import Predictions, predict_split
from finetune.training.module import TransferLearningModel
from finetune.training.stage_data import StageData


@dataclass(frozen=True)
class HeldOut:
    """A model's outputs for the images of a stage at `indices`, from before it was trained on any of them."""

    stage_data: StageData
    indices: np.ndarray
    outputs: Tensor

    @property
    def predictions(self) -> Predictions:
        return Predictions(self.outputs, self.stage_data.labels(self.indices))

    @property
    def groups(self) -> np.ndarray:
        return np.asarray(self.stage_data.dataset.groups[self.indices])

    def compute_rows(self, network: Network) -> Tensor:
        """Return what the task's metrics need to know about each image."""
        logits = self.outputs / network.architecture.temperature
        return network.task.per_image_rows(logits, self.stage_data.labels(self.indices))

    def without(self, leaks: Sequence[Leak]) -> "HeldOut":
        """Return the same predictions without the images that leaked."""
        is_kept = np.ones(len(self.indices), dtype=bool)
        is_kept[[leak.position for leak in leaks]] = False
        return HeldOut(self.stage_data, self.indices[is_kept], self.outputs[torch.from_numpy(is_kept)])


def predict_held_out(model: TransferLearningModel, stage_data: StageData | None, split: str) -> HeldOut | None:
    """Predict a split that the Trainer has just scored. It is None if only some batches were, or none."""
    scored_count = model.scores.get(split, {}).get("images")
    if stage_data is None or scored_count != len(stage_data.dataset.indices(split)):
        return None
    predictions = predict_split(model.trainer, model, stage_data, split)
    return HeldOut(stage_data, stage_data.dataset.indices(split), predictions.outputs) if predictions else None


def describe_uncertainty(network: Network, metric: str, held_out: HeldOut, out_of_fold: bool = False) -> dict[str, Any]:
    """Give the metric's 95% interval, and the number of groups that it rests on."""
    interval = metric_interval(network.task, metric, held_out.compute_rows(network), held_out.groups, out_of_fold)
    return {"interval": interval and list(interval), "groups": len(np.unique(held_out.groups))}


def describe_leaks(network: Network, metric: str, held_out: HeldOut, leaks: Sequence[Leak]) -> dict[str, Any]:
    """Count the leaks, and score the other images alone."""
    if not leaks:
        return {}
    rest = held_out.without(leaks)
    scores = None
    if len(rest.indices):
        metrics = network.task.metrics(rest.compute_rows(network), network.architecture.thresholds)
        scores = {"images": len(rest.indices), **metrics, **describe_uncertainty(network, metric, rest)}
    return {"leaked": len(leaks), "leaks": dict(Counter(leak.kind for leak in leaks)), "without_leaks": scores}


def list_for_leaks(stage_data: StageData, indices: np.ndarray) -> ImageList:
    """Gather what the search for leaks compares of these images."""
    dataset = stage_data.dataset
    assert stage_data.descriptors is not None
    return ImageList(
        paths=[str(dataset.images[index]) for index in indices],
        digests=[hex_digest(key) for key in stage_data.images.keys[indices]],
        group_names=[dataset.named_groups[index] for index in indices],
        descriptors=stage_data.descriptors.only(indices),
        described=np.arange(len(indices)),
    )
