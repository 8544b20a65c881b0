"""Deciding what a fit trains on: the augmentation, the batch size, the views, and which of them the cache serves."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytorch_lightning as pl

from finetune.cache.features import FeatureCache, augment_sample
from finetune.config.data import DataConfig
from finetune.data.augment import Augmenter
from finetune.data.dataset import ImageDataset
from finetune.data.decoding import Size
from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Network
from finetune.training import devices
from finetune.training.epoch_plan import (
    EpochPlan,
    ResizeStep,
    automatic_view_count,
    choose_view_count,
    find_batch_size,
    plan_resize_steps,
)
from finetune.training.samplers import TrainBatchSampler


@dataclass(frozen=True)
class AttachedModel:
    """What a `TransferLearningModel` hands to the DataModule. The DataModule only reads it."""

    network: Network
    freeze_plan: FreezePlan
    cache_limit: int | None  # in bytes; None if `model.cache` is off
    override: str | None  # a subclass's method that must be given images, such as "Mine.forward"
    teacher_needs_images: bool


class FitPlan:
    """Resolves the data settings that are `auto`, for one fit.

    Attributes:
        augmentation: `data.augment`, with auto decided.
        augmenter: It applies that augmentation.
        epochs: What each epoch trains on.
    """

    def __init__(
        self,
        settings: DataConfig,
        seed: int,
        model: AttachedModel | None,
        trainer: pl.Trainer | None,
        *,
        override: str | None,
        size: Size,
        image_count: int,
        batch_size: int | None,
        has_time_budget: bool,
    ) -> None:
        """Plan a fit on `image_count` images of this `size`. A `batch_size` of None is chosen for the device.

        `override` names a method of the user's, on the model or the DataModule, that must be given images.
        """
        self.settings = settings
        self.seed = seed
        self.model = model
        self.override = override
        self.augmentation: Any = settings.augment or "none"
        if settings.augment == "auto":
            self.augmentation = "light" if model is None or model.freeze_plan.trains_backbone else "none"
        self.augmenter = Augmenter(self.augmentation, settings.flip, seed)
        augment_sample(self.augmenter, size)  # a transform that fails does so before any long work
        self.epochs = self._plan_epochs(trainer, size, image_count, batch_size, has_time_budget)

    def _plan_epochs(
        self, trainer: pl.Trainer | None, size: Size, image_count: int, batch_size: int | None, has_time_budget: bool
    ) -> EpochPlan:
        model = self.model
        resize_steps: tuple[ResizeStep, ...] = ()
        automatic_views = None
        if model and trainer:
            network, freeze_plan = model.network, model.freeze_plan
            max_epochs = max(trainer.max_epochs or 0, 0)  # 0 stands for training that has no last epoch
            resize_steps = plan_resize_steps(self.settings, size, max_epochs, network, freeze_plan)
            if not batch_size:
                engine = devices.engine_of(trainer)
                device = trainer.strategy.root_device
                batch_size = find_batch_size(network, freeze_plan, engine, size, image_count, device)
            can_cache = model.cache_limit is not None and not self._find_obstacle_to_caching()
            # With progressive resizing or a time budget, each view might be used only once.
            if can_cache and not self.settings.progressive and not has_time_budget:
                automatic_views = automatic_view_count(freeze_plan, max_epochs)
        return EpochPlan(
            image_size=size,
            batch_size=batch_size or devices.USUAL_BATCH_SIZE,
            view_count=choose_view_count(self.settings, self.augmenter.is_random, automatic_views),
            resize_steps=resize_steps,
            batch_counts=tuple(self.settings.epoch_batches or ()),
        )

    def update_cache(self, cache: FeatureCache, epoch: int) -> bool:
        """Make the cache's plan fit this epoch, and return whether that took a new one.

        If the first plan cannot cache, `views: auto` is turned off, so each epoch augments anew.
        """
        is_first_plan = not cache.has_plan
        size = self.epochs.epoch(epoch).image_size
        augments = self.augmenter.is_random
        is_new = cache.update_plan(epoch, size, self.epochs.view_count, augments, self._find_obstacle_to_caching())
        if is_first_plan and cache.plan.reason_uncached and augments and self.settings.views == "auto":
            self.epochs = replace(self.epochs, view_count=None)  # they were fixed only for the cache
        return is_new

    def make_sampler(self, dataset: ImageDataset, epoch_number: int, shuffle_epoch: int) -> TrainBatchSampler:
        """Return an epoch's batches of training images, in the order that belongs to `shuffle_epoch`."""
        epoch = self.epochs.epoch(epoch_number)
        indices = dataset.all_training
        sampler = TrainBatchSampler(indices, epoch.batch_size, self.seed, shuffle_epoch, epoch.batch_count)
        if self.settings.balance == "sampling":
            strata = dataset.strata[indices]
            sampler.weights = 1 / np.bincount(strata)[strata]
        return sampler

    def _find_obstacle_to_caching(self) -> str | None:
        """Say why the training batches must be images, however much of the backbone is frozen."""
        if self.override:
            return f"{self.override} is overridden, so it gets the images"
        if self.model and self.model.teacher_needs_images:
            return "the teacher needs the images"
        if self.settings.mixes_images:
            return "mixup and cutmix make new images at every step"
        return None
