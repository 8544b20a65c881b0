"""Deciding `model.backbone: auto`, by ranking the candidates on the run's data."""

from typing import Any

import pytorch_lightning as pl

from finetune.analysis import backbone_ranking
from finetune.analysis.backbone_ranking import Entry
from finetune.cache.store import Store
from finetune.config.model import HeadSettings, ModelConfig
from finetune.model.backbones.loading import DEFAULT_BACKBONE
from finetune.model.engine import Engine
from finetune.training.datamodule import ImageDataModule
from finetune.training.devices import engine_of
from finetune.training.preprocessing import choose_pixel_range
from finetune.utils import distributed
from finetune.utils.console import note, warn
from finetune.utils.units import parse_bytes

_SHARE_OF_A_BUDGET = 1 / 3


def choose_backbone(settings: ModelConfig, data: Any, trainer: pl.Trainer, time_budget: float | None) -> Entry | None:
    """Return the backbone, with its image size, whose linear probe does best. None means that there is no choice."""
    engine = engine_of(trainer)
    obstacle = _find_obstacle(settings, data, engine)
    if obstacle:
        _warn_of_no_choice(settings, obstacle)
        return None

    is_on_cpu = trainer.strategy.root_device.type == "cpu"

    def choose() -> Entry | None:
        conditions = backbone_ranking.Setting(
            trainer.strategy.root_device,
            choose_pixel_range(data.settings, data.sources, None, is_fitting=True),
            data.settings.given_size,
            data.settings.image_scale,
            engine,
            bool(settings.pretrained),
            settings.engine,
            settings.freeze.last_blocks if is_on_cpu and _continues_from_plain_view(settings, data) else 0,
        )
        limit = parse_bytes(settings.cache_limit, "model.cache_limit")
        store = Store.shared(limit) if settings.cache else Store.scratch()
        seconds = time_budget * _SHARE_OF_A_BUDGET if time_budget else backbone_ranking.DEFAULT_SECONDS
        try:
            entries = backbone_ranking.rank(
                data.sources, backbone_ranking.CANDIDATES, seconds, conditions, store, data.split_seed, quick=is_on_cpu
            )
        except backbone_ranking.NoComparisonError:
            _warn_of_no_choice(settings, "none could be scored")
            return None
        note(backbone_ranking.ranking_table(entries, data.sources.task.main_metric))
        note(f"model.backbone: {entries[0].backbone}")
        return entries[0]

    return distributed.on_rank_zero(choose)


def _warn_of_no_choice(settings: ModelConfig, reason: str) -> None:
    used = "that run's backbone" if settings.init_from else DEFAULT_BACKBONE
    warn(f"model.backbone: auto compares no backbones, because {reason}. It uses {used}.")


def _find_obstacle(settings: ModelConfig, data: Any, engine: Engine) -> str | None:
    if settings.init_from:
        return "model.init_from is set"
    if not isinstance(settings.pretrained, bool):
        return "model.pretrained names the weights of one"
    if _names_layers(settings):
        return "the settings name the layers of one"
    if settings.head.pooling == "token":
        return "model.head.pooling needs a class token, which most lack"
    if not isinstance(data, ImageDataModule):
        return f"the data is a {type(data).__name__}"
    if engine.name.endswith("-true") and engine.name != "32-true":
        return f"trainer.precision is {engine.name}"
    return None


def _continues_from_plain_view(settings: ModelConfig, data: ImageDataModule) -> bool:
    """Tell whether the fit will compute its features from the blocks before `last_blocks`. A wrong guess costs time."""
    changes_images = data.settings.augment not in ("none", None) or data.settings.progressive
    needs_images = data.settings.mixes_images or settings.distill.needs_batch_images or not settings.cache
    trains_more = settings.freeze.trainable or settings.lora.targets or settings.train_bn
    has_usual_head = settings.head == HeadSettings()
    return has_usual_head and not (changes_images or needs_images or trains_more)


def _names_layers(settings: ModelConfig) -> bool:
    freeze = settings.freeze
    prefix_lists = [freeze.trainable, freeze.frozen, settings.lora.targets, settings.rates.multipliers]
    prefix_lists += [stage.trainable for stage in freeze.stages]
    return any(prefixes and prefixes != "all" for prefixes in prefix_lists)
