"""A run's settings as data: what `auto` became, and how two sets of settings differ."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune.config.serialize import OBJECT_KEY, find_values, to_plain
from finetune.errors import InputError
from finetune.training.assembly import names_same_backbone
from finetune.training.datamodule import ImageDataModule
from finetune.training.module import TransferLearningModel

FORMAT_VERSION = 1
_PATHS = ("data.train", "data.val", "data.test", "model.pretrained", "model.init_from", "model.distill.teacher")


def check_version(version: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"This config has format {version}, from a newer finetune. Upgrade.")


def separate_objects(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Split settings from Python into those that a config could hold and the objects, which go round the parser."""
    values: dict[str, Any] = to_plain(settings)
    objects: dict[str, dict[str, Any]] = {}
    for section in ("data", "model", "trainer"):
        for name, value in settings[section].items() if isinstance(settings.get(section), Mapping) else ():
            if find_values(values[section][name], OBJECT_KEY):
                objects.setdefault(section, {})[name] = value
                del values[section][name]
    return values, objects


def portable(settings: Mapping[str, Any], objects: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that start this run from any folder."""
    config = copy.deepcopy(
        {key: value for key, value in settings.items() if key not in ("out", "resume", "restart_epoch")}
    )
    for section, given in objects.items():
        config[section] |= to_plain(given)
    for key in ("ckpt_path", "data.table.images", *_PATHS):
        *parents, name = key.split(".")
        holder = config
        for parent in parents:
            holder = holder[parent]
        # A folder of images may also be named from the table's own folder.
        if (
            isinstance(holder[name], str)
            and "://" not in holder[name]
            and (key, holder[name]) != ("data.val", "auto")
            and (name != "images" or Path(holder[name]).expanduser().is_dir())
        ):
            holder[name] = os.fspath(Path(holder[name]).expanduser().absolute())
    return config


def resolved(
    settings: Mapping[str, Any], objects: Mapping[str, Any], model: TransferLearningModel, data: ImageDataModule
) -> dict[str, Any]:
    """With what each `auto` became, so that they repeat the run."""
    feed, trainer, config = model.feed, model.trainer, copy.deepcopy(dict(settings))
    assert feed
    if not feed.is_routed:
        feed.route(model.first_epoch)  # which settles `views`
    views = feed.views
    config["data"] |= to_plain({split: getattr(data, split) for split in ("train", "val", "test")})
    config["data"] |= {"task": data.task, "image_size": list(feed.size), "image_scale": 1.0}
    config["data"] |= {"batch_size": feed.batch_size, "epoch_batches": data.epoch_batches}
    config["data"] |= {"pixel_range": to_plain(feed.pixel_range), "augment": to_plain(views.augment)}
    config["data"]["views"] = views.count if views.augmenter.is_random else None
    config["model"] |= {
        name: to_plain(getattr(model.settings, name)) for name in ("backbone", "head", "rates", "cache")
    }
    config["trainer"] |= {"max_epochs": trainer.max_epochs, "check_val_every_n_epoch": trainer.check_val_every_n_epoch}
    if config["seed_everything"] is True:
        config["seed_everything"] = int(os.environ["PL_GLOBAL_SEED"])
    return portable(config, objects)


def reuse_choices(settings: dict[str, Any], stored: Mapping[str, Any]) -> None:
    """Where the settings of a resumed run say `auto` again, put what it became."""
    for name, value in settings.items():
        if isinstance(value, dict) and isinstance(stored.get(name), dict):
            reuse_choices(value, stored[name])
        elif value == "auto" and name in stored:
            settings[name] = stored[name]


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}.{name}" if prefix else name
        flat |= flattened(value, key) if isinstance(value, Mapping) and value else {key: value}
    return flat


def differing_keys(given: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    """The keys of flattened settings that contradict stored ones. The cache's do not shape a model."""

    def agrees(key: str, value: Any) -> bool:
        old = stored.get(key)
        if value in (old, "auto") or key.startswith("model.cache"):
            return True
        if key == "data.image_size" and isinstance(value, int):
            return old == [value, value]
        if key == "model.backbone":
            return value is None or names_same_backbone(value, str(old))
        return (
            key in _PATHS
            and isinstance(value, str)
            and isinstance(old, str)
            and Path(value).resolve() == Path(old).resolve()
        )

    return [key for key, value in given.items() if not agrees(key, value)]
