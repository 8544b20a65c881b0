"""The LightningDataModule.

Each of Lightning's stages (fit, validate, test or predict) goes through three steps:

1. `_open` lists its images and hashes them. For a fit it also makes the `EpochPlan`.
2. `prepare` decodes every image once, runs the frozen pass if that is needed, and splits the dataset.
3. The `*_dataloader` hooks serve batches: cached features where `FeatureCache` has a plan for that, and else images.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from finetune.cache.features import CachePlan, FeatureCache, augment_sample
from finetune.cache.frozen_pass import StoredOutputs
from finetune.cache.images import ImageCache
from finetune.cache.store import Store
from finetune.config.data import DataConfig
from finetune.config.options import takes_options_of
from finetune.data.augment import Augmenter, mix
from finetune.data.dataset import ImageDataset
from finetune.data.decoding import PixelRange, Size
from finetune.data.sources import Sources
from finetune.model.engine import Engine
from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Network
from finetune.training import devices, lightning_compat, loaders, preprocessing, target_offsets
from finetune.training.epoch_plan import (
    EpochPlan,
    ResizeStep,
    automatic_view_count,
    choose_view_count,
    find_batch_size,
    plan_resize_steps,
)
from finetune.training.loaders import AugmentedBatches, ImagesToAugment, OnDeviceFeatures, OnDeviceRows, PlainBatches
from finetune.training.samplers import TrainBatchSampler, evaluation_batches
from finetune.training.stage_data import StageData
from finetune.training.subclassing import BATCH_HOOKS, describe_override
from finetune.utils import distributed
from finetune.utils.console import note
from finetune.utils.units import format_bytes

_LOADER_HOOKS = ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


@dataclass(frozen=True)
class AttachedModel:
    """What a `TransferLearningModel` hands to the DataModule. The DataModule only reads it."""

    network: Network
    freeze_plan: FreezePlan
    cache_limit: int | None  # in bytes; None if `model.cache` is off
    override: str | None  # a subclass's method that must be given images, such as "Mine.forward"
    has_teacher: bool


class ImageDataModule(lightning_compat.LightningDataModule):
    """Labelled images. A `TransferLearningModel` is served from the cache, and any other model gets uint8 images."""

    @takes_options_of(DataConfig)
    def __init__(self, *args: Any, **options: Any) -> None:
        """Take the options of the config's `data` section, which `finetune.config.data.DataConfig` declares."""
        super().__init__()
        settings = DataConfig(*args, **options)
        settings.validate()
        if settings.augment != "auto":
            Augmenter(settings.augment, settings.flip, 0)  # refuses a misspelt preset or transform now
        self.settings = settings
        self.batch_size = settings.batch_size  # `Tuner.scale_batch_size` sets this
        self.sources = Sources(settings)
        # What each split became, as a folder may hold all three.
        self.train = self.sources.given["train"]
        self.val = self.sources.given["val"]
        self.test = self.sources.given["test"]
        self.has_time_budget = False  # if so, the number of batches in an epoch is not known beforehand
        self.choose_engine: Callable[[FeatureCache], None] | None = None  # it is called before a fit's frozen pass

        self._attached: AttachedModel | None = None
        self._stages: dict[str, StageData] = {}
        self._on_device = OnDeviceFeatures()
        # These belong to a fit, and exist once that stage has been opened.
        self.augmenter: Augmenter
        self.epoch_plan: EpochPlan
        self.train_sampler: TrainBatchSampler | None = None  # the current epoch's

    @property
    def classes(self) -> list[str]:
        """The names of the classes or targets, in the order of the model's outputs."""
        return self.sources.classes

    @property
    def task(self) -> str:
        return self.sources.task.name

    @property
    def split_seed(self) -> int:
        """The seed of the split, the order and the augmentation."""
        if self.settings.seed is not None:
            return self.settings.seed
        return global_seed()

    @property
    def val_fraction(self) -> float:
        """The share of the training images that is held out. It is 0 if validation has a source of its own."""
        val = self.sources.given["val"]
        return float(val) if isinstance(val, int | float) else 0.0

    @property
    def augmentation(self) -> Any:
        """`data.augment`, with auto decided."""
        if self.settings.augment != "auto":
            return self.settings.augment or "none"
        model = self.attached_model
        return "light" if model is None or model.freeze_plan.trains_backbone else "none"

    @property
    def attached_model(self) -> AttachedModel | None:
        """The model that is being served, if it is a `TransferLearningModel`."""
        if self._attached and self.trainer and self._attached.network is self.trainer.lightning_module:
            return self._attached
        return None

    def attach(self, model: AttachedModel) -> None:
        """Serve this model from now on. `TransferLearningModel.setup` calls this."""
        self._attached = model

    # ---- Lightning's hooks

    def setup(self, stage: str | None = None) -> None:
        # No image is read yet. That waits until the model is on its device, and any checkpoint has been loaded.
        stage = stage or "fit"
        self._stages.pop(stage, None)
        self._on_device.clear()
        if stage == "fit":
            self.choose_engine = None  # the last fit's
        distributed.use_process_group(self.trainer is not None and self.trainer.world_size > 1)
        if stage == "fit" and self.trainer:
            lightning_compat.reload_dataloaders_every_epoch(self.trainer)  # each has its own order and plan

    def train_dataloader(self) -> DataLoader[Any]:
        self.prepare("fit")
        dataset, self.train_sampler = self.training_batches(self._epoch)
        if self.trainer:
            self.train_sampler.skip = lightning_compat.batches_to_skip(self.trainer)
        return self._make_loader(dataset, self.train_sampler, self.train_sampler.batch_size)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        is_fitting = self.trainer is None or self.trainer.state.fn != "validate"
        loader = self._evaluation_loader("fit" if is_fitting else "validate", "val")
        return loader if len(loader) else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test", "test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("predict", "test")

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Do the work that was left for the device: looking up features, augmenting, and mixup or cutmix."""
        inputs = self.finish_inputs(batch[0])
        if not (self.trainer and self.trainer.training and self.settings.mixes_images):
            return inputs, *batch[1:]
        batch_number = lightning_compat.batch_number(self.trainer)
        seed = [self.split_seed, self._shuffle_epoch(self._epoch), batch_number, distributed.rank()]
        images, mixed = mix(inputs, batch[1], self.settings.mixup, self.settings.cutmix, seed)
        return images, batch[1], mixed

    def finish_inputs(self, inputs: Any) -> Any:
        """Turn what a loader sent to the device into what the model takes."""
        if isinstance(inputs, ImagesToAugment):
            return self.augmenter(inputs.images, inputs.draws, inputs.size)
        if isinstance(inputs, OnDeviceRows):
            return self._on_device.look_up(inputs)
        return inputs

    # ---- Step 1: listing and planning

    def plan_fit(self) -> None:
        """Decide every `auto` of the data. This hashes the files and reserves disk space, but decodes no image."""
        assert self.trainer is not None
        if not self.prepared("fit"):
            self.plan_cache(lightning_compat.first_epoch(self.trainer))

    def choose_preprocessing(self, stage: str) -> tuple[Size, PixelRange | None]:
        """Decide the image size and the pixel range. A trained model keeps its own."""
        model = self.attached_model
        if model is None:
            size = preprocessing.size_without_backbone(self.settings, self.sources)
            return size, preprocessing.choose_pixel_range(self.settings, self.sources, None, is_fitting=True)
        is_fitting = stage == "fit"
        images = self.sources.listing(self._splits_of(stage)[0]).images
        size = preprocessing.choose_size(self.settings, images, model.network, model.freeze_plan.structure, is_fitting)
        own_range = model.network.architecture.pixel_range
        return size, preprocessing.choose_pixel_range(self.settings, self.sources, own_range, is_fitting)

    def _splits_of(self, stage: str) -> list[str]:
        """Name the sources that a stage reads."""
        if stage in ("test", "predict"):
            return ["test"]
        if not self.sources.has("val"):
            return ["train"]
        return ["train", "val"] if stage == "fit" else ["val"]

    def _open(self, stage: str) -> StageData:
        if stage in self._stages:
            return self._stages[stage]
        model = self.attached_model
        if model:
            self.sources.expect(model.network.task, model.network.classes)
        listings = {split: self.sources.listing(split) for split in self._splits_of(stage)}
        if model:
            dataset = ImageDataset.from_listings(listings, model.network.classes, model.network.task)
        else:
            dataset = ImageDataset.from_listings(listings, self.classes, self.sources.task)
        offsets = model.network.architecture.target_offsets if model else None
        batch_labels = dataset.task.subtract_offsets(dataset.labels, offsets)
        # The split follows the labels that the model sees, so a stored run is split as it was when it started.
        dataset = replace(dataset, strata=dataset.task.strata(batch_labels))
        if stage == "fit":
            target_offsets.announce(dataset, offsets)

        if model and stage == "fit":  # the module has chosen these in its `setup`
            size = model.network.architecture.image_size
            pixel_range = model.network.architecture.pixel_range
            assert size is not None
        else:
            size, pixel_range = self.choose_preprocessing(stage)
        batch_size = self._fixed_batch_size or devices.USUAL_BATCH_SIZE
        if stage == "fit":
            self._plan_epochs(size, len(dataset.sources["train"]))
            batch_size = self.epoch_plan.batch_size

        store = None
        if model and model.cache_limit is not None:
            store = Store.shared(model.cache_limit)
        images = ImageCache(dataset.images, size, pixel_range, store)
        features = None
        if model:
            features = FeatureCache(model.network, model.freeze_plan, images, store, self._engine, batch_size)
        self._stages[stage] = StageData(dataset, images, features, batch_labels)
        return self._stages[stage]

    def _plan_epochs(self, size: Size, image_count: int) -> None:
        self.augmenter = Augmenter(self.augmentation, self.settings.flip, self.split_seed)
        augment_sample(self.augmenter, size)  # a transform that fails does so before any long work
        self.train_sampler = None

        model = self.attached_model
        resize_steps: tuple[ResizeStep, ...] = ()
        batch_size = self._fixed_batch_size
        automatic_views = None
        if model:
            network, freeze_plan = model.network, model.freeze_plan
            resize_steps = plan_resize_steps(self.settings, size, self._max_epochs, network, freeze_plan)
            batch_size = batch_size or find_batch_size(
                network, freeze_plan, self._engine, size, image_count, self._device
            )
            can_cache = model.cache_limit is not None and not self._obstacle_to_caching()
            # With progressive resizing or a time budget, each view might be used only once.
            if can_cache and not self.settings.progressive and not self.has_time_budget:
                automatic_views = automatic_view_count(freeze_plan, self._max_epochs)
        self.epoch_plan = EpochPlan(
            image_size=size,
            batch_size=batch_size or devices.USUAL_BATCH_SIZE,
            view_count=choose_view_count(self.settings, self.augmenter.is_random, automatic_views),
            resize_steps=resize_steps,
            batch_counts=tuple(self.settings.epoch_batches or ()),
        )

    def plan_cache(self, epoch: int) -> CachePlan:
        """Make the cache's plan fit this epoch.

        If the first plan cannot cache, `views: auto` is turned off in the `EpochPlan`, so each epoch augments anew.
        """
        features = self._open("fit").features
        if features is None:
            return CachePlan()
        is_first_plan = not features.has_plan
        size = self.epoch_plan.epoch(epoch).image_size
        augments = self.augmenter.is_random
        if features.update_plan(epoch, size, self.epoch_plan.view_count, augments, self._obstacle_to_caching()):
            self._on_device.clear()
        if is_first_plan and features.plan.reason_uncached and augments and self.settings.views == "auto":
            self.epoch_plan = replace(self.epoch_plan, view_count=None)  # they were fixed only for the cache
        return features.plan

    def _obstacle_to_caching(self) -> str | None:
        """Say why the training batches must be images, however much of the backbone is frozen."""
        if self._override:
            return f"{self._override} is overridden, so it gets the images"
        if self.attached_model and self.attached_model.has_teacher:
            return "the teacher needs the images"
        if self.settings.mixes_images:
            return "mixup and cutmix make new images at every step"
        return None

    # ---- Step 2: decoding, the frozen pass and the split

    def prepare(self, stage: str, needs_features: bool = False) -> StageData:
        """Decode every image, run the backbone over them if needed, leave out the unreadable ones, and split.

        This is the long step of a default fit. A later call returns the same result.
        `needs_features` says that the caller will use the pooled features, as the linear probe does.
        """
        data = self._open(stage)
        if data.dataset.is_split:
            return data
        if data.features:
            self._fill_cache(stage, data.features, needs_features)
        descriptors = data.images.descriptors()
        dataset = data.dataset.split(data.images.problems, descriptors, self.val_fraction, self.split_seed)
        self._stages[stage] = replace(data, dataset=dataset)
        return self._stages[stage]

    def _fill_cache(self, stage: str, cache: FeatureCache, needs_features: bool) -> None:
        """Make the passes that are needed anyway. They find the unreadable files, so that no other pass has to."""
        if stage == "fit":
            assert self.trainer is not None
            if self.choose_engine:
                self.choose_engine(cache)
            plan = self.plan_cache(lightning_compat.first_epoch(self.trainer))
            serves_features = plan.serves_pooled_features
            rereads_pixels = cache.freeze_plan.trains_backbone or not serves_features
            if rereads_pixels:
                _store_decoded_images(cache.images, cache.store)
        else:
            serves_features = not self._override
        if needs_features or serves_features:
            self._report_cache_hits(cache.extract_features())

    @property
    def fit_data(self) -> StageData:
        """The training and validation images. `prepare("fit")` must have been called."""
        data = self.prepared("fit")
        assert data is not None
        return data

    def prepared(self, stage: str) -> StageData | None:
        """Return a stage's data if `prepare` has been called for it."""
        data = self._stages.get(stage)
        return data if data and data.dataset.is_split else None

    def invalidate_features(self) -> None:
        """Forget the training and validation images' pooled features, because the backbone has changed."""
        features = self._stages["fit"].features
        if features:
            features.invalidate_features()
        self._on_device.clear()

    def _report_cache_hits(self, features: StoredOutputs) -> None:
        computed = features.rows.computed_count
        hits = int(features.rows.present.sum()) - computed
        if hits > 0 and self.trainer and not self.trainer.global_step:
            note(f"Features: {hits:,} from the cache, {computed:,} computed.")

    # ---- Step 3: batches

    def training_batches(self, epoch_number: int) -> tuple[PlainBatches | AugmentedBatches, TrainBatchSampler]:
        """Return an epoch's batches and their order. What the cache lacks for them is computed now."""
        data = self.prepare("fit")
        if self._fixed_batch_size:
            self.epoch_plan = replace(self.epoch_plan, batch_size=self._fixed_batch_size)
        cache_plan = self.plan_cache(epoch_number)
        epoch = self.epoch_plan.epoch(epoch_number)
        shuffle_epoch = self._shuffle_epoch(epoch_number)
        labels = data.batch_labels
        train = data.dataset.train

        batches: PlainBatches | AugmentedBatches
        if data.features is None or cache_plan.serves_images:
            # A user's hook could come before our own, or replace it, so then nothing is left to do on the device.
            on_device = self.trainer is not None and not self.find_batch_hook(self.trainer.lightning_module)
            view_count = self.epoch_plan.view_count
            batches = AugmentedBatches(data.images, labels, self.augmenter, epoch.image_size, view_count, on_device)
        elif cache_plan.serves_pooled_features:
            batches = self._cached_batches(data.features.extract_features(), labels)
        else:
            view = self.epoch_plan.epoch(shuffle_epoch).view
            assert view is not None
            batches = self._cached_batches(data.features.extract_view(train, view, self.augmenter), labels)
        return batches, self.make_train_sampler(epoch_number)

    def make_train_sampler(self, epoch_number: int) -> TrainBatchSampler:
        """Return the order of an epoch's batches. `prepare("fit")` must have been called."""
        dataset = self.fit_data.dataset
        epoch = self.epoch_plan.epoch(epoch_number)
        shuffle_epoch = self._shuffle_epoch(epoch_number)
        sampler = TrainBatchSampler(dataset.train, epoch.batch_size, self.split_seed, shuffle_epoch, epoch.batch_count)
        sampler.advances_epoch = self.trainer is None
        if self.settings.balance == "sampling":
            strata = dataset.strata[dataset.train]
            sampler.weights = 1 / np.bincount(strata)[strata]
        return sampler

    def _evaluation_loader(self, stage: str, split: str) -> DataLoader[Any]:
        data = self.prepare(stage)
        cached = self._cached_for_evaluation(stage, data)
        if cached is None:
            images = data.images
            dataset = PlainBatches(images.pixels, data.batch_labels, images.row_bytes, not images.is_stored)
        else:
            dataset = self._cached_batches(cached, data.batch_labels)
        batch_size = self._fixed_batch_size or devices.USUAL_BATCH_SIZE
        if stage == "fit" and not self._fixed_batch_size:
            batch_size = self.epoch_plan.batch_size
        batches, unpadded_count = evaluation_batches(data.dataset.indices(split), batch_size)
        return self._make_loader(dataset, batches, batch_size, unpadded_count)

    def _cached_for_evaluation(self, stage: str, data: StageData) -> StoredOutputs | None:
        """Return as much of the backbone's work on the unaugmented images as can be cached."""
        features = data.features
        if features is None or self._override:
            return None
        if stage != "fit":
            return features.extract_features()
        plan = self.plan_cache(self._epoch)
        if features.store and features.freeze_plan.is_fully_frozen(self._epoch):
            return features.extract_features()
        if plan.frozen_part and plan.frozen_part.size == data.images.size:
            return features.extract_unaugmented(data.dataset.val)
        return None

    def _cached_batches(self, cached: StoredOutputs, labels: np.ndarray) -> PlainBatches:
        if cached.layout.cut:
            return PlainBatches(cached.__getitem__, labels, cached.layout.bytes)
        return PlainBatches(self._on_device.make_fetcher(cached, self._device), labels)

    def _make_loader(
        self, dataset: PlainBatches | AugmentedBatches, batches: Any, batch_size: int, unpadded_count: int | None = None
    ) -> DataLoader[Any]:
        local_ranks = self.trainer.num_devices if self.trainer else 1
        workers = self.settings.num_workers
        if workers == "auto":
            workers = loaders.count_workers(dataset, len(batches), self._device, local_ranks)
        batch_bytes = max(1, dataset.row_bytes) * batch_size
        workers = devices.workers_that_fit(int(workers), batch_bytes * local_ranks)
        return loaders.make_loader(dataset, batches, unpadded_count, workers, pin_memory=self._device.type == "cuda")

    # ---- What the Trainer and subclasses decide

    @property
    def _fixed_batch_size(self) -> int | None:
        return None if self.batch_size == "auto" else int(self.batch_size)

    @property
    def _override(self) -> str | None:
        """A method of the user's, on the model or here, that must be given images and not cached features."""
        if self.attached_model and self.attached_model.override:
            return self.attached_model.override
        return describe_override(type(self), ImageDataModule, (*BATCH_HOOKS, *_LOADER_HOOKS))

    def find_batch_hook(self, module: Any) -> str | None:
        """Name a hook of the user's, here or on the module, that can change the training batches."""
        own_hook = describe_override(type(self), ImageDataModule, (*BATCH_HOOKS, "train_dataloader"))
        if own_hook or module is None:
            return own_hook
        package = pl if isinstance(module, pl.LightningModule) else lightning_compat.package_of(self.trainer)
        base = lightning_compat.LightningModule if isinstance(module, Network) else package.LightningModule
        return describe_override(type(module), base, BATCH_HOOKS)

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    @property
    def _engine(self) -> Engine:
        assert self.trainer is not None
        return engine_of(self.trainer)

    @property
    def _max_epochs(self) -> int:
        """0 stands for training that has no last epoch."""
        return max(self.trainer.max_epochs or 0, 0) if self.trainer else 0

    @property
    def _epoch(self) -> int:
        return lightning_compat.epoch_of_next_batch(self.trainer) if self.trainer else 0

    def _shuffle_epoch(self, epoch: int) -> int:
        """With `overfit_batches`, every epoch has the first one's order and augmentation."""
        return 0 if getattr(self.trainer, "overfit_batches", 0) else epoch


def global_seed() -> int:
    """Return the seed of Lightning's `seed_everything`, or 0 if that has not been called."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def engine_of(trainer: pl.Trainer) -> Engine:
    """Return the engine that runs the frozen pass in the Trainer's precision."""
    plugin = trainer.precision_plugin
    return Engine(str(plugin.precision), plugin.forward_context)


def find_datamodule(trainer: pl.Trainer) -> ImageDataModule | None:
    """Return the ImageDataModule that serves the Trainer's model. None means that the loaders are the user's own."""
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, ImageDataModule) and data.attached_model else None


def batch_share(trainer: pl.Trainer, batch: Any, batch_index: int) -> tuple[float, int]:
    """Return this rank's share of a training batch, and the size of that batch over all ranks."""
    data = find_datamodule(trainer)
    if data and data.train_sampler:
        return data.train_sampler.batch_share(batch_index)
    if isinstance(batch, tuple | list):
        size = len(batch[1])
    else:
        size = pl.utilities.data.extract_batch_size(batch)
    return 1 / distributed.world_size(), size * distributed.world_size()


def _store_decoded_images(images: ImageCache, store: Store | None) -> None:
    if store is None:
        return
    count = len(images.keys)
    if store.reserve(count, images.row_bytes):
        images.store_decoded(store)
        return
    needed = format_bytes(count * images.row_bytes)
    note(f"Images are decoded every epoch: {needed} do not fit model.cache_limit or the disk.")
