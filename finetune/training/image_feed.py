"""Feeding any model with uint8 images."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from finetune.cache.fingerprints import digest
from finetune.cache.images import ImageSet
from finetune.cache.store import Store
from finetune.data.decoding import PixelRange, Size
from finetune.data.labelled import LabelledImages
from finetune.machine import usable_cores
from finetune.training.loaders import Augmented, Fetched, Job, Shuffled, in_order, loader
from finetune.training.views import Views

if TYPE_CHECKING:
    from finetune.training.datamodule import ImageDataModule
    from finetune.training.module import TransferLearningModel

_FEWEST_BATCHES_FOR_WORKERS = 8  # below that, starting them takes longer than they save


class ImageFeed:
    def __init__(
        self,
        data: "ImageDataModule",
        images: LabelledImages,
        size: Size,
        pixel_range: PixelRange | None,
        stage: str,
        model: "TransferLearningModel | None" = None,
        store: Store | None = None,
    ) -> None:
        self.data, self.images, self.size, self.stage, self.store = data, images, size, stage, store
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if data.seed is None else data.seed
        self.pixel_range, self.is_prepared = pixel_range, False
        if stage == "fit":
            self.views = Views(data, model, size, self.seed)

    @cached_property
    def pixels(self) -> ImageSet:
        return ImageSet(self.images.images, self.size, self.pixel_range, self.store)

    def prepare(self) -> None:
        """Read every image once, leave out the unreadable ones, and split."""
        if not self.is_prepared:
            self._first_pass()
            signatures = self.pixels.signatures()
            self.images.settle(self.pixels.problems, signatures, self.data.val_fraction, self.seed)
            self.is_prepared = True

    @cached_property
    def split_digest(self) -> str:
        """Of which images train and which validate."""
        self.prepare()
        return digest(
            [np.sort(self.pixels.keys[each]).tobytes().hex() for each in (self.images.train, self.images.val)]
        ).hex()

    def train_loader(self, epoch: int) -> DataLoader[Any]:
        self.prepare()
        batches = self._training_batches(epoch)
        jobs = Shuffled(
            self.images.train, self.views.batch_size(epoch), self.seed, epoch, advances=not self.data.trainer
        )
        if self.data.balance == "sampling":
            strata = self.images.strata[self.images.train]
            jobs.weights = 1 / np.bincount(strata)[strata]
        if self.data.pace:
            jobs.batches = self.data.pace(epoch, lambda: batches[next(iter(jobs))], jobs.per_lap)
        decodes = isinstance(batches, Augmented) and (
            not self.pixels.is_stored or bool(self.views.augmenter.transforms)
        )
        return self._loader(batches, jobs, decodes)

    def scoring_loader(self, split: str, epoch: int) -> DataLoader[Any]:
        self.prepare()
        batches = Fetched(self.pixels.pixels, self.images.labels)
        return self._loader(batches, self._scoring_jobs(split), decodes=not self.pixels.is_stored)

    def _first_pass(self) -> None:
        """Work that decodes every image anyway, and so spares the check."""

    def _training_batches(self, epoch: int) -> Any:
        views, on_device = self.views, self.data.trainer is not None
        return Augmented(self.pixels, self.images.labels, views.augmenter, views.size(epoch), views.count, on_device)

    def _scoring_jobs(self, split: str) -> list[Job]:
        return in_order(getattr(self.images, split), self.data.batch_size)

    def _loader(self, batches: Dataset[Any], jobs: Any, decodes: bool) -> DataLoader[Any]:
        workers = self.data.num_workers
        if workers == "auto":
            workers = min(usable_cores() - 1, 8) if decodes and len(jobs) >= _FEWEST_BATCHES_FOR_WORKERS else 0
        on_cuda = self.data.trainer is not None and self.data.trainer.strategy.root_device.type == "cuda"
        return loader(batches, jobs, int(workers), pin_memory=on_cuda)
