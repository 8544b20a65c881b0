"""Preparing the data at the first moment when that is possible: the model is on its device, with its weights."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch

from finetune.training.datamodule import ImageDataModule, find_datamodule
from finetune.training.history import TrainingHistory
from finetune.training.losses import WeightedLoss


class PrepareData(pl.Callback):
    """Calls `ImageDataModule.prepare`, and then gives the loss its class weights, which depend on the split.

    First it has the engine chosen. A checkpoint stores that choice, so that a resumed run gets the same features.
    """

    def __init__(
        self, history: TrainingHistory, uses_probe: bool, engine_setting: str, get_loss: Callable[[], WeightedLoss]
    ) -> None:
        self.engine_setting = engine_setting
        self._chosen_engine: str | None = None  # None is the Trainer's precision
        self.history = history
        self.uses_probe = uses_probe
        self.get_loss = get_loss  # the loss does not exist yet if the data is to name the classes

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data = find_datamodule(trainer)
        if data is None:
            return
        self.choose_engine(trainer, data)
        will_fit_probe = self.uses_probe and self.history.head_origin != "trained"
        dataset = data.prepare("fit", needs_features=will_fit_probe).dataset
        if data.settings.balance == "weights":
            loss = self.get_loss()
            loss.weigh_classes(torch.from_numpy(dataset.counts(dataset.train)), len(dataset.train))
            loss.to(pl_module.device)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data = find_datamodule(trainer)
        if data and data.attached_model and data.attached_model.freeze_plan.trains_backbone:
            data.invalidate_features()

    def choose_engine(self, trainer: pl.Trainer, data: ImageDataModule) -> None:
        """Have the engine chosen, or the checkpoint's taken again. Call this before anything prepares the data."""
        model = data.attached_model
        assert model is not None
        setting = self.engine_setting
        if trainer.ckpt_path and setting in ("auto", self._chosen_engine):
            if self._chosen_engine:
                data.choose_engine(self._chosen_engine, is_checked=True)
            return
        trains_on_features = not model.override and not model.freeze_plan.trains_backbone
        if setting != "auto" or self.uses_probe or trains_on_features:
            self._chosen_engine = data.choose_engine(setting, is_checked=False).setting

    def state_dict(self) -> dict[str, Any]:
        return {"engine": self._chosen_engine} if self._chosen_engine else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._chosen_engine = state_dict["engine"]
