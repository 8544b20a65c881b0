"""Preparing the data at the first moment when that is possible: the model is on its device, with its weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch

from finetune.cache.features import FeatureCache
from finetune.errors import InputError
from finetune.training.datamodule import ImageDataModule, find_datamodule
from finetune.training.history import TrainingHistory
from finetune.training.losses import WeightedLoss
from finetune.utils.console import warn


class PrepareData(pl.Callback):
    """Calls `ImageDataModule.prepare`, and then gives the loss its class weights, which depend on the split.

    It also chooses the engine. A checkpoint stores that choice, so that a resumed run gets the same features.
    """

    def __init__(
        self, history: TrainingHistory, uses_probe: bool, engine_setting: str, get_loss: Callable[[], WeightedLoss]
    ) -> None:
        self.engine_setting = engine_setting
        self._choice: dict[str, str] = {}  # the engine's setting and name; it is empty for the Trainer's precision
        self.history = history
        self.uses_probe = uses_probe
        self.get_loss = get_loss  # the loss does not exist yet if the data is to name the classes

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        # Other code may prepare the data before our own hook does, such as a scheduler that counts the steps.
        data = getattr(trainer, "datamodule", None)
        if stage == "fit" and isinstance(data, ImageDataModule):
            data.choose_engine = partial(self._choose_engine, trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data = find_datamodule(trainer)
        if data is None:
            if self.engine_setting in ("bf16", "int8"):
                warn(f"model.engine: {self.engine_setting} is not used, as it needs an ImageDataModule.")
            return
        will_fit_probe = self.uses_probe and self.history.head_origin != "trained"
        fit_data = data.prepare("fit", needs_features=will_fit_probe)
        if trainer.ckpt_path and fit_data.unlabelled_digest != self.history.unlabelled_digest:
            raise InputError(
                "model.distill.unlabelled: the run was trained with other unlabelled images, or another teacher. "
                "Copies of test images are left out, so another data.test can cause this too.\n"
                "Put them back, or start a new run."
            )
        self.history.unlabelled_digest = fit_data.unlabelled_digest
        if data.settings.balance == "weights":
            loss = self.get_loss()
            indices = fit_data.dataset.all_training
            loss.weigh_classes(torch.from_numpy(fit_data.dataset.counts(indices)), len(indices))
            loss.to(pl_module.device)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data = find_datamodule(trainer)
        if data and data.attached_model and data.attached_model.freeze_plan.trains_backbone:
            data.invalidate_features()

    def _choose_engine(self, trainer: pl.Trainer, cache: FeatureCache) -> None:
        """Give the cache a new engine, or the checkpoint's again."""
        setting = self.engine_setting
        if trainer.ckpt_path and setting in ("auto", self._choice.get("setting")):
            if self._choice:
                cache.restore_engine(self._choice["name"])
            return
        data = find_datamodule(trainer)
        assert data is not None and data.attached_model is not None
        trains_on_features = not data.attached_model.override and not cache.freeze_plan.trains_backbone
        if setting != "auto" or self.uses_probe or trains_on_features:
            cache.choose_engine(setting)
            engine = cache.engine
            self._choice = {"setting": engine.setting, "name": engine.name} if engine.setting else {}

    def state_dict(self) -> dict[str, Any]:
        return self._choice

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._choice = state_dict
