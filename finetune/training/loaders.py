"""The torch Datasets and the DataLoader behind `ImageDataModule`. Each Dataset fetches a whole batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from finetune.cache.frozen_pass import StoredOutputs
from finetune.cache.images import ImageCache
from finetune.cache.keys import as_ids
from finetune.data.augment import Augmenter
from finetune.data.decoding import Size
from finetune.model.network import CachedBatch
from finetune.training import devices
from finetune.training.losses import TeacherOutputs
from finetune.training.samplers import IndexBatch
from finetune.training.workers import WorkerLoader, workers_pay_off
from finetune.utils.batching import batched
from finetune.utils.launcher import cores_for_this_process

_MOST_WORKERS_TO_DECODE = 12
_MOST_WORKERS_TO_COPY = 4


class ImagesToAugment(NamedTuple):
    """uint8 images, with the random numbers by which they are augmented once they are on the device."""

    images: Tensor
    draws: Tensor
    size: Size


class OnDeviceRows(NamedTuple):
    """Row numbers in one of the tables of `OnDeviceFeatures`."""

    indices: Tensor
    table: int


class OnDeviceFeatures:
    """Pooled features that are kept in a GPU's memory, so that a step of the head copies only row numbers there."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[StoredOutputs, Tensor]] = {}

    def make_fetcher(self, features: StoredOutputs, device: torch.device) -> Callable[[np.ndarray], Any]:
        """Return the function by which a loader fetches rows. If the device has no room, it reads the store."""
        key = id(features)
        if key not in self._tables:
            present = features.rows.present
            width = features.layout.used
            if not devices.has_room_for(4 * len(present) * width, device):
                return features.__getitem__
            table = torch.zeros(len(present), width, device=device)
            for indices in batched(np.flatnonzero(present)):
                table[indices] = features.pooled(indices).to(device)
            self._tables[key] = (features, table)  # holding the features keeps their id from being used again
        return partial(_to_row_numbers, key)

    def look_up(self, rows: OnDeviceRows) -> CachedBatch:
        _, table = self._tables[rows.table]
        return CachedBatch(table[rows.indices])

    def clear(self) -> None:
        self._tables.clear()


def _to_row_numbers(table: int, indices: np.ndarray) -> OnDeviceRows:
    return OnDeviceRows(torch.from_numpy(indices.copy()), table)


@dataclass
class PlainBatches(Dataset[Any]):
    """Batches of whatever `fetch` gives for some indices: cached features, or unaugmented images."""

    fetch: Callable[[np.ndarray], Any]
    labels: np.ndarray
    row_bytes: int = 0  # 0 stands for rows that are too small to be worth a worker
    needs_decoding: bool = False
    teacher_outputs: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, batch: IndexBatch) -> tuple[Any, ...]:
        return self.fetch(batch.indices), *_gather_targets(self, batch.indices)


@dataclass
class AugmentedBatches(Dataset[Any]):
    """Batches of augmented training images. With `on_device`, a preset is left for the DataModule to apply there."""

    images: ImageCache
    labels: np.ndarray
    augmenter: Augmenter
    size: Size
    view_count: int | None
    on_device: bool
    teacher_outputs: np.ndarray | None = None

    @property
    def row_bytes(self) -> int:
        return self.images.row_bytes

    @property
    def needs_decoding(self) -> bool:
        """A user's transforms run on the CPU, and count as much as decoding."""
        return not self.images.is_stored or self.augmenter.transforms is not None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, batch: IndexBatch) -> tuple[Any, ...]:
        # Each view number gives other random draws. Without a fixed count, no number comes twice.
        view = batch.epoch % self.view_count if self.view_count else batch.epoch + (batch.repeat << 32)
        pixels = self.images.pixels(batch.indices)
        targets = _gather_targets(self, batch.indices)
        draws = self.augmenter.draws(as_ids(self.images.keys[batch.indices]), view)
        if self.on_device and self.augmenter.transforms is None:
            return ImagesToAugment(pixels, draws, self.size), *targets
        return self.augmenter(pixels, draws, self.size), *targets


def _gather_targets(batches: PlainBatches | AugmentedBatches, indices: np.ndarray) -> tuple[Any, ...]:
    """Return what follows a batch's inputs: the labels, and the teacher's outputs if those are stored."""
    labels = torch.from_numpy(batches.labels[indices])
    if batches.teacher_outputs is None:
        return (labels,)
    return labels, TeacherOutputs(torch.from_numpy(batches.teacher_outputs[indices]))


class _FinalSampler(DistributedSampler[IndexBatch], SequentialSampler):
    """Hands on batches that are already this rank's, and already in their final order.

    Lightning would replace any other kind of sampler, under DDP or with `overfit_batches`.
    """

    def __init__(self, batches: Any, unpadded_count: int | None) -> None:
        self.batches = batches
        self.unpadded_count = unpadded_count

    def __iter__(self) -> Iterator[IndexBatch]:  # type: ignore[override]
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


def count_workers(dataset: PlainBatches | AugmentedBatches, batch_count: int, device: torch.device, ranks: int) -> int:
    """Choose `num_workers: auto`. On a CPU only decoding is worth the cores, but a GPU waits even for a copy."""
    useful = 0
    if dataset.needs_decoding:
        useful = _MOST_WORKERS_TO_DECODE
    elif dataset.row_bytes and devices.is_accelerator(device):
        useful = _MOST_WORKERS_TO_COPY
    if not workers_pay_off(batch_count):
        return 0
    return max(0, min(useful, cores_for_this_process(ranks) - 1))


def make_loader(
    dataset: Dataset[Any], batches: Any, unpadded_count: int | None, workers: int, pin_memory: bool
) -> DataLoader[Any]:
    return WorkerLoader(
        dataset,
        batch_size=None,
        sampler=_FinalSampler(batches, unpadded_count),
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin_memory,
        generator=torch.Generator(),  # or each loader would take a draw from the model's random numbers
    )


def count_unpadded(loader: Any) -> int | None:
    """Count the images that a loader gives this rank, without those that only pad it. None if none do."""
    sampler = getattr(loader, "sampler", None)
    if isinstance(sampler, _FinalSampler):
        return sampler.unpadded_count
    if isinstance(sampler, DistributedSampler) and not sampler.drop_last:
        return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return None


def _unchanged(batch: Any) -> Any:
    return batch
