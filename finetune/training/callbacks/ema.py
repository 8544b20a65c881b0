"""An exponential moving average of the weights, which is used for validation, in checkpoints and after training."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Network

_GAIN = "fc.standardize.gain"


class EMA(pl.Callback):
    """Averages only what is trainable, so frozen tensors stay bit-identical and cost no memory.

    For validation, the average and the training weights change places.
    """

    def __init__(self, network: Network, freeze_plan: FreezePlan, decay: float) -> None:
        self.network = network
        self.freeze_plan = freeze_plan
        self.decay = decay
        self._in_model: dict[str, Tensor] = {}  # the model's own tensors
        self._aside: dict[str, Tensor] = {}  # the average, or the training weights while the average is swapped in
        self._is_swapped = False
        self._last_step = 0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        state = self.freeze_plan.trainable_state(self.network)
        self._in_model = {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}
        restored = self._aside
        self._aside = {}
        for name, own in self._in_model.items():
            self._aside[name] = restored.get(name, own).to(own, copy=True)
        self._last_step = trainer.global_step

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # A probe whose logits were just rescaled is on another scale, so the head's average starts again.
        if _GAIN not in self._in_model or torch.equal(self._in_model[_GAIN], self._aside[_GAIN]):
            return
        for name, tensor in self._in_model.items():
            if name.startswith("fc."):
                self._aside[name] = tensor.clone()

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = trainer.global_step
        if step <= self._last_step:  # gradients are still being accumulated
            return
        self._last_step = step
        # The memory is shorter at first, or a short run would end up mostly as its starting point.
        decay = min(self.decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(list(self._aside.values()), list(self._in_model.values()), 1 - decay)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._swap()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._is_swapped:
            self._swap()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.network.load_state_dict(self._aside, strict=False)
        self._aside = {}

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.on_train_end(trainer, pl_module)  # for a checkpoint that had no training left to do

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        """Put the average into `state_dict`, for whoever loads the model. Resuming needs the training weights too."""
        if not self._aside:
            return
        average = self._in_model if self._is_swapped else self._aside
        checkpoint["state_dict"].update(average)
        if "optimizer_states" in checkpoint:
            checkpoint["live_weights"] = self._aside if self._is_swapped else self._in_model

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and "live_weights" in checkpoint:
            self._aside = {name: checkpoint["state_dict"][name] for name in checkpoint["live_weights"]}
            self.network.load_state_dict(checkpoint["live_weights"], strict=False)

    def _swap(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            for name, aside in self._aside.items():
                in_model = self._in_model[name].clone()
                self._in_model[name].copy_(aside)
                aside.copy_(in_model)
        self._is_swapped = not self._is_swapped
