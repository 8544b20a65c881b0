"""Preparing the data at the first moment when that is possible: the model is on its device, with its weights."""

from collections.abc import Callable

import pytorch_lightning as pl
import torch

from finetune.training.datamodule import find_datamodule
from finetune.training.history import TrainingHistory
from finetune.training.losses import WeightedLoss


class PrepareData(pl.Callback):
    """Calls `ImageDataModule.prepare`, and then gives the loss its class weights, which depend on the split."""

    def __init__(self, history: TrainingHistory, uses_probe: bool, get_loss: Callable[[], WeightedLoss]) -> None:
        self.history = history
        self.uses_probe = uses_probe
        self.get_loss = get_loss  # the loss does not exist yet if the data is to name the classes

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        data = find_datamodule(trainer)
        if data is None:
            return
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
