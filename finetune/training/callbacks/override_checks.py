"""Noticing when the user's own code goes round a setting or leaves a parameter untrained."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl

from finetune.config.model import ModelConfig
from finetune.errors import InputError, join_names
from finetune.model.network import Network
from finetune.training import optim
from finetune.training.datamodule import find_datamodule
from finetune.training.losses import WeightedLoss
from finetune.utils.console import note, warn


class OverrideChecks(pl.Callback):
    """Looks at the optimizer and at the first step, since only they show what an overridden method really does."""

    def __init__(self, network: Network, settings: ModelConfig, get_loss: Callable[[], WeightedLoss]) -> None:
        self.network = network
        self.settings = settings
        self.get_loss = get_loss
        self._has_checked_lora = False
        self._has_checked_loss = False

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._check_parameters_are_optimized(trainer)
        learning_rate = getattr(pl_module, "learning_rate", None)
        if not any(map(optim.is_built_in, trainer.optimizers)):
            note(
                "configure_optimizers is overridden, so model.optimizer, model.scheduler and the multiples in "
                "model.rates do not apply."
            )
        elif learning_rate is not None:
            note(f"The model's learning_rate of {learning_rate:.3g} replaces that of model.optimizer.")

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> None:
        if not self._has_checked_lora:
            self._has_checked_lora = True
            self._check_lora_is_used()

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, *_: Any) -> None:
        if outputs and not self._has_checked_loss:  # a training_step may skip a batch
            self._has_checked_loss = True
            self._check_loss_settings_are_used(trainer)

    def _check_parameters_are_optimized(self, trainer: pl.Trainer) -> None:
        optimized = set()
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                optimized.update(group["params"])
        trainable = {name: value for name, value in self.network.named_parameters() if value.requires_grad}
        missing = [name for name, parameter in trainable.items() if parameter not in optimized]
        if not missing:
            return
        message = f"No optimizer has the trainable parameters {join_names(missing)}."
        if "configure_optimizers" in vars(self.network):  # LightningCLI puts it there
            message += "\n--optimizer is built before the head is. Use --model.optimizer, or give --model.classes."
        if len(missing) == len(trainable):
            raise InputError(message)
        warn(message)

    def _check_lora_is_used(self) -> None:
        """The updates are added in `Network.features`, so a subclass that calls the backbone itself goes round them."""
        network = self.network
        if network.adapters is None or all(parameter.grad is None for parameter in network.parameters()):
            return
        if all(parameter.grad is None for parameter in network.adapters.parameters()):
            raise InputError(
                f"model.lora has no effect, as {type(network).__name__} runs the backbone without its updates.\n"
                "Call self.features(images) in place of self.feature_extractor(images)."
            )

    def _check_loss_settings_are_used(self, trainer: pl.Trainer) -> None:
        if self.get_loss().has_been_used_in_training:
            return
        settings = self.settings
        given = {
            "model.loss": settings.loss,
            "model.label_smoothing": settings.label_smoothing,
            "model.extra_losses": settings.extra_losses,
            "model.distill": settings.distill.teacher,
        }
        data = find_datamodule(trainer)
        if data:
            given["data.balance"] = data.settings.balance == "weights"
            given["the mixed labels of data.mixup and data.cutmix"] = data.settings.mixes_images
        unused = [key for key, value in given.items() if value]
        if unused:
            warn(
                f"{type(self.network).__name__} computes its own loss, which leaves out {join_names(unused)}. "
                "Start from the base class's compute_losses(batch) to include them."
            )
