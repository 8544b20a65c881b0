"""Builds the report's image cards: the worst mistakes with their saliency maps, and the likeliest label issues."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from finetune import run_folder
from finetune.analysis.report import pictures
from finetune.analysis.report.predictions import Predictions
from finetune.analysis.saliency import saliency_maps
from finetune.data.decoding import UnreadableError, decode
from finetune.data.refs import ImageRef, content
from finetune.errors import InputError, first_line, join_names
from finetune.model.network import Network
from finetune.utils.console import warn

_MISTAKE_COUNT = 9
_LABEL_ISSUE_COUNT = 12

ImageFinder = Callable[[Iterable[str]], Sequence[ImageRef]]  # turns the paths in a run's CSV files into images


@dataclass
class Card:
    """One image, with its given label and the model's prediction or suggestion.

    Attributes:
        thumbnail: A data URL, or None if the image cannot be read.
        saliency: The same picture with its saliency map, if there is one.
    """

    path: str
    label: str
    predicted: str
    confidence: float | None = None
    thumbnail: str | None = None
    saliency: str | None = None


def build_mistake_cards(predictions: Predictions, network: Network, find_images: ImageFinder) -> list[Card]:
    """Return the cards of the worst mistakes."""
    task = predictions.task
    indices = predictions.find_worst_mistakes(_MISTAKE_COUNT)
    paths = [predictions.paths[index] for index in indices]
    decoded = _decode_images(paths, network, find_images)
    images = {index: pixels for index, pixels in zip(indices, decoded, strict=True) if pixels is not None}
    maps = _explain_mistakes(predictions, network, images)
    all_labels = np.concatenate([predictions.targets, predictions.predicted])

    cards = []
    for index, path in zip(indices, paths, strict=True):
        label = task.decode(predictions.targets[index], predictions.classes)
        predicted = task.decode(predictions.predicted[index], predictions.classes)
        card = Card(path, task.format_label(label, all_labels), task.format_label(predicted, all_labels))
        if task.is_single_label:
            card.confidence = predictions.confidence[index]
        if index in images:
            card.thumbnail = pictures.render_thumbnail(images[index])
        if index in maps:
            card.saliency = pictures.render_thumbnail(images[index], maps[index])
        cards.append(card)
    return cards


def build_label_issue_cards(folder: Path, network: Network, find_images: ImageFinder) -> list[Card]:
    """Return the cards of the first rows of `suspect_labels.csv` whose suggestion beats the given label."""
    task = network.task
    top_rows = islice(run_folder.rows(folder, run_folder.LABEL_ISSUES), _LABEL_ISSUE_COUNT)
    rows = [row for row in top_rows if float(row["score"]) > 0]
    decoded = _decode_images([row["path"] for row in rows], network, find_images)

    cards = []
    for row, pixels in zip(rows, decoded, strict=True):
        label = task.parse_label(row["given_label"])
        suggestion = task.parse_label(row["suggested_label"])
        card = Card(row["path"], task.format_label(label), task.format_label(suggestion))
        if pixels is not None:
            card.thumbnail = pictures.render_thumbnail(pixels)
        cards.append(card)
    return cards


def restore_missing_pictures(cards: list[Card], earlier_report: Path) -> None:
    """Give each card whose image has gone its pictures from the earlier report, which is about to be replaced."""
    incomplete = [card for card in cards if card.thumbnail is None]
    if not incomplete:
        return
    earlier = pictures.read_thumbnails(earlier_report)
    for card in incomplete:
        if card.path in earlier:
            card.thumbnail, card.saliency = earlier[card.path]

    paths = dict.fromkeys(card.path for card in incomplete)
    restored_count = sum(path in earlier for path in paths)
    lost_count = len(paths) - restored_count
    warn(
        f"{len(paths):,} of the report's images have moved or cannot be read: {join_names(paths, 2)}. "
        f"{restored_count:,} keep their pictures from the earlier report, and {lost_count:,} are shown by name."
    )


def _decode_images(paths: list[str], network: Network, find_images: ImageFinder) -> list[Tensor | None]:
    """Decode images at the model's input size, with None for any that cannot be read."""
    architecture = network.architecture
    decoded: list[Tensor | None] = [None] * len(paths)
    with suppress(InputError):  # a shard is gone
        for index, image in enumerate(find_images(paths)):
            with suppress(UnreadableError):
                decoded[index] = decode(content(image), architecture.image_size, architecture.pixel_range)
    return decoded


def _explain_mistakes(predictions: Predictions, network: Network, images: dict[int, Tensor]) -> dict[int, Tensor]:
    """Map the regions that favour each image's prediction over its label. Both dicts are keyed by image index."""
    if not images:
        return {}
    indices = list(images)
    task = predictions.task
    class_count = len(predictions.classes)
    targets = task.to_dense(torch.from_numpy(predictions.targets[indices]), class_count)
    predicted = task.to_dense(torch.from_numpy(predictions.predicted[indices]), class_count)
    output_weights = (predicted - targets).float()
    try:
        maps = saliency_maps(network, torch.stack(list(images.values())), output_weights)
    except Exception as error:  # a custom backbone may raise anything, and the report is useful without the maps
        warn(f"The report has no saliency maps: {first_line(error)}.")
        return {}
    if maps is None:
        return {}
    return dict(zip(indices, maps, strict=True))
