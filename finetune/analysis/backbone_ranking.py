"""Ranks frozen backbones on the user's data, within a time budget.

A linear probe on each candidate is cross-validated on one small sample. Candidates that are clearly behind are dropped,
and the sample grows for the rest as far as the time allows. The winner is then tried with twice the pixels.
Features are cached under the keys that a fit looks for.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, takewhile

import numpy as np
import torch

from finetune import metrics
from finetune.analysis.intervals import metric_interval
from finetune.cache.engine_choice import choose_engine
from finetune.cache.frozen_pass import FrozenPart
from finetune.cache.images import ImageCache
from finetune.cache.store import Store
from finetune.config.model import FreezeSettings, HeadSettings
from finetune.data.dataset import ImageDataset
from finetune.data.decoding import PixelRange, Size
from finetune.data.descriptors import DESCRIPTOR_IMAGE_SIZE
from finetune.data.listing import Listing
from finetune.data.preprocessing import median_aspect, median_pixel_count
from finetune.data.sources import Sources
from finetune.errors import InputError, TrainingError, first_line
from finetune.model import linear_probe
from finetune.model.backbones.loading import load_backbone
from finetune.model.engine import Engine
from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Architecture, Network
from finetune.model.structure import Structure
from finetune.utils.console import format_table, note, quietly
from finetune.utils.units import format_metric

# All are Apache-2.0. The likeliest winners come first, in case the time runs out while they load.
_SIGLIP = "hf/google/siglip2-base-patch16-224"
CANDIDATES = (
    "hf/facebook/dinov2-small",
    _SIGLIP,
    "hf/facebook/dinov2-base",
    "resnet18.a1_in1k",
    "convnext_tiny.fb_in22k",
    "resnet50.a1_in1k",
    "efficientnet_b0.ra_in1k",
    "hf/google/vit-base-patch16-224",
)
# The `data.image_scale` at which a backbone competes, if not 1. SigLIP 2 is twice as fast at 160 pixels.
_SCALES = {_SIGLIP: 0.72}
_ENLARGEMENT = 1.4  # of each side, for the winner's second size
DEFAULT_SECONDS = 600

_MAX_IMAGES = 4000
_FIRST_SAMPLE_SIZE = 120
_FIRST_IMAGES_PER_CLASS = 4
_FIRST_ROUND_FRACTION = 0.5  # of the time budget
_CLEAR_LEAD = 2  # standard errors
_QUICK_CANDIDATE_COUNT = 2  # the others are slower or weaker, and would take several times as long as the fit
_SIZE_TEST_IMAGES = 2 * _FIRST_SAMPLE_SIZE  # a larger size wins on no fewer, unless the data has fewer
_MIN_GROWTH = 1.2  # a sample that grows by less is not worth another round
_BATCH_SIZE = 32
_TIED_WITH_SMALLER = "not clearly ahead of a smaller backbone"


class NoComparisonError(InputError):
    """Not one backbone could be scored."""


@dataclass
class Entry:
    """One backbone's result. The field names are the keys in the JSON file that `finetune rank` writes.

    Attributes:
        score: The task's main metric, out of fold.
        interval: The score's 95% confidence interval.
        images: The number of images that it was scored on.
        note: Why the candidate went no further, or the score that a larger size beat.
        image_scale: The value of `data.image_scale` that it was run at.
        image_size: The height and width which that gave.
    """

    backbone: str
    score: float | None = None
    interval: tuple[float, float] | None = None
    images: int = 0
    images_per_second: float | None = None
    parameters: int | None = None
    licence: str | None = None
    note: str = ""
    image_scale: float = 1.0
    image_size: Size | None = None


@dataclass
class Setting:
    """How a fit will compute features. Ranking does the same, so that the fit finds them in the cache."""

    device: torch.device
    pixel_range: PixelRange | None
    size: Size | None
    scale: float
    usual_engine: Engine  # that of the Trainer's precision
    pretrained: bool
    engine_setting: str  # the value of `model.engine`
    last_blocks: int | float = 0  # `freeze.last_blocks`, if the fit will cache the other blocks' output


def rank(
    sources: Sources,
    backbones: Sequence[str],
    seconds: float,
    setting: Setting,
    store: Store,
    seed: int,
    quick: bool = False,
) -> list[Entry]:
    """Compare the backbones on training images only, and return their results with the best first.

    With `quick`, only the first two backbones that load take part, and a larger size is judged on a small sample.
    """
    chooses_size = setting.size is None and setting.scale == 1
    tournament = _Tournament(sources, seconds, setting, store, seed)
    for name in dict.fromkeys(backbones):
        loaded_count = sum(entry.parameters is not None for entry in tournament.entries)
        if quick and loaded_count == _QUICK_CANDIDATE_COUNT:
            break
        scale = _SCALES.get(name, 1.0) if chooses_size else setting.scale
        tournament.enter(Entry(name, image_scale=scale))
    if not tournament.candidates:
        raise NoComparisonError("None of the backbones could be compared, for the reasons above.")
    tournament.run_later_rounds()
    tournament.break_tie_by_size()
    if chooses_size:
        tournament.try_winner_larger(quick)
    return tournament.list_results()


def _ranking_key(entry: Entry) -> tuple[bool, bool, int, float]:
    """Order by how far a candidate got, and only then by score, as scores on different samples do not compare."""
    is_unscored = entry.score is None
    was_dropped = bool(entry.note)
    return is_unscored, was_dropped, -entry.images, -(entry.score or 0)


class _Candidate:
    """A loaded backbone that can be scored on growing samples. It records what it finds in its `entry`."""

    def __init__(self, entry: Entry, dataset: ImageDataset, aspect: float, setting: Setting, store: Store) -> None:
        net, info = load_backbone(entry.backbone, setting.pretrained)
        structure = Structure(net, info)
        size = structure.automatic_size(net, aspect, entry.image_scale)
        if setting.size:
            size = structure.fitted_size(net, setting.size, "data.image_size")
        architecture = Architecture(
            backbone=info,
            head=HeadSettings(),
            taps=structure.taps,
            classes=dataset.classes,
            standardized=True,
            image_size=size,
            task=dataset.task.name,
        )
        self.network = Network(net, architecture).to(setting.device)
        self.image_cache = ImageCache(dataset.images, size, setting.pixel_range, store)
        with quietly():
            engine = choose_engine(
                setting.engine_setting, setting.usual_engine, self.network, structure.taps, self.image_cache, store
            )
        self.frozen_part = FrozenPart(self.network, structure.taps, size, engine)
        self.dataset = dataset
        self.store = store
        self.entry = entry
        self.parameter_count = sum(parameter.numel() for parameter in net.parameters())
        self.prefix_part = self._plan_prefix(structure, setting.last_blocks) if setting.last_blocks else None

        entry.backbone = info.name
        entry.image_size = size
        entry.licence = info.licence
        entry.parameters = self.parameter_count
        entry.images_per_second = self.frozen_part.images_per_second()

    def _plan_prefix(self, structure: Structure, last_blocks: int | float) -> FrozenPart | None:
        """Return the blocks whose output the fit will cache, if there is room to store that on the way."""
        settings = FreezeSettings(last_blocks=last_blocks)
        blocks = FreezePlan(self.network.feature_extractor, structure, settings, False, []).cacheable_blocks(0)
        if not blocks:
            return None
        part = FrozenPart(self.network, structure.taps, self.frozen_part.size, self.frozen_part.engine, blocks)
        is_usable = part.resumes_exactly() and self.store.reserve(len(self.dataset.images), part.layout.bytes)
        return part if is_usable else None

    @property
    def score(self) -> float:
        """The score on the latest sample."""
        return self.entry.score or 0

    def estimate_seconds(self, sample_size: int) -> float:
        """Estimate the time to evaluate a sample, with a margin. The previous sample's features are cached."""
        new_images = max(0, sample_size - self.entry.images)
        return 1.1 * new_images / (self.entry.images_per_second or 1) + 1

    def evaluate(self, sample: np.ndarray, seed: int) -> None:
        """Record the score on the images with these indices."""
        self.entry.score, self.entry.interval = self.cross_validate(sample, seed)
        self.entry.images = len(sample)

    def cross_validate(self, sample: np.ndarray, seed: int) -> tuple[float, tuple[float, float] | None]:
        """Return a linear probe's out-of-fold score on the images with these indices, and its interval."""
        dataset = self.dataset
        arguments = (self.image_cache, self.store, self.entry.backbone, _BATCH_SIZE, sample)
        activations = self.prefix_part.load_or_compute(*arguments) if self.prefix_part else None
        features = self.frozen_part.load_or_compute(*arguments, activations=activations)
        data = linear_probe.ProbeData(features.pooled, dataset.labels, dataset.groups, sample)
        batches = list(linear_probe.predict_out_of_fold(self.network.fc, data, seed))
        if not batches:
            raise InputError("There are too few different images to compare backbones on.")

        indices, outputs = zip(*batches, strict=True)
        scored = np.concatenate(indices)
        labels = torch.from_numpy(dataset.labels[scored])
        task = dataset.task
        rows = task.per_image_rows(torch.cat(outputs), labels)
        interval = metric_interval(task, task.main_metric, rows, dataset.groups[scored], out_of_fold=True)
        return task.metrics(rows)[task.main_metric], interval


class _Tournament:
    """The rounds of a comparison. The clock starts when it is created.

    Attributes:
        entries: The results of all that have been entered.
        candidates: Those that are still in the running.
        sample_size: The number of images that the current round scores them on.
        larger_winner: The winner at its larger size, if that was clearly better.
    """

    def __init__(self, sources: Sources, seconds: float, setting: Setting, store: Store, seed: int) -> None:
        self.deadline = time.perf_counter() + seconds
        self.seconds = seconds
        self.setting = setting
        self.store = store
        self.seed = seed
        self.dataset = _sample_dataset(sources, setting, store, seed)
        self.image_count = len(self.dataset.train)
        self.aspect = median_aspect(sources.unedited("train").images)
        self.entries: list[Entry] = []
        self.candidates: list[_Candidate] = []
        self.sample_size = min(_FIRST_SAMPLE_SIZE, self.image_count)
        self.larger_winner: Entry | None = None

    def enter(self, entry: Entry) -> None:
        """Load a backbone and score it on the first sample, if there is time. The first that loads is always scored."""
        self.entries.append(entry)
        with _noting_failure(entry):
            self._admit(entry)

    def run_later_rounds(self) -> None:
        """Drop the weakest and double the sample, until one candidate is left or the images or the time run out."""
        while len(self.candidates) > 1 and self.sample_size < self.image_count:
            seconds_left = self.deadline - time.perf_counter()
            next_size = min(self.image_count, 2 * self.sample_size)
            self._drop_clearly_behind()
            if self.sample_size > _FIRST_SAMPLE_SIZE:
                self._drop_needlessly_large()
            self._drop_to_save_time(next_size, seconds_left)
            while next_size > self.sample_size and self._estimate_round_seconds(next_size) > seconds_left:
                next_size -= 16

            is_worth_a_round = next_size >= _MIN_GROWTH * self.sample_size or next_size == self.image_count
            if len(self.candidates) == 1 or not is_worth_a_round:
                return
            self.sample_size = next_size
            for candidate in self.candidates:
                self._evaluate(candidate, self.sample_size)

    def break_tie_by_size(self) -> None:
        """Let the smallest backbone within a standard error of the best win. Every prediction is then cheaper."""
        best_score = max(candidate.score for candidate in self.candidates)
        cutoff = best_score - metrics.standard_error(best_score, self.sample_size)
        tied = [candidate for candidate in self.candidates if candidate.score >= cutoff]
        winner = min(tied, key=lambda candidate: (candidate.parameter_count, -candidate.score))
        for candidate in tied:
            if candidate.score >= winner.score and candidate.parameter_count != winner.parameter_count:
                self._drop(candidate, _TIED_WITH_SMALLER)

    def try_winner_larger(self, quick: bool) -> None:
        """Enter the winner again with twice the pixels, if the images have that many and its score leaves room."""
        winner = max(self.candidates, key=lambda candidate: candidate.score)
        pixel_count = math.prod(winner.frozen_part.size) * _ENLARGEMENT**2
        test_size = _SIZE_TEST_IMAGES if quick else max(_SIZE_TEST_IMAGES, winner.entry.images)
        has_room = _score_to_beat(winner.score, min(test_size, winner.entry.images), _CLEAR_LEAD) < 1
        if not has_room or median_pixel_count(self.dataset.images) < pixel_count or time.perf_counter() > self.deadline:
            return
        entry = Entry(winner.entry.backbone, image_scale=round(winner.entry.image_scale * _ENLARGEMENT, 1))
        self.entries.append(entry)
        with _noting_failure(entry):
            self._challenge(winner, _Candidate(entry, self.dataset, self.aspect, self.setting, self.store), test_size)
        if entry.image_size == winner.entry.image_size:  # the backbone takes one size only
            self.entries.pop()

    def list_results(self) -> list[Entry]:
        """Return the entries with the best first. A larger size that won may have seen fewer images than the rest."""
        return sorted(self.entries, key=lambda entry: (entry is not self.larger_winner, _ranking_key(entry)))

    def _challenge(self, winner: _Candidate, larger: _Candidate, test_size: int) -> None:
        """The larger size doubles the time of everything that follows, so it must lead clearly.

        The sample doubles up to `test_size`, and the larger size is dropped as soon as it leads by under half as much.
        """
        if larger.entry.image_size == winner.entry.image_size:
            return
        early_sizes = takewhile(lambda size: size < test_size, (_FIRST_SAMPLE_SIZE * 2**step for step in count()))
        for sample_size in (*early_sizes, test_size):
            lead = _CLEAR_LEAD if sample_size == test_size else _CLEAR_LEAD / 2
            sample = self._take_sample(sample_size)
            # It can win only on the last sample. So after the first, it goes on only if there is time for that one.
            planned_size = min(test_size, self.image_count) if larger.entry.images else len(sample)
            seconds = winner.estimate_seconds(planned_size) + larger.estimate_seconds(planned_size)
            if time.perf_counter() + seconds > self.deadline:
                larger.entry.note = "too slow for the time budget"
                return
            winners_score, _ = winner.cross_validate(sample, self.seed)
            larger.evaluate(sample, self.seed)
            if larger.score <= _score_to_beat(winners_score, len(sample), lead):
                larger.entry.note = f"dropped: not clearly ahead of the smaller size's {self._format(winners_score)}"
                return
        larger.entry.note = f"clearly ahead of the smaller size's {self._format(winners_score)}"
        self.larger_winner = larger.entry

    def _format(self, score: float) -> str:
        return format_metric(self.dataset.task.main_metric, score)

    def _admit(self, entry: Entry) -> None:
        """Load and score one backbone, or note in its entry that there is no time for it."""
        deadline = self.deadline
        if len(self.candidates) >= 2:  # the first two may use the whole budget, since any comparison needs them
            deadline -= self.seconds * (1 - _FIRST_ROUND_FRACTION)
        if self.candidates and time.perf_counter() > deadline:
            entry.note = "no time left to try it"
            return

        candidate = _Candidate(entry, self.dataset, self.aspect, self.setting, self.store)
        if self.candidates and time.perf_counter() + candidate.estimate_seconds(self.sample_size) > deadline:
            entry.note = "too slow for the time budget"
            return
        self._evaluate(candidate, self.sample_size)
        self.candidates.append(candidate)

    def _drop_needlessly_large(self) -> None:
        """Drop each candidate whose present lead over a smaller one would be a tie even on all the images."""
        for candidate in sorted(self.candidates, key=lambda candidate: candidate.parameter_count):
            cutoff = candidate.score - metrics.standard_error(candidate.score, self.image_count)
            smaller = [other for other in self.candidates if other.parameter_count < candidate.parameter_count]
            if any(other.score >= cutoff for other in smaller):
                self._drop(candidate, _TIED_WITH_SMALLER)

    def _drop_clearly_behind(self) -> None:
        best_score = max(candidate.score for candidate in self.candidates)
        cutoff = best_score - _CLEAR_LEAD * metrics.standard_error(best_score, self.sample_size)
        for candidate in list(self.candidates):
            if candidate.score < cutoff:
                self._drop(candidate, "clearly behind")

    def _drop_to_save_time(self, next_size: int, seconds_left: float) -> None:
        """Drop the weakest candidates until the next round fits the time or two are left."""
        self.candidates.sort(key=lambda candidate: -candidate.score)
        while len(self.candidates) > 2 and self._estimate_round_seconds(next_size) > seconds_left:
            self._drop(self.candidates[-1], "behind, and time was short")

    def _drop(self, candidate: _Candidate, reason: str) -> None:
        candidate.entry.note = f"dropped: {reason}"
        self.candidates.remove(candidate)

    def _estimate_round_seconds(self, sample_size: int) -> float:
        return sum(candidate.estimate_seconds(sample_size) for candidate in self.candidates)

    def _evaluate(self, candidate: _Candidate, sample_size: int) -> None:
        candidate.evaluate(self._take_sample(sample_size), self.seed)

    def _take_sample(self, sample_size: int) -> np.ndarray:
        return np.sort(self.dataset.train[:sample_size])


def _score_to_beat(score: float, sample_size: int, standard_errors: float) -> float:
    return score + standard_errors * metrics.standard_error(score, sample_size)


@contextmanager
def _noting_failure(entry: Entry) -> Iterator[None]:
    """A backbone that cannot be loaded or run does not end the comparison."""
    try:
        yield
    except (InputError, TrainingError, torch.OutOfMemoryError) as error:
        message = first_line(error).removeprefix("model.backbone: ")
        reason, _, _ = message.partition(" (")
        entry.note = f"skipped: {reason}"
        note(f"{entry.backbone} is {entry.note}.")


def _sample_dataset(sources: Sources, setting: Setting, store: Store, seed: int) -> ImageDataset:
    """Return the training images to compare on, in an order of which every prefix is a fair sample."""
    listing = sources.listing("train")
    full_dataset = _build_dataset(listing, sources)
    order = _shuffle_stratified(full_dataset.strata, seed)
    if sources.task.is_single_label and len(sources.classes) * _FIRST_IMAGES_PER_CLASS > _FIRST_SAMPLE_SIZE:
        order = _start_class_by_class(order, full_dataset.labels, seed)

    sample = listing.only(order[:_MAX_IMAGES].tolist())
    dataset = _build_dataset(sample, sources)
    thumbnails = ImageCache(dataset.images, DESCRIPTOR_IMAGE_SIZE, setting.pixel_range, store)
    descriptors = thumbnails.descriptors()
    # Nothing is held out. Splitting still drops unreadable images, and groups duplicates for cross-validation.
    return dataset.split(thumbnails.problems, descriptors, 0, seed)


def _build_dataset(listing: Listing, sources: Sources) -> ImageDataset:
    """Return a dataset with the labels that a model would be trained on. Target offsets change no score."""
    task = sources.task
    dataset = ImageDataset.from_listings({"train": listing}, sources.classes, task)
    labels = task.subtract_offsets(dataset.labels, task.choose_offsets(dataset.labels))
    return replace(dataset, labels=labels, strata=task.strata(labels))


def _shuffle_stratified(strata: np.ndarray, seed: int) -> np.ndarray:
    """Return a random order of the images in which each stratum is spread evenly."""
    image_count = len(strata)
    shuffled = np.random.default_rng(seed).permutation(image_count)
    strata = strata[shuffled]
    stratum_sizes = np.bincount(strata)
    stratum_starts = stratum_sizes.cumsum() - stratum_sizes

    by_stratum = strata.argsort(kind="stable")
    sorted_strata = strata[by_stratum]
    index_in_stratum = np.arange(image_count) - stratum_starts[sorted_strata]
    fraction_of_stratum = np.empty(image_count)
    fraction_of_stratum[by_stratum] = index_in_stratum / stratum_sizes[sorted_strata]
    return shuffled[fraction_of_stratum.argsort(kind="stable")]


def _start_class_by_class(order: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Move a few images of each class to the front, one class after another in a random order.

    A small sample of all of many classes would have too few of each to cross-validate on.
    """
    class_positions = np.random.default_rng(seed).permutation(labels.max() + 1)[labels[order]]
    by_class = class_positions.argsort(kind="stable")
    sorted_positions = class_positions[by_class]
    index_in_class = np.arange(len(order)) - np.searchsorted(sorted_positions, sorted_positions)
    front = by_class[index_in_class < _FIRST_IMAGES_PER_CLASS]
    return np.concatenate([order[front], np.delete(order, front)])


def ranking_table(entries: Sequence[Entry], metric: str) -> str:
    """Format the results as a table for the terminal."""
    header = [
        "backbone",
        metric.replace("_", " "),
        "95% interval",
        "images",
        "images/s",
        "size",
        "pixels",
        "licence",
        "",
    ]
    rows = [_format_entry(entry, metric) for entry in entries]
    return format_table(header, rows, right=[1, 3, 4, 5, 6])


def _format_entry(entry: Entry, metric: str) -> list[str]:
    """Return one row's cells, leaving empty what was not measured."""
    score = interval = images = speed = size = ""
    licence = entry.licence or ""
    if entry.score is not None:
        score = format_metric(metric, entry.score)
    if entry.interval:
        interval = " to ".join(format_metric(metric, bound) for bound in entry.interval)
    if entry.images:
        images = f"{entry.images:,}"
    if entry.images_per_second:
        speed = f"{entry.images_per_second:,.1f}"
    if entry.parameters:
        size = f"{entry.parameters / 1e6:.1f} M"
        licence = licence or "unknown"
    pixels = " x ".join(map(str, entry.image_size or ()))
    return [entry.backbone, score, interval, images, speed, size, pixels, licence, entry.note]
