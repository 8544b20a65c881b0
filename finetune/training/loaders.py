"""DataLoaders that fetch a whole batch at a time, in an order that depends only on the seed and the epoch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from finetune.cache.fingerprints import as_ids
from finetune.cache.images import ImageSet
from finetune.data.augment import Augmenter
from finetune.data.decoding import Size


class Job(NamedTuple):
    """One batch to fetch. `lap` counts passes over the images within an epoch."""

    positions: np.ndarray
    epoch: int = 0
    lap: int = 0


class Unaugmented(NamedTuple):
    """uint8 images, with the random numbers by which they are augmented once they are on the device."""

    images: Tensor
    draws: Tensor
    size: Size


def in_order(positions: np.ndarray, batch_size: int) -> list[Job]:
    return [Job(positions[start : start + batch_size]) for start in range(0, len(positions), batch_size)]


@dataclass
class Shuffled:
    """An epoch's jobs: one pass over the images, or exactly `batches`. With `advances`, each pass is a new epoch.

    With `weights`, a pass draws as many images as there are, each with a chance in that proportion.
    """

    positions: np.ndarray
    batch_size: int
    seed: int
    epoch: int
    batches: int | None = None
    advances: bool = False
    weights: np.ndarray | None = None

    @property
    def per_lap(self) -> int:
        """A lone last image sits the lap out, because BatchNorm cannot train on a batch of one."""
        full, rest = divmod(len(self.positions), self.batch_size)
        return max(1, full + (rest > 1))

    def __len__(self) -> int:
        return self.batches or self.per_lap

    def __iter__(self) -> Iterator[Job]:
        epoch, self.epoch = self.epoch, self.epoch + self.advances
        yield from islice(self._laps(epoch), len(self))

    def _laps(self, epoch: int) -> Iterator[Job]:
        for lap in count():
            rng = np.random.default_rng([self.seed, epoch, lap])
            if self.weights is None:
                order = rng.permutation(self.positions)
            else:
                order = rng.choice(self.positions, len(self.positions), p=self.weights / self.weights.sum())
            for at, job in enumerate(in_order(order, self.batch_size)[: self.per_lap]):
                # An image that is drawn again should be augmented anew.
                yield Job(job.positions, epoch, lap if self.weights is None else lap * self.per_lap + at)


@dataclass
class Fetched(Dataset[Any]):
    """Batches of stored rows, or of images as they are."""

    fetch: Callable[[np.ndarray], Any]
    labels: np.ndarray

    def __getitem__(self, job: Job) -> tuple[Any, Tensor]:
        return self.fetch(job.positions), torch.from_numpy(self.labels[job.positions])


@dataclass
class Augmented(Dataset[Any]):
    """Batches of training views. With `on_device`, a preset's work is left for the DataModule to do there."""

    images: ImageSet
    labels: np.ndarray
    augmenter: Augmenter
    size: Size
    views: int | None
    on_device: bool

    def __getitem__(self, job: Job) -> tuple[Any, Tensor]:
        view = job.epoch % self.views if self.views else job.epoch + (job.lap << 32)
        pixels, labels = self.images.pixels(job.positions), torch.from_numpy(self.labels[job.positions])
        draws = self.augmenter.draws(as_ids(self.images.keys[job.positions]), view)
        if self.on_device and not self.augmenter.transforms:
            return Unaugmented(pixels, draws, self.size), labels
        return self.augmenter(pixels, draws, self.size), labels


def loader(batches: Dataset[Any], jobs: Any, workers: int, pin_memory: bool) -> DataLoader[Any]:
    return DataLoader(
        batches,
        batch_size=None,
        sampler=jobs,
        collate_fn=_as_it_is,
        num_workers=workers,
        pin_memory=pin_memory,
        generator=torch.Generator(),  # or each loader would take a draw from the model's random numbers
    )


def _as_it_is(batch: Any) -> Any:
    return batch
