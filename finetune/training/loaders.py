"""DataLoaders that fetch a whole batch at a time, in an order that depends only on the seed and the epoch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from finetune.cache.images import ImageCache
from finetune.cache.keys import as_ids
from finetune.data.augment import Augmenter
from finetune.data.decoding import Size
from finetune.training.workers import WorkerLoader
from finetune.utils import distributed
from finetune.utils.batching import batched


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


class Resident(NamedTuple):
    """Rows of a table of features that is kept on the device."""

    positions: Tensor
    table: int


def in_order(positions: np.ndarray, batch_size: int) -> list[Job]:
    return [Job(chunk) for chunk in batched(positions, batch_size)]


def own_in_order(positions: np.ndarray, batch_size: int) -> tuple[list[Job], int]:
    """This rank's jobs, and how many images are in them. Ranks keep in step, so some end with a job that only fills."""
    own = positions[distributed.rank() :: distributed.world_size()]
    jobs, most = in_order(own, batch_size), -(-len(positions) // (distributed.world_size() * batch_size))
    return jobs + [Job(positions[:1])] * (most - len(jobs)), len(own)


@dataclass
class Shuffled:
    """An epoch's jobs: one pass over the images, or exactly `batches`. With `advances`, each pass is a new epoch.

    With `weights`, a pass draws as many images as there are, each with a chance in that proportion. `batch_size` is
    for each rank: the ranks' jobs together are the batches that one process would get with that many times the size.
    The first `skip` jobs were done before a stop.
    """

    positions: np.ndarray
    batch_size: int
    seed: int
    epoch: int
    batches: int | None = None
    advances: bool = False
    weights: np.ndarray | None = None
    skip: int = 0

    def __post_init__(self) -> None:
        self._rank, self._ranks = distributed.rank(), distributed.world_size()
        self._whole_batch = self.batch_size * self._ranks

    def portion(self, index: int) -> tuple[float, int]:
        """This rank's share of a batch, and the size of the whole batch."""
        size = min(self._whole_batch, len(self.positions) - index % self.per_lap * self._whole_batch)
        return len(range(self._rank, size, self._ranks)) / size, size

    @property
    def per_lap(self) -> int:
        """A lone last image sits the lap out, because BatchNorm cannot train on a batch of one."""
        full, rest = divmod(len(self.positions), self._whole_batch)
        return max(1, full + (rest > 1))

    def __len__(self) -> int:
        return self.batches or self.per_lap

    def __iter__(self) -> Iterator[Job]:
        epoch, self.epoch = self.epoch, self.epoch + self.advances
        yield from islice(self._laps(epoch), self.skip, len(self))

    def _laps(self, epoch: int) -> Iterator[Job]:
        for lap in count():
            rng = np.random.default_rng([self.seed, epoch, lap])
            if self.weights is None:
                order = rng.permutation(self.positions)
            else:
                order = rng.choice(self.positions, len(self.positions), p=self.weights / self.weights.sum())
            for at, job in enumerate(in_order(order, self._whole_batch)[: self.per_lap]):
                own = job.positions[self._rank :: self._ranks]
                if self._ranks > 1 and len(own) < min(2, self.batch_size):  # `portion` says how little these count
                    own = np.resize(own if len(own) else job.positions, 2)
                # An image that is drawn again should be augmented anew.
                yield Job(own, epoch, lap if self.weights is None else lap * self.per_lap + at)


@dataclass
class Fetched(Dataset[Any]):
    """Batches of stored rows, or of images as they are. `row_bytes` is 0 for rows too small to be worth a worker."""

    fetch: Callable[[np.ndarray], Any]
    labels: np.ndarray
    row_bytes: int = 0

    def __getitem__(self, job: Job) -> tuple[Any, Tensor]:
        return self.fetch(job.positions), torch.from_numpy(self.labels[job.positions])


@dataclass
class Augmented(Dataset[Any]):
    """Batches of training views. With `on_device`, a preset's work is left for the DataModule to do there."""

    images: ImageCache
    labels: np.ndarray
    augmenter: Augmenter
    size: Size
    views: int | None
    on_device: bool

    @property
    def row_bytes(self) -> int:
        return self.images.row_bytes

    def __getitem__(self, job: Job) -> tuple[Any, Tensor]:
        view = job.epoch % self.views if self.views else job.epoch + (job.lap << 32)
        pixels, labels = self.images.pixels(job.positions), torch.from_numpy(self.labels[job.positions])
        draws = self.augmenter.draws(as_ids(self.images.keys[job.positions]), view)
        if self.on_device and not self.augmenter.transforms:
            return Unaugmented(pixels, draws, self.size), labels
        return self.augmenter(pixels, draws, self.size), labels


class _Jobs(DistributedSampler[Job]):
    """Lightning would share out any other kind of sampler among the ranks, and these jobs are one rank's already."""

    def __init__(self, jobs: Any, own_images: int | None) -> None:
        self.jobs, self.own_images = jobs, own_images

    def __iter__(self) -> Iterator[Job]:
        return iter(self.jobs)

    def __len__(self) -> int:
        return len(self.jobs)


def loader(batches: Dataset[Any], jobs: Any, own_images: int | None, workers: int, pin_memory: bool) -> DataLoader[Any]:
    return WorkerLoader(
        batches,
        batch_size=None,
        sampler=_Jobs(jobs, own_images),
        collate_fn=_as_it_is,
        num_workers=workers,
        pin_memory=pin_memory,
        generator=torch.Generator(),  # or each loader would take a draw from the model's random numbers
    )


def _as_it_is(batch: Any) -> Any:
    return batch
