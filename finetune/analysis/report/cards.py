"""Builds the report's image cards: the worst mistakes with their saliency maps, label issues, and leaks."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from finetune import run_folder
from finetune.analysis.predictions import Predictions
from finetune.analysis.report import pictures
from finetune.analysis.saliency import saliency_maps
from finetune.data.decoding import PixelRange, Size, UnreadableError, decode
from finetune.data.refs import ImageRef, content
from finetune.errors import InputError, first_line, join_names
from finetune.model.network import Network
from finetune.utils.console import warn

_MISTAKE_COUNT = 9
_LABEL_ISSUE_COUNT = 12
_LEAK_COUNT = 9
_LEAK_ORDER = ("near-duplicate", "group", "copy")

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


@dataclass
class LeakCard:
    """A held-out image beside the training image that it is related to."""

    path: str
    kind: str
    training_path: str
    thumbnail: str | None
    training_thumbnail: str | None


def build_mistake_cards(predictions: Predictions, network: Network, find_images: ImageFinder) -> list[Card]:
    """Return the cards of the worst mistakes."""
    task = predictions.task
    indices = predictions.find_worst_mistakes(_MISTAKE_COUNT)
    paths = [predictions.paths[index] for index in indices]
    decoded = _decode_images(paths, *_get_decoding(network), find_images)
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
    thumbnails = render_thumbnails([row["path"] for row in rows], *_get_decoding(network), find_images)

    cards = []
    for row, thumbnail in zip(rows, thumbnails, strict=True):
        label = task.parse_label(row["given_label"])
        suggestion = task.parse_label(row["suggested_label"])
        cards.append(Card(row["path"], task.format_label(label), task.format_label(suggestion), thumbnail=thumbnail))
    return cards


def build_leak_cards(folder: Path, network: Network, find_images: ImageFinder) -> list[LeakCard]:
    """Return the cards of some rows of `leaks.csv`. Copies come last, since they need no second look."""
    rows = sorted(run_folder.rows(folder, run_folder.LEAKS), key=lambda row: _LEAK_ORDER.index(row["kind"]))
    rows = rows[:_LEAK_COUNT]
    held_out = render_thumbnails([row["path"] for row in rows], *_get_decoding(network), find_images)
    training = render_thumbnails([row["training_path"] for row in rows], *_get_decoding(network), find_images)
    return [
        LeakCard(row["path"], row["kind"], row["training_path"], thumbnail, training_thumbnail)
        for row, thumbnail, training_thumbnail in zip(rows, held_out, training, strict=True)
    ]


def render_thumbnails(
    paths: list[str], size: Size | None, pixel_range: PixelRange | None, find_images: ImageFinder
) -> list[str | None]:
    """Return a data URL of each image, or None if the image cannot be read."""
    decoded = _decode_images(paths, size, pixel_range, find_images)
    return [None if pixels is None else pictures.render_thumbnail(pixels) for pixels in decoded]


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


def _get_decoding(network: Network) -> tuple[Size | None, PixelRange | None]:
    """Cards show an image as the model sees it."""
    return network.architecture.image_size, network.architecture.pixel_range


def _decode_images(
    paths: list[str], size: Size | None, pixel_range: PixelRange | None, find_images: ImageFinder
) -> list[Tensor | None]:
    """Decode images at one size, with None for any that cannot be read."""
    decoded: list[Tensor | None] = [None] * len(paths)
    with suppress(InputError):  # a shard is gone
        for index, image in enumerate(find_images(paths)):
            with suppress(UnreadableError):
                decoded[index] = decode(content(image), size, pixel_range)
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
