"""Building a run's DataModule and LightningModule from its config, and recording what each `auto` became."""

import copy
from typing import Any

import pytorch_lightning as pl

from finetune.config import instantiate
from finetune.config.options import list_options
from finetune.config.run import RunConfig, UserClass
from finetune.config.serialize import holds_object, to_plain
from finetune.data.dataset import ImageDataset
from finetune.errors import InputError
from finetune.training import lightning_compat
from finetune.training.datamodule import ImageDataModule, find_datamodule
from finetune.training.module import TransferLearningModel
from finetune.training.subclassing import describe_override

EPOCHS_AFTER_A_PROBE = 3
_EPOCHS_FOR_A_HEAD = 20
_EPOCHS_FOR_A_BACKBONE = 10


def build_datamodule(config: RunConfig) -> pl.LightningDataModule:
    """Build the DataModule. Ours also lists its images, so that whatever is wrong with them is refused now."""
    user_class = config.user_classes.get("data")
    data = _build_user_class(user_class, config.data, "data") if user_class else ImageDataModule(**vars(config.data))
    if not isinstance(data, ImageDataModule):
        return lightning_compat.adapt_datamodule(data)
    override = describe_override(type(data), ImageDataModule, ("val_dataloader", "test_dataloader"))
    if override:
        raise InputError(
            f"{override} is overridden, but a run scores and reports on the images of data.val and data.test.\n"
            "Subclass LightningDataModule instead, or change the batches in on_after_batch_transfer."
        )
    sources = data.sources
    sources.caches_indexes = bool(config.model.cache)
    classes = data.classes
    for split in ("val", "test"):
        if sources.has(split):
            ImageDataset.from_listings({split: sources.listing(split)}, classes, sources.task)
    return data


def build_model(config: RunConfig, data: pl.LightningDataModule) -> TransferLearningModel:
    """Build the LightningModule, with the data's classes if the config names none."""
    settings = copy.copy(config.model)
    settings.classes = settings.classes or getattr(data, "classes", None) or getattr(data, "num_classes", None)
    if config.model.classes and settings.task == "auto" and isinstance(data, ImageDataModule):
        settings.task = data.task  # only the data's own list of classes carries it
    user_class = config.user_classes.get("model")
    if user_class is None:
        return TransferLearningModel(**vars(settings))

    model: TransferLearningModel = _build_user_class(user_class, settings, "model")
    if model.architecture.subclass:
        # The module saw only the objects that were built from these, and could not store those.
        specs = {name: value for name, value in user_class.stored_args.items() if not holds_object(value)}
        model.architecture.subclass["init_args"].update(specs)
    return model


def _build_user_class(user_class: UserClass, settings: Any, section: str) -> Any:
    """Options that were left alone are not passed, so that the class can choose them itself."""
    arguments = instantiate.convert_arguments(user_class.cls, user_class.init_args, section)
    declared_names = instantiate.arguments_of(user_class.cls)
    for declared in list_options(settings):
        value = getattr(settings, declared.name)
        is_set = to_plain(value) != to_plain(declared.default)
        if declared.name in user_class.options and (is_set or declared.name in declared_names):
            arguments[declared.name] = value
    return user_class.cls(**arguments)


def choose_max_epochs(model: TransferLearningModel, data: pl.LightningDataModule, trainer: pl.Trainer) -> int:
    """Decide how long to train if the config sets neither `max_epochs` nor `max_steps`."""
    plan = model.freeze_plan
    if plan.trains_backbone:
        epochs = max(_EPOCHS_FOR_A_BACKBONE, plan.last_stage_epoch + _EPOCHS_FOR_A_BACKBONE // 2)
    elif model.settings.head.solve and not model.find_probe_obstacle(data):
        epochs = EPOCHS_AFTER_A_PROBE
    else:
        epochs = _EPOCHS_FOR_A_HEAD
    return max(epochs, trainer.min_epochs or 0)


def resolve_config(config: RunConfig, model: TransferLearningModel, trainer: pl.Trainer) -> RunConfig:
    """Return the config with what each `auto` became, so that it repeats the run. The fit must be planned."""
    resolved = copy.copy(config)
    resolved.trainer = dict(config.trainer)
    resolved.trainer["max_epochs"] = trainer.max_epochs
    resolved.trainer["check_val_every_n_epoch"] = trainer.check_val_every_n_epoch

    # A subclass may change these before it passes them on, and would then change them a second time.
    if "model" not in config.user_classes:
        resolved.model = copy.copy(config.model)
        for name in ("backbone", "head", "rates"):
            setattr(resolved.model, name, getattr(model.settings, name))

    data = find_datamodule(trainer)
    if data:
        plan = data.fit_plan.epochs
        settings = resolved.data = copy.copy(config.data)
        for split, source in data.sources.given.items():
            setattr(settings, split, source)
        settings.task = data.task
        settings.image_size = plan.image_size
        settings.image_scale = 1.0
        settings.pixel_range = model.architecture.pixel_range
        settings.batch_size = plan.batch_size
        settings.epoch_batches = list(plan.batch_counts) or None
        settings.augment = data.fit_plan.augmentation
        settings.views = plan.view_count if data.fit_plan.augmenter.is_random else None
    return resolved
