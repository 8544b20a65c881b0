"""Feeding any model with uint8 images."""

import hashlib
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from finetune.cache.images import ImageCache
from finetune.cache.keys import digest
from finetune.cache.store import Store
from finetune.data.dataset import ImageDataset
from finetune.data.decoding import PixelRange, Size
from finetune.training import devices
from finetune.training.loaders import Augmented, Fetched, Shuffled, Unaugmented, loader, own_in_order
from finetune.training.views import Views
from finetune.training.workers import workers_pay_off
from finetune.utils.launcher import cores_for_this_process

if TYPE_CHECKING:
    from finetune.training.datamodule import ImageDataModule
    from finetune.training.module import TransferLearningModel

_WORKERS_TO_DECODE, _WORKERS_TO_COPY = 12, 4


class ImageFeed:
    def __init__(
        self,
        data: "ImageDataModule",
        images: ImageDataset,
        size: Size,
        pixel_range: PixelRange | None,
        stage: str,
        model: "TransferLearningModel | None" = None,
        store: Store | None = None,
    ) -> None:
        self.data, self.images, self.size, self.stage, self.store = data, images, size, stage, store
        self.seed = data.chosen_seed
        self.pixel_range, self.is_prepared = pixel_range, False
        self.jobs: Shuffled | None = None  # those of the current epoch
        if stage == "fit":
            self.views = Views(data, model, size, self.seed)

    @cached_property
    def pixels(self) -> ImageCache:
        return ImageCache(self.images.images, self.size, self.pixel_range, self.store)

    def prepare(self) -> None:
        """Read every image once, leave out the unreadable ones, and split."""
        if not self.is_prepared:
            self._first_pass()
            signatures = self.pixels.descriptors()
            self.images = self.images.split(self.pixels.problems, signatures, self.data.val_fraction, self.seed)
            self.is_prepared = True

    @cached_property
    def batch_size(self) -> int:
        return 32 if self.data.batch_size == "auto" else int(self.data.batch_size)

    @cached_property
    def split_digest(self) -> str:
        """Of which images train and which validate, in which order and with which labels."""
        self.prepare()
        parts = (
            each[at] for at in (self.images.train, self.images.val) for each in (self.pixels.keys, self.images.labels)
        )
        return digest([hashlib.sha256(part.tobytes()).hexdigest() for part in parts]).hex()

    def train_loader(self, epoch: int, skip: int) -> DataLoader[Any]:
        self.prepare()
        batches, size = self._training_batches(epoch), self.views.batch_size(epoch) or self.batch_size
        self.jobs = jobs = Shuffled(
            self.images.train, size, self.seed, epoch, advances=not self.data.trainer, skip=skip
        )
        if self.data.balance == "sampling":
            strata = self.images.strata[self.images.train]
            jobs.weights = 1 / np.bincount(strata)[strata]
        if self.data.pace:
            self.data.pace(epoch, lambda: batches[next(iter(jobs))], jobs.per_lap)
        if planned := self.data.epoch_batches:
            jobs.batches = planned[min(epoch, len(planned) - 1)]
        return self._loader(batches, jobs, None)

    def scoring_loader(self, split: str, epoch: int) -> DataLoader[Any]:
        self.prepare()
        return self._loader(self._scoring_batches(epoch), *own_in_order(getattr(self.images, split), self.batch_size))

    def on_device(self, inputs: Any) -> Any:
        """A batch's inputs after the work that was left for the device."""
        return self.views.augmenter(*inputs) if isinstance(inputs, Unaugmented) else inputs

    def _first_pass(self) -> None:
        """Work that decodes every image anyway, and so spares the check."""

    def _training_batches(self, epoch: int) -> Any:
        views, on_device = self.views, self.data.trainer is not None
        return Augmented(self.pixels, self.images.labels, views.augmenter, views.size(epoch), views.count, on_device)

    def _scoring_batches(self, epoch: int) -> Any:
        return Fetched(self.pixels.pixels, self.images.labels, row_bytes=self.pixels.row_bytes)

    def _loader(self, batches: Any, jobs: Any, own_images: int | None) -> DataLoader[Any]:
        trainer, workers = self.data.trainer, self.data.num_workers
        device, sharing = (trainer.strategy.root_device, trainer.num_devices) if trainer else (torch.device("cpu"), 1)
        if workers == "auto":
            most = self._useful_workers(batches, device) if workers_pay_off(len(jobs)) else 0
            workers = max(0, min(most, cores_for_this_process(sharing) - 1))
        size = getattr(jobs, "batch_size", self.batch_size)
        workers = devices.workers_that_fit(int(workers), max(1, batches.row_bytes) * size * sharing)
        return loader(batches, jobs, own_images, workers, pin_memory=device.type == "cuda")

    def _useful_workers(self, batches: Any, device: torch.device) -> int:
        """A GPU waits even for stored rows to be copied. On a CPU, only decoding is worth the cores."""
        is_images = isinstance(batches, Augmented) or batches.fetch == self.pixels.pixels
        if (is_images and not self.pixels.is_stored) or (
            isinstance(batches, Augmented) and batches.augmenter.transforms
        ):
            return _WORKERS_TO_DECODE
        return _WORKERS_TO_COPY if batches.row_bytes and devices.is_accelerator(device) else 0
