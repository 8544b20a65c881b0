"""What a run keeps for judging its model: held-out predictions, suspect labels, and a batch as it was seen."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from finetune import run_folder
from finetune.analysis.label_issues import find_label_issues
from finetune.analysis.report.page import write_report
from finetune.cache.keys import as_ids
from finetune.config.model import HeadSettings
from finetune.data.augment import mix
from finetune.data.preprocessing import resize
from finetune.data.refs import ImageRef
from finetune.model import linear_probe
from finetune.model.head import Head
from finetune.model.ood import OODDetector
from finetune.run_folder import label_text
from finetune.tasks import MULTILABEL, REGRESSION
from finetune.training.feed import Feed
from finetune.utils import distributed, files

_KNOWN_EXAMPLES, KNOWN_IF_COSTLY = 2048, 512
_BATCH_SHOWN, _BATCH_WIDTH = 16, 984


def write_suspects(folder: Path, feed: Feed) -> None:
    """From the backbone as it is, so this must come before it has learnt the labels by heart."""
    model, images = feed.model, feed.images
    if model.task is REGRESSION:
        return
    features = feed.features().of_every_depth()
    # A separate val is never trained on, here as elsewhere.
    is_own = feed.data.has("val")
    learn, judge = (images.train, images.val) if is_own else (np.union1d(images.train, images.val), images.val[:0])

    def write() -> None:
        with torch.random.fork_rng(devices=[]):
            probe = Head(HeadSettings(), model.stored_taps, len(model.classes), True, model.task)
        examples = linear_probe.ProbeData(features.pooled, images.labels, images.groups, learn, balanced=True)
        found = find_label_issues(
            model.task,
            model.classes,
            images.labels,
            linear_probe.predict_out_of_fold(probe, examples, feed.seed, also=judge),
        )
        rows = (
            (
                str(images.images[at]),
                label_text(model.task.decode(images.labels[at], model.classes)),
                label_text(other),
                round(score, 6),
            )
            for at, other, score in found
        )
        files.write_csv(folder / run_folder.SUSPECTS, ["path", "given_label", "suggested_label", "score"], rows)

    distributed.on_rank_zero(write)


def inherit_suspects(folder: Path, earlier: Path) -> None:
    """A run that goes on in a new folder no longer has the untouched backbone to find them with."""
    if (earlier / run_folder.SUSPECTS).is_file() and not (folder / run_folder.SUSPECTS).exists():
        files.copy(earlier / run_folder.SUSPECTS, folder / run_folder.SUSPECTS)


def learn_what_is_known(feed: Feed) -> None:
    """Give the model examples of its training images, for `predict --unknown`."""
    train = feed.images.train
    count = _KNOWN_EXAMPLES if feed.has_features or not feed.model.plan.trains_backbone else KNOWN_IF_COSTLY
    chosen = np.sort(train[np.argsort(as_ids(feed.pixels.keys[train]), kind="stable")[:count]])
    features = feed.features_of(chosen).pooled(chosen)[:, -feed.model.fc.taps[-1].width :]
    feed.model.novelty = OODDetector.fit(features, torch.from_numpy(feed.images.groups[chosen].astype(np.int64)))


def write_batch(folder: Path, feed: Feed) -> None:
    with files.atomic_write(folder / run_folder.BATCH) as temporary:
        batch_picture(feed).save(temporary, "jpeg", quality=85)


def batch_picture(feed: Feed) -> Image.Image:
    """Some training images, as the model sees them in the first epoch."""
    views, train = feed.views, feed.images.train
    chosen = np.random.default_rng(feed.seed).permutation(train)[:_BATCH_SHOWN]
    images = views.augmenter(
        feed.pixels.pixels(chosen), views.augmenter.draws(as_ids(feed.pixels.keys[chosen]), 0), views.size(0)
    )
    if views.mixes:
        images = mix(images, torch.zeros(len(images)), feed.data.mixup, feed.data.cutmix, [feed.seed])[0]
    columns = 8 if images.shape[3] < 1.6 * images.shape[2] else 4
    width = _BATCH_WIDTH // columns - 4
    small = resize(images, (max(1, round(width * images.shape[2] / images.shape[3])), width))
    grid = make_grid(small[: 2 * columns], columns, padding=4, pad_value=255)
    return Image.fromarray(grid.permute(1, 2, 0).numpy())


def write_scored(folder: Path, scored: Mapping[str, tuple[Feed, Tensor]]) -> None:
    """`scored` has, for each split, the outputs from a model that had not seen its images."""
    header = ["path", "split", "label", "predicted", "confidence"]
    rows = [row for split, (feed, outputs) in scored.items() for row in _scored_rows(split, feed, outputs)]
    files.write_csv(folder / run_folder.SCORED, [*header, "probabilities"], rows)
    if rows and next(iter(scored.values()))[0].model.task is not REGRESSION:
        wrong = sorted((row[:5] for row in rows if row[2] != row[3]), key=lambda row: -row[4])
        files.write_csv(folder / run_folder.MISTAKES, header, wrong)


def _scored_rows(split: str, feed: Feed, outputs: Tensor) -> Iterator[list[Any]]:
    model, images = feed.model, feed.images
    for at, answers in zip(getattr(images, split), model.answers(outputs).tolist(), strict=True):
        label, confidence = model.task.predict_label(answers, model.classes, model.architecture.thresholds)
        truth = model.task.decode(images.labels[at], model.classes)
        chances = json.dumps([float(f"{each:.6g}") for each in answers]) if model.task is MULTILABEL else ""
        yield [
            str(images.images[at]),
            split,
            label_text(truth),
            label_text(label),
            confidence and round(confidence, 6),
            chances,
        ]


def write_page(folder: Path, feeds: Sequence[Feed]) -> None:
    def find(names: Iterable[str]) -> list[ImageRef]:
        found: dict[str, ImageRef] = {name: name for name in names}
        for feed in feeds:
            found |= {str(image): image for image in feed.images.images if str(image) in found}
        return [found[name] for name in names]

    write_report(folder, feeds[0].model, find)
