"""Writes the page of a comparison, which shows the images on which each run and the first disagree."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from finetune.analysis.comparison.matching import SPLIT_NAMES, SharedImages
from finetune.analysis.comparison.runs import ComparedRun
from finetune.analysis.predictions import Predictions
from finetune.analysis.report import cards
from finetune.analysis.report.rendering import render
from finetune.data.readers.stored_names import images_named
from finetune.utils import files

_MAX_CARDS = 24  # of each kind
_DEFAULT_SIZE = (224, 224)


@dataclass
class _Card:
    """One image, with its label and the two runs' predictions."""

    path: str
    label: str
    baseline: str
    predicted: str
    thumbnail: str | None


@dataclass
class _Disagreement:
    """The images on which one of the two runs did better, or neither did. `cards` holds the clearest of them."""

    winner: str | None
    count: int
    cards: list[_Card]


def write_page(path: Path, runs: Sequence[ComparedRun], shared: SharedImages, result: dict[str, Any]) -> None:
    """Write the page. `result` is that of `judge`."""
    disagreements = [_list_disagreements(runs, shared, number) for number in range(1, len(runs))]
    page = render(
        "comparison.html",
        name=f"Comparison with {runs[0].name}",
        task=runs[0].task,
        split_name=SPLIT_NAMES[shared.split],
        result=result,
        disagreements=disagreements,
        format_setting=format_setting,
    )
    files.write_text(path, page)


def format_setting(value: Any) -> str:
    """Write a setting's value as a flag would give it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _list_disagreements(runs: Sequence[ComparedRun], shared: SharedImages, number: int) -> list[_Disagreement]:
    """Group the images on which run `number` and the first disagree by which of the two did better."""
    baseline = shared.predictions[0]
    other = shared.predictions[number]
    task = baseline.task
    spread = baseline.targets.std(axis=0).clip(min=1e-12)
    disagrees = ~task.predictions_agree(_to_table(baseline), _to_table(other), None, spread)
    gain = _measure_errors(baseline, spread) - _measure_errors(other, spread)
    # A larger gain or loss comes first, and then the more confident pair of predictions.
    order = np.lexsort((-(baseline.confidence + other.confidence), -np.abs(gain)))
    order = order[disagrees[order]]

    disagreements = []
    for winner, is_chosen in ((runs[number].name, gain > 0), (runs[0].name, gain < 0), (None, gain == 0)):
        indices = order[is_chosen[order]]
        shown = _build_cards([runs[0], runs[number]], baseline, other, indices[:_MAX_CARDS].tolist())
        disagreements.append(_Disagreement(winner, len(indices), shown))
    return [disagreement for disagreement in disagreements if disagreement.count]


def _to_table(predictions: Predictions) -> np.ndarray:
    """Return the predicted labels with one column for each class or target."""
    if predictions.task.is_single_label:
        return np.asarray(predictions.predicted[:, None] == np.arange(len(predictions.classes)))
    return predictions.predicted


def _measure_errors(predictions: Predictions, spread: np.ndarray) -> np.ndarray:
    """Count each image's wrong labels, or add up a regression's errors in standard deviations."""
    if predictions.task.is_single_label:
        return (~predictions.is_correct).astype(float)
    errors = np.abs(predictions.predicted - predictions.targets)
    return np.asarray((errors if predictions.task.is_classification else errors / spread).sum(axis=1))


def _build_cards(
    runs: Sequence[ComparedRun], baseline: Predictions, other: Predictions, indices: list[int]
) -> list[_Card]:
    """Make a card, with a thumbnail, for each of these images."""
    task = baseline.task
    # The images are shown at the larger of the two sizes, and from wherever either run still finds them.
    settings = max((run.settings for run in runs), key=lambda settings: math.prod(_read_size(settings)))
    pixel_range = settings.get("data.pixel_range")
    decoding = (_read_size(settings), tuple(pixel_range) if isinstance(pixel_range, list) else None)
    thumbnails: dict[int, str | None] = dict.fromkeys(indices)
    for predictions in (baseline, other):
        missing = [index for index in indices if thumbnails[index] is None]
        paths = [predictions.paths[index] for index in missing]
        thumbnails.update(zip(missing, cards.render_thumbnails(paths, *decoding, images_named), strict=True))

    def format_label(labels: np.ndarray, index: int) -> str:
        return task.format_label(task.decode(labels[index], baseline.classes), baseline.targets)

    return [
        _Card(
            path=baseline.paths[index],
            label=format_label(baseline.targets, index),
            baseline=format_label(baseline.predicted, index),
            predicted=format_label(other.predicted, index),
            thumbnail=thumbnails[index],
        )
        for index in indices
    ]


def _read_size(settings: dict[str, Any]) -> tuple[int, int]:
    size = settings.get("data.image_size")
    return (size[0], size[1]) if isinstance(size, list) else _DEFAULT_SIZE
