"""The files by which a run's model is judged: lists of images, predictions, label issues and leaks."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from finetune import run_folder
from finetune.analysis.label_issues import find_label_issues
from finetune.analysis.leaks import Leak
from finetune.cache.keys import as_ids, hex_digest
from finetune.config.model import HeadSettings
from finetune.data.augment import mix
from finetune.data.dataset import ImageDataset
from finetune.data.preprocessing import resize
from finetune.data.readers.stored_names import images_named
from finetune.data.refs import ImageRef
from finetune.data.sources import SPLITS
from finetune.model import linear_probe
from finetune.model.head import Head
from finetune.model.network import Network
from finetune.run_folder import label_text
from finetune.runs.held_out import HeldOut
from finetune.training.datamodule import ImageDataModule
from finetune.training.stage_data import StageData
from finetune.utils import distributed, files
from finetune.utils.console import note

_BATCH_IMAGES_SHOWN = 16
_BATCH_PICTURE_WIDTH = 984
_BATCH_PADDING = 4


class ImageRow(NamedTuple):
    """One row of `images.csv`."""

    path: str
    label: str
    split: str
    digest: str
    group: str  # the same for related images
    group_name: str  # the cell in `data.table.group`


class ScoredRow(NamedTuple):
    """One row of `scored.csv` or `out_of_fold.csv`. `mistakes.csv` has the same columns but the last."""

    path: str
    split: str
    label: str
    predicted: str
    confidence: float | None
    probabilities: str


def list_image_rows(stage_data: StageData, splits: Sequence[str] = SPLITS) -> Iterator[ImageRow]:
    dataset = stage_data.dataset
    for split in splits:
        for index in dataset.indices(split):
            digest = hex_digest(stage_data.images.keys[index])
            label = _format_label(dataset, index)
            group = f"{dataset.groups[index]:016x}"
            yield ImageRow(str(dataset.images[index]), label, split, digest, group, dataset.named_groups[index])


def write_image_lists(folder: Path, stages: Sequence[StageData]) -> dict[str, int]:
    """Record which image went into which split, and what was skipped. Return a count for each reason to skip."""
    rows = (row for stage_data in stages for row in list_image_rows(stage_data, (*SPLITS, "unlabelled")))
    files.write_csv(folder / run_folder.IMAGES, ImageRow._fields, rows)

    skipped = []
    for stage_data in stages:
        for reason, entries in stage_data.dataset.skipped.items():
            skipped += [(name, reason, detail) for name, detail in entries]
    if skipped:
        files.write_csv(folder / run_folder.SKIPPED, ["path", "reason", "detail"], skipped)
    return dict(Counter(reason for _, reason, _ in skipped))


def write_label_issues(folder: Path, data: ImageDataModule, known: Sequence[HeldOut] = ()) -> None:
    """Rank the labels by how strongly a linear probe that has not seen them disagrees, with all classes as probable.

    `known` holds the predictions of the run's own probe, which are used if they cover every image. Otherwise a probe is
    fitted on the backbone as it is, so that must come before the backbone has learnt the labels by heart.
    """
    dataset = data.fit_data.dataset
    if not dataset.task.is_classification:
        return
    if distributed.on_rank_zero(lambda: run_folder.has_edited_label_issues(folder)):
        note(f"{run_folder.LABEL_ISSUES} has been edited, so it is left as it is.")
        return
    out_of_fold: Iterable[tuple[np.ndarray, Tensor]]
    if sum(len(part.indices) for part in known) == len(dataset.train) + len(dataset.val):
        log_priors = torch.zeros(())
        if dataset.task.is_single_label and data.settings.balance == "none":
            log_priors = torch.from_numpy(dataset.counts(known[0].indices)).clamp(min=1).log()
        out_of_fold = [(part.indices, part.outputs - log_priors) for part in known]
    else:
        out_of_fold = _predict_with_new_probe(data)

    def write() -> None:
        issues = find_label_issues(dataset.task, dataset.classes, dataset.labels, out_of_fold)
        rows = (
            (str(dataset.images[index]), _format_label(dataset, index), label_text(suggestion), round(score, 6))
            for index, suggestion, score in issues
        )
        files.write_csv(folder / run_folder.LABEL_ISSUES, run_folder.LABEL_ISSUE_COLUMNS, rows)

    distributed.on_rank_zero(write)


def _predict_with_new_probe(data: ImageDataModule) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Every rank computes its share of the features now. The probes are fitted only when the result is iterated."""
    dataset = data.fit_data.dataset
    cache = data.fit_data.feature_cache
    features = cache.extract_features().of_every_depth()
    fitted_on = dataset.train
    only_judged = dataset.val  # a separate val is never trained on, here as elsewhere
    if not data.sources.has("val"):
        fitted_on = np.union1d(dataset.train, dataset.val)
        only_judged = dataset.val[:0]
    with torch.random.fork_rng(devices=[]):
        probe = Head(HeadSettings(), cache.taps, len(dataset.classes), True, dataset.task)
    probe_data = linear_probe.ProbeData(features.pooled, dataset.labels, dataset.groups, fitted_on, balanced=True)
    return linear_probe.predict_out_of_fold(probe, probe_data, data.split_seed, extra_indices=only_judged)


def copy_label_issues(folder: Path, earlier: Path) -> None:
    """A run that goes on in a new folder no longer has the untouched backbone to find them with."""
    if (earlier / run_folder.LABEL_ISSUES).is_file() and not (folder / run_folder.LABEL_ISSUES).exists():
        files.copy(earlier / run_folder.LABEL_ISSUES, folder / run_folder.LABEL_ISSUES)


def draw_training_batch(data: ImageDataModule) -> Image.Image:
    """Draw a grid of training images as the model sees them in the first epoch."""
    stage_data = data.fit_data
    order = np.random.default_rng(data.split_seed).permutation(stage_data.dataset.all_training)
    chosen = order[:_BATCH_IMAGES_SHOWN]
    draws = data.fit_plan.augmenter.draws(as_ids(stage_data.images.keys[chosen]), 0)
    images = data.fit_plan.augmenter(stage_data.images.pixels(chosen), draws, data.fit_plan.epochs.epoch(0).image_size)
    settings = data.settings
    if settings.mixes_images:
        unused_labels = torch.zeros(len(images))
        images, _ = mix(images, unused_labels, settings.mixup, settings.cutmix, [data.split_seed])

    height, width = images.shape[2:]
    columns = 8 if width < 1.6 * height else 4
    cell_width = _BATCH_PICTURE_WIDTH // columns - _BATCH_PADDING
    cell_height = max(1, round(cell_width * height / width))
    cells = resize(images, (cell_height, cell_width))
    from torchvision.utils import make_grid  # most runs draw no batch, and need not wait for this import

    grid = make_grid(cells[: 2 * columns], columns, padding=_BATCH_PADDING, pad_value=255)
    return Image.fromarray(grid.permute(1, 2, 0).numpy())


def write_training_batch(folder: Path, data: ImageDataModule) -> None:
    with files.atomic_write(folder / run_folder.BATCH) as temporary:
        draw_training_batch(data).save(temporary, "jpeg", quality=85)


def write_predictions(folder: Path, network: Network, held_out: Mapping[str, HeldOut]) -> None:
    """Write `scored.csv` and `mistakes.csv` for these splits."""
    rows: list[ScoredRow] = []
    for split, images in held_out.items():
        rows += _list_scored_rows(network, split, images)
    files.write_csv(folder / run_folder.SCORED, ScoredRow._fields, rows)
    if rows and network.task.is_classification:
        mistakes = [row for row in rows if row.label != row.predicted]
        mistakes.sort(key=lambda row: -(row.confidence or 0))
        files.write_csv(folder / run_folder.MISTAKES, ScoredRow._fields[:-1], [row[:-1] for row in mistakes])


def write_out_of_fold(folder: Path, network: Network, out_of_fold: HeldOut) -> None:
    files.write_csv(folder / run_folder.OUT_OF_FOLD, ScoredRow._fields, _list_scored_rows(network, "cv", out_of_fold))


def write_leaks(folder: Path, held_out: HeldOut, leaks: Sequence[Leak]) -> None:
    """Write `leaks.csv`, if there are any."""
    images = held_out.stage_data.dataset.images
    rows = [(str(images[held_out.indices[leak.position]]), leak.kind, leak.training_path) for leak in leaks]
    if rows:
        files.write_csv(folder / run_folder.LEAKS, ["path", "kind", "training_path"], rows)


def make_image_finder(*known: Sequence[ImageRef]) -> Callable[[Iterable[str]], list[ImageRef]]:
    """Return a function that turns names into images. One inside a Dataset cannot be opened by its name alone."""

    def find_images(names: Iterable[str]) -> list[ImageRef]:
        names = list(names)
        wanted = set(names)
        by_name = {str(image): image for images in known for image in images if str(image) in wanted}
        others = [name for name in names if name not in by_name]
        by_name.update(zip(others, images_named(others), strict=True))
        return [by_name[name] for name in names]

    return find_images


def _list_scored_rows(network: Network, split: str, held_out: HeldOut) -> Iterator[ScoredRow]:
    dataset = held_out.stage_data.dataset
    task = network.task
    for index, row in zip(held_out.indices, network.probabilities(held_out.outputs).numpy(), strict=True):
        probabilities = row.tolist()
        predicted, confidence = task.predict_label(probabilities, network.classes, network.architecture.thresholds)
        if network.architecture.target_offsets:  # `predict_label` has rounded the values to float32
            predicted = tuple(probabilities)
        per_class = ""
        if task.has_thresholds:
            per_class = json.dumps([float(f"{probability:.6g}") for probability in probabilities])
        yield ScoredRow(
            path=str(dataset.images[index]),
            split=split,
            label=_format_label(dataset, index),
            predicted=label_text(predicted),
            confidence=confidence and round(confidence, 6),
            probabilities=per_class,
        )


def _format_label(dataset: ImageDataset, index: int) -> str:
    return label_text(dataset.task.decode(dataset.labels[index], dataset.classes))
