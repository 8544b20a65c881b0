"""The LightningModule's arguments, typed and in one piece."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any

from finetune.config.model import DistillSettings, FreezeSettings, HeadSettings, LoraSettings, LossTerm, RateSettings
from finetune.config.options import to_dataclass
from finetune.config.serialize import OBJECT_KEY, find_values
from finetune.errors import InputError

GROUPS = {
    "freeze": FreezeSettings,
    "head": HeadSettings,
    "rates": RateSettings,
    "lora": LoraSettings,
    "distill": DistillSettings,
}


@dataclass
class ModelSettings:
    backbone: Any
    pretrained: bool | str | os.PathLike[str]
    init_from: str | os.PathLike[str] | None
    train_bn: bool
    freeze: FreezeSettings
    head: HeadSettings
    cache: bool | str
    cache_limit: str | int
    loss: Any
    label_smoothing: float
    loss_weight: float
    extra_losses: list[LossTerm]
    distill: DistillSettings
    optimizer: Any
    scheduler: Any
    scheduler_interval: str
    rates: RateSettings
    lora: LoraSettings
    ema: float
    compile: bool

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> "ModelSettings":
        given = {each.name: arguments[each.name] for each in fields(cls)}
        for name, kind in GROUPS.items():
            given[name] = to_dataclass(kind, given[name], f"model.{name}")
        given["extra_losses"] = [
            to_dataclass(LossTerm, term, "model.extra_losses") for term in given["extra_losses"] or []
        ]
        given["cache"] = {"auto": True, "on": True, "off": False}.get(given["cache"], given["cache"])
        if not isinstance(given["cache"], bool):
            raise InputError(f"model.cache: expected auto, true or false, but got {given['cache']!r}.")
        return cls(**given)

    @property
    def lost(self) -> list[str]:
        """The training settings that a checkpoint could not bring back."""
        given = {name: getattr(self, name) for name in ("loss", "optimizer", "scheduler")}
        given["extra_losses"] = [term.loss for term in self.extra_losses]
        return [name for name, value in given.items() if find_values(value, OBJECT_KEY)]


def resolved_head(head: HeadSettings, backbone_changes: bool, earlier: HeadSettings | None) -> HeadSettings:
    """The head's settings with each `auto` decided. `earlier` is the head of the run that we start from."""
    solve = not (head.hidden or head.class_path) if head.solve == "auto" else head.solve
    features = head.features
    if features == "auto" and earlier:
        features = earlier.features
    elif features == "auto":
        features = "all" if solve or not (backbone_changes or head.class_path) else "last"
    return replace(head, solve=solve, features=features)
