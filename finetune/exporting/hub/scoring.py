"""Scores an exported folder, and compares it with the run's model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.errors import InputError
from finetune.exporting.accuracy import (
    AccuracyChange,
    choose_fair_thresholds,
    find_agreements,
    find_metric,
    measure_changes,
)
from finetune.exporting.hub.check import run_on_images
from finetune.exporting.hub.plain_decoding import PlainDecoder
from finetune.exporting.hub.refit import HeldOutPair
from finetune.exporting.hub.stock import LoadedFolder
from finetune.exporting.run_images import LabelledImages
from finetune.exporting.running import predict_readable
from finetune.inference.cached_features import load_features
from finetune.inference.classifier import Classifier
from finetune.tasks.multilabel import DEFAULT_THRESHOLD
from finetune.utils.batching import batched


@dataclass(frozen=True)
class Scores:
    """What an export scores.

    Attributes:
        changes: The run's metric before and after, and then a multi-label model's macro F1.
        metrics: The export's metrics by name.
        kind: What was scored: "test", "validation" or "training" images.
        is_estimate: The scores are those of probes that left these images out, and not of the folder itself.
    """

    changes: list[AccuracyChange]
    metrics: dict[str, float]
    kind: str
    is_estimate: bool


@torch.no_grad()
def score_folder(
    run: Path, model: Classifier, images: LabelledImages, loaded: LoadedFolder, decoder: PlainDecoder
) -> HeldOutPair:
    """Predict held-out images with the run's model, as the run itself did, and with the other library."""
    readable, exported = run_on_images(loaded, decoder, images.refs)
    if not len(readable):
        raise InputError(f"None of the {images.kind} images of {run} can be decoded any more. Restore them.")
    images = images.select(readable)
    features = load_features(run, model, images.refs, exact=True)
    original = torch.cat([model.fc(features.pooled(indices)) for indices in batched(np.arange(len(images)))])
    original /= model.architecture.temperature
    return HeldOutPair(images, original, exported, model.architecture.thresholds, is_out_of_fold=False)


def summarise(
    run: Path, model: Classifier, pair: HeldOutPair, thresholds: list[float] | None, is_estimate: bool
) -> Scores:
    """Compute the metrics from the outputs. `thresholds` are the export's."""
    task = model.task
    metric = find_metric(run, model)
    outputs = (pair.original, pair.exported)
    both_thresholds = (
        choose_fair_thresholds(pair.images, pair.original, pair.original_thresholds),
        choose_fair_thresholds(pair.images, pair.exported, thresholds),
    )
    changes = measure_changes(model, metric, pair.images, outputs, both_thresholds, pair.is_out_of_fold)
    metrics = task.metrics(task.per_image_rows(pair.exported, torch.from_numpy(pair.images.labels)), thresholds)
    if thresholds and pair.images.may_have_tuned_model:
        # The thresholds may have been tuned on these images, which flatters the metrics that depend on them.
        metrics = {name: metrics[name] for name in (metric, "log_loss")}
    return Scores(changes, metrics, pair.images.kind, is_estimate)


def count_agreements(
    model: Classifier, sources: list[Any], loaded: LoadedFolder, decoder: PlainDecoder, thresholds: list[float] | None
) -> tuple[int, int]:
    """Return on how many unlabelled images the folder predicts what `predict` does, and how many were readable."""
    readable, outputs = run_on_images(loaded, decoder, sources)
    _, expected = predict_readable(model, [sources[index] for index in readable])
    actual: Tensor = model.task.activate(outputs)
    if model.task.has_thresholds:
        # Each model decides by its own thresholds, so the export's probabilities are shifted to suit the run's.
        own_thresholds = torch.tensor(model.architecture.thresholds or DEFAULT_THRESHOLD)
        actual = actual - torch.tensor(thresholds or DEFAULT_THRESHOLD) + own_thresholds
    return int(find_agreements(model, expected, actual.numpy()).sum()), len(readable)
