"""The order of the images. A sampler yields whole batches of indices, which depend only on the seed and the epoch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from finetune.utils import distributed
from finetune.utils.batching import batched


class IndexBatch(NamedTuple):
    """The indices of one batch. `epoch` and `repeat` decide how its images are augmented."""

    indices: np.ndarray
    epoch: int = 0
    repeat: int = 0  # differs each time that an image comes again within the epoch


@dataclass
class TrainBatchSampler:
    """One epoch's shuffled batches for this rank.

    The ranks' batches together are those that one process would get with `world_size` times the batch size.
    """

    indices: np.ndarray
    batch_size: int  # on each rank
    seed: int
    epoch: int
    batch_count: int | None = None  # None is one pass over the images
    weights: np.ndarray | None = None  # draw images with replacement, with probabilities in these proportions
    skip: int = 0  # batches that were done before the run was stopped
    advances_epoch: bool = False  # without a Trainer, each iteration is a new epoch

    def __post_init__(self) -> None:
        # A loader worker is in no process group, so these are read here.
        self._rank = distributed.rank()
        self._world_size = distributed.world_size()

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self._world_size

    @property
    def batches_per_pass(self) -> int:
        """A lone last image is left out of the pass, because BatchNorm cannot train on a batch of one."""
        full_batches, rest = divmod(len(self.indices), self.global_batch_size)
        if rest > 1:
            return full_batches + 1
        return max(1, full_batches)

    def batch_share(self, batch_index: int) -> tuple[float, int]:
        """Return this rank's share of a batch, and the size of that batch over all ranks."""
        start = batch_index % self.batches_per_pass * self.global_batch_size
        size = min(self.global_batch_size, len(self.indices) - start)
        own_count = len(range(self._rank, size, self._world_size))
        return own_count / size, size

    def draw_sample(self, size: int, strata: np.ndarray) -> np.ndarray:
        """Return some images whose strata are in the proportions that training sees. Epochs and ranks get the same."""
        order = self._draw_order(0, 0)
        by_stratum = order[np.argsort(strata[order], kind="stable")]
        evenly_spaced = (np.arange(size) + 0.5) * len(order) / size
        return by_stratum[evenly_spaced.astype(int)]

    def __len__(self) -> int:
        return self.batch_count or self.batches_per_pass

    def __iter__(self) -> Iterator[IndexBatch]:
        epoch = self.epoch
        if self.advances_epoch:
            self.epoch += 1
        yield from islice(self._endless_batches(epoch), self.skip, len(self))

    def _endless_batches(self, epoch: int) -> Iterator[IndexBatch]:
        for pass_number in count():
            order = self._draw_order(epoch, pass_number)
            batches = islice(batched(order, self.global_batch_size), self.batches_per_pass)
            for batch_index, batch in enumerate(batches):
                repeat = pass_number
                if self.weights is not None:  # an image can come again in any batch
                    repeat = pass_number * self.batches_per_pass + batch_index
                yield IndexBatch(self._own_part(batch), epoch, repeat)

    def _draw_order(self, epoch: int, pass_number: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, epoch, pass_number])
        if self.weights is None:
            return rng.permutation(self.indices)
        return rng.choice(self.indices, len(self.indices), p=self.weights / self.weights.sum())

    def _own_part(self, batch: np.ndarray) -> np.ndarray:
        """A rank with too few images for BatchNorm repeats some. `batch_share` says how little they count."""
        own = batch[self._rank :: self._world_size]
        if self._world_size == 1 or len(own) >= min(2, self.batch_size):
            return own
        return np.resize(own if len(own) else batch, 2)


def evaluation_batches(indices: np.ndarray, batch_size: int) -> tuple[list[IndexBatch], int]:
    """Return this rank's batches in order, and how many images in them count.

    The ranks must take equally many steps, so some end with a batch that is only padding.
    """
    own = indices[distributed.rank() :: distributed.world_size()]
    batches = [IndexBatch(batch) for batch in batched(own, batch_size)]
    step_count = math.ceil(len(indices) / (distributed.world_size() * batch_size))
    padding = [IndexBatch(indices[:1])] * (step_count - len(batches))
    return batches + padding, len(own)
