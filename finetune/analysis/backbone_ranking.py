"""Comparing frozen backbones on the user's data, within a time.

All candidates are cross-validated on one small sample. Those that are clearly behind are dropped, and the sample grows
for the rest as far as the time allows. Features go into the cache under the keys that a fit looks for.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from finetune import metrics
from finetune.cache.frozen_pass import FrozenPart
from finetune.cache.images import ImageCache
from finetune.cache.store import Store
from finetune.config.model import HeadSettings
from finetune.data.dataset import ImageDataset
from finetune.data.decoding import PixelRange, Size
from finetune.data.descriptors import SIZE_FOR_SIGNATURES
from finetune.data.preprocessing import median_aspect
from finetune.data.sources import Sources
from finetune.errors import InputError, TrainingError, first_line
from finetune.model import linear_probe
from finetune.model.backbones.loading import load_backbone
from finetune.model.engine import Engine
from finetune.model.network import Architecture, Network
from finetune.model.structure import Structure
from finetune.tasks import MULTICLASS
from finetune.utils.console import format_table, note

# All are Apache-2.0. The likeliest winners come first, in case the time runs out while they load.
CANDIDATES = (
    "hf/facebook/dinov2-small",
    "hf/facebook/dinov2-base",
    "resnet18.a1_in1k",
    "convnext_tiny.fb_in22k",
    "resnet50.a1_in1k",
    "efficientnet_b0.ra_in1k",
    "hf/google/vit-base-patch16-224",
)
DEFAULT_SECONDS = 600
_MOST_IMAGES, _FIRST_SAMPLE = 4000, 120
_CLEARLY = 1.5  # standard errors behind the leader
_SHARE_FOR_THE_FIRST_ROUND = 0.5


@dataclass
class Entry:
    """`score` is the task's main metric, out of fold, on `images`. `note` says why a candidate went no further."""

    backbone: str
    score: float | None = None
    interval: tuple[float, float] | None = None
    images: int = 0
    images_per_second: float | None = None
    parameters: int | None = None
    licence: str | None = None
    note: str = ""


@dataclass
class Setting:
    """How a fit will compute features. Ranking does the same, so that the fit finds them."""

    device: torch.device
    pixel_range: PixelRange | None
    size: Size | None
    scale: float
    engine: Engine
    pretrained: bool


class _Runner:
    def __init__(self, entry: Entry, pool: ImageDataset, aspect: float, setting: Setting, store: Store) -> None:
        net, info = load_backbone(entry.backbone, setting.pretrained)
        structure = Structure(net, info)
        size = structure.automatic_size(net, aspect, setting.scale)
        size = structure.fitted_size(net, setting.size, "data.image_size") if setting.size else size
        architecture = Architecture(info, HeadSettings(), structure.taps, pool.classes, True, size, pool.task.name)
        self.network = Network(net, architecture).to(setting.device)
        self.part = FrozenPart(self.network, structure.taps, size, setting.engine)
        self.entry, self.store, self.pixels = entry, store, ImageCache(pool.images, size, setting.pixel_range, store)
        entry.backbone, entry.licence = info.name, info.licence
        entry.parameters = sum(each.numel() for each in net.parameters())
        entry.images_per_second = self.part.images_per_second()
        self.done = 0

    def seconds_for(self, count: int) -> float:
        return 1.1 * max(0, count - self.done) / (self.entry.images_per_second or 1) + 1

    def score(self, pool: ImageDataset, sample: np.ndarray, seed: int) -> None:
        features = self.part.stored(self.pixels, self.store, self.entry.backbone, 32, sample)
        examples = linear_probe.ProbeData(features.pooled, pool.labels, pool.groups, sample)
        found = list(linear_probe.predict_out_of_fold(self.network.fc, examples, seed))
        if not found:
            raise InputError("There are too few different images to compare backbones on.")
        labels = torch.from_numpy(pool.labels[np.concatenate([positions for positions, _ in found])])
        outcomes, task = pool.task.per_image_rows(torch.cat([outputs for _, outputs in found]), labels), pool.task
        self.entry.score, self.entry.interval = task.metrics(outcomes)[task.main_metric], task.interval(outcomes)
        self.entry.images = self.done = len(sample)


def rank(
    sources: Sources, backbones: Sequence[str], seconds: float, setting: Setting, store: Store, seed: int
) -> list[Entry]:
    """The best first. Only training images are looked at."""
    deadline = time.perf_counter() + seconds
    pool, order = _pool(sources, setting, store, seed)
    aspect, entries = median_aspect(sources.listing("train").images), [Entry(name) for name in dict.fromkeys(backbones)]
    count = min(len(order), max(_FIRST_SAMPLE, 4 * len(pool.classes) if pool.task is MULTICLASS else 0))
    first_round_ends = deadline - seconds * (1 - _SHARE_FOR_THE_FIRST_ROUND)
    running: list[_Runner] = []
    for entry in entries:
        is_needed = len(running) < 2  # for any comparison at all
        if running and time.perf_counter() > (deadline if is_needed else first_round_ends):
            entry.note = "no time left to try it"
            continue
        try:
            runner = _Runner(entry, pool, aspect, setting, store)
            while not running and count > _FIRST_SAMPLE and runner.seconds_for(count) > seconds / 4:
                count = max(_FIRST_SAMPLE, count * 3 // 4)  # many classes must not take the whole time
            if running and time.perf_counter() + runner.seconds_for(count) > (
                deadline if is_needed else first_round_ends
            ):
                entry.note = "too slow for the time budget"
                continue
            runner.score(pool, np.sort(order[:count]), seed)
        except (InputError, TrainingError, torch.OutOfMemoryError) as error:
            entry.note = f"skipped: {first_line(error).removeprefix('model.backbone: ').partition(' (')[0]}"
            note(f"{entry.backbone} is {entry.note}.")
            continue
        running.append(runner)
    if not running:
        raise InputError("None of the backbones could be compared, for the reasons above.")

    while len(running) > 1 and count < len(order):
        running.sort(key=lambda runner: -(runner.entry.score or 0))
        best = running[0].entry.score or 0
        bar = best - _CLEARLY * metrics.standard_error(best, count)
        wanted, left = min(len(order), 2 * count), deadline - time.perf_counter()
        while len(running) > 1:
            is_behind = (running[-1].entry.score or 0) < bar
            if not is_behind and (len(running) == 2 or sum(each.seconds_for(wanted) for each in running) <= left):
                break
            running.pop().entry.note = "dropped: clearly behind" if is_behind else "dropped: behind, and time was short"
        while wanted > count and sum(each.seconds_for(wanted) for each in running) > left:
            wanted -= 16
        if len(running) == 1 or (wanted < 1.2 * count and wanted < len(order)):
            break
        count = wanted
        for runner in running:
            runner.score(pool, np.sort(order[:count]), seed)
    return sorted(
        entries, key=lambda entry: (entry.score is None, bool(entry.note), -entry.images, -(entry.score or 0))
    )


def _pool(sources: Sources, setting: Setting, store: Store, seed: int) -> tuple[ImageDataset, np.ndarray]:
    """The images to compare on, and an order of them of which any beginning has each class's share."""
    listing = sources.listing("train")
    everything = ImageDataset.from_listings({"train": listing}, sources.classes, sources.task)
    shuffled = np.random.default_rng(seed).permutation(len(everything.images))
    strata = everything.strata[shuffled]
    by_stratum, sizes = strata.argsort(kind="stable"), np.bincount(strata)
    place = np.empty(len(strata))
    place[by_stratum] = (np.arange(len(strata)) - (sizes.cumsum() - sizes)[strata[by_stratum]]) / sizes[
        strata[by_stratum]
    ]
    chosen = shuffled[place.argsort(kind="stable")[:_MOST_IMAGES]]

    pool = ImageDataset.from_listings({"train": listing.only(chosen.tolist())}, sources.classes, sources.task)
    small = ImageCache(pool.images, SIZE_FOR_SIGNATURES, setting.pixel_range, store)
    signatures = small.descriptors()
    pool = pool.split(small.problems, signatures, 0, seed)
    return pool, pool.train


def ranking_table(entries: Sequence[Entry], metric: str) -> str:
    shown = ("{:.1%}" if metric == "accuracy" else "{:.3f}").format
    rows = [
        [
            entry.backbone,
            "" if entry.score is None else shown(entry.score),
            " to ".join(map(shown, entry.interval or ())),
            f"{entry.images:,}" if entry.images else "",
            f"{entry.images_per_second:,.1f}" if entry.images_per_second else "",
            f"{entry.parameters / 1e6:.1f} M" if entry.parameters else "",
            entry.licence or ("unknown" if entry.parameters else ""),
            entry.note,
        ]
        for entry in entries
    ]
    header = ["backbone", metric.replace("_", " "), "95% interval", "images", "images/s", "size", "licence", ""]
    return format_table(header, rows, right=[1, 3, 4, 5])
