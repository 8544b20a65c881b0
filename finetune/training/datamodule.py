"""The LightningDataModule.

Each of Lightning's stages (fit, validate, test or predict) goes through three steps:

1. `_open` lists its images and hashes them. For a fit it also makes the `FitPlan`.
2. `prepare` decodes every image once, runs the frozen pass if that is needed, and splits the dataset.
3. The `*_dataloader` hooks serve batches: cached features where `FeatureCache` has a plan for that, and else images.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from finetune.cache.features import CachePlan, FeatureCache
from finetune.cache.frozen_pass import StoredOutputs
from finetune.cache.images import ImageCache
from finetune.cache.store import Store
from finetune.config.data import DataConfig
from finetune.config.options import takes_options_of
from finetune.data.augment import Augmenter, mix
from finetune.data.dataset import append_zeros
from finetune.data.sources import Sources
from finetune.model.network import Network
from finetune.training import devices, lightning_compat, loaders
from finetune.training.devices import engine_of
from finetune.training.fit_plan import AttachedModel, FitPlan
from finetune.training.loaders import AugmentedBatches, ImagesToAugment, OnDeviceFeatures, OnDeviceRows, PlainBatches
from finetune.training.preprocessing import choose_preprocessing
from finetune.training.samplers import TrainBatchSampler, evaluation_batches
from finetune.training.stage_data import StageData, list_images, split_without_corrections
from finetune.training.subclassing import BATCH_HOOKS, describe_override
from finetune.training.unlabelled import UnlabelledImages
from finetune.utils import distributed
from finetune.utils.console import note

_LOADER_HOOKS = ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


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
        self.unlabelled: UnlabelledImages | None = None  # a fit trains on these too, with a teacher's labels

        self._attached: AttachedModel | None = None
        self._stages: dict[str, StageData] = {}
        self._on_device = OnDeviceFeatures()
        # These belong to a fit, and exist once that stage has been opened.
        self.fit_plan: FitPlan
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
            self.unlabelled = None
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
            return self.fit_plan.augmenter(inputs.images, inputs.draws, inputs.size)
        if isinstance(inputs, OnDeviceRows):
            return self._on_device.look_up(inputs)
        return inputs

    # ---- Step 1: listing and planning

    def plan_fit(self) -> None:
        """Decide every `auto` of the data. This hashes the files and reserves disk space, but decodes no image."""
        assert self.trainer is not None
        if not self.prepared("fit"):
            self.plan_cache(lightning_compat.first_epoch(self.trainer))

    def plan_cache(self, epoch: int) -> CachePlan:
        """Make the cache's plan fit this epoch, and return it."""
        features = self._open("fit").features
        if features is None:
            return CachePlan()
        if self.fit_plan.update_cache(features, epoch):
            self._on_device.clear()
        return features.plan

    def _open(self, stage: str) -> StageData:
        if stage in self._stages:
            return self._stages[stage]
        model = self.attached_model
        network = model.network if model else None
        classes = network.classes if network else self.classes
        dataset, batch_labels = list_images(stage, self.sources, classes, network)
        unlabelled = self.unlabelled.images if self.unlabelled and stage == "fit" else []
        if unlabelled:
            dataset = dataset.with_unlabelled(unlabelled)
            batch_labels = append_zeros(batch_labels, len(unlabelled))
        if network and stage == "fit":  # the module has chosen these in its `setup`
            size, pixel_range = network.architecture.image_size, network.architecture.pixel_range
            assert size is not None
        else:
            size, pixel_range = choose_preprocessing(stage, self.settings, self.sources, network)

        if stage == "fit":
            self.train_sampler = None
            self.fit_plan = FitPlan(
                self.settings,
                self.split_seed,
                model,
                self.trainer,
                override=self._override,
                size=size,
                image_count=len(dataset.sources["train"]) + len(unlabelled),
                batch_size=self._fixed_batch_size,
                has_time_budget=self.has_time_budget,
            )

        store = None
        if model and model.cache_limit is not None:
            store = Store.shared(model.cache_limit)
        images = ImageCache(dataset.images, size, pixel_range, store)
        features = None
        if model:
            assert self.trainer is not None
            engine = engine_of(self.trainer)
            features = FeatureCache(model.network, model.freeze_plan, images, store, engine, self._batch_size_of(stage))
        self._stages[stage] = StageData(dataset, images, features, batch_labels)
        return self._stages[stage]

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
        earlier = None
        if self.settings.corrections is not None and self.val_fraction and "train" in data.dataset.sources:
            store = data.features.store if data.features else None
            earlier = split_without_corrections(self.sources, data, store, self.val_fraction, self.split_seed)
        data = data.split(self.val_fraction, self.split_seed, earlier)
        if self.unlabelled and stage == "fit":
            data = self.unlabelled.label(data, self.sources, data.feature_cache.store)
        self._stages[stage] = data
        return data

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
                cache.store_decoded_images()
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
        plan = self.fit_plan
        if self._fixed_batch_size:
            plan.epochs = replace(plan.epochs, batch_size=self._fixed_batch_size)
        cache_plan = self.plan_cache(epoch_number)
        labels = data.batch_labels

        batches: PlainBatches | AugmentedBatches
        if data.features is None or cache_plan.serves_images:
            # A user's hook could come before our own, or replace it, so then nothing is left to do on the device.
            on_device = self.trainer is not None and not self.find_batch_hook(self.trainer.lightning_module)
            size = plan.epochs.epoch(epoch_number).image_size
            batches = AugmentedBatches(data.images, labels, plan.augmenter, size, plan.epochs.view_count, on_device)
        elif cache_plan.serves_pooled_features:
            batches = self._cached_batches(data.features.extract_features(), labels)
        else:
            view = plan.epochs.epoch(self._shuffle_epoch(epoch_number)).view
            assert view is not None
            activations = data.features.extract_view(data.dataset.all_training, view, plan.augmenter)
            batches = self._cached_batches(activations, labels)
        # Mixing, or the user's code, may change what an image shows. The teacher must then see the batch itself.
        if not self._override and not self.settings.mixes_images:
            batches.teacher_outputs = data.teacher_outputs
        return batches, self.make_train_sampler(epoch_number)

    def make_train_sampler(self, epoch_number: int) -> TrainBatchSampler:
        """Return the order of an epoch's batches. `prepare("fit")` must have been called."""
        sampler = self.fit_plan.make_sampler(self.fit_data.dataset, epoch_number, self._shuffle_epoch(epoch_number))
        sampler.advances_epoch = self.trainer is None
        return sampler

    def _evaluation_loader(self, stage: str, split: str) -> DataLoader[Any]:
        data = self.prepare(stage)
        cached = self._cached_for_evaluation(stage, data)
        if cached is None:
            images = data.images
            dataset = PlainBatches(images.pixels, data.batch_labels, images.row_bytes, not images.is_stored)
        else:
            dataset = self._cached_batches(cached, data.batch_labels)
        batch_size = self._batch_size_of(stage)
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

    def _batch_size_of(self, stage: str) -> int:
        automatic = self.fit_plan.epochs.batch_size if stage == "fit" else devices.USUAL_BATCH_SIZE
        return self._fixed_batch_size or automatic

    @property
    def _override(self) -> str | None:
        """A method of the user's, on the model or here, that must be given images and not cached features."""
        if self.attached_model and self.attached_model.override:
            return self.attached_model.override
        return describe_override(type(self), ImageDataModule, (*BATCH_HOOKS, *_LOADER_HOOKS))

    @property
    def overrides_train_dataloader(self) -> bool:
        return describe_override(type(self), ImageDataModule, ("train_dataloader",)) is not None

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
    def _epoch(self) -> int:
        return lightning_compat.epoch_of_next_batch(self.trainer) if self.trainer else 0

    def _shuffle_epoch(self, epoch: int) -> int:
        """With `overfit_batches`, every epoch has the first one's order and augmentation."""
        return 0 if getattr(self.trainer, "overfit_batches", 0) else epoch


def global_seed() -> int:
    """Return the seed of Lightning's `seed_everything`, or 0 if that has not been called."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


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
