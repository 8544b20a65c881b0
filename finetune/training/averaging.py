"""An exponential moving average of the weights, used for validation, for checkpoints and after training."""

from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
from torch import Tensor

if TYPE_CHECKING:
    from finetune.training.module import TransferLearningModel

_GAIN = "fc.standardize.gain"


class WeightAverage(pl.Callback):
    """Only what can learn is averaged, so frozen tensors stay bit-identical and cost no memory."""

    def __init__(self, model: "TransferLearningModel", decay: float) -> None:
        self.model, self.decay = model, decay
        self._other: dict[str, Tensor] = {}  # the average, or the live weights while the average is swapped in
        self._swapped = False
        self._steps = 0

    def on_train_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._live = {name: each for name, each in self.model.changing_state().items() if each.is_floating_point()}
        self._other = {name: self._other.get(name, each).to(each, copy=True) for name, each in self._live.items()}
        self._steps = trainer.global_step

    def on_train_epoch_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        # A head that was just loosened is on another scale, so its average starts again.
        if _GAIN in self._live and not torch.equal(self._live[_GAIN], self._other[_GAIN]):
            self._other |= {name: each.clone() for name, each in self._live.items() if name.startswith("fc.")}

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step > self._steps:
            self._steps = trainer.global_step
            # A shorter memory at first, or a short run would end up mostly as its starting point.
            decay = min(self.decay, (1 + self._steps) / (10 + self._steps))
            torch._foreach_lerp_(list(self._other.values()), list(self._live.values()), 1 - decay)

    def on_validation_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._swap()

    def on_validation_end(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        if self._swapped:
            self._swap()

    def on_train_end(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self.model.load_state_dict(self._other, strict=False)
        self._other = {}

    def on_fit_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self.on_train_end(trainer, model)  # for a checkpoint that had no training left to do

    def put_into(self, checkpoint: dict[str, Any]) -> None:
        """`state_dict` gets the average, for whoever loads the model. Resuming needs the live weights too.

        The module calls this, because Lightning leaves callbacks out of a weights-only checkpoint.
        """
        if self._other:
            average, live = (self._live, self._other) if self._swapped else (self._other, self._live)
            checkpoint["state_dict"].update(average)
            if "optimizer_states" in checkpoint:
                checkpoint["live_weights"] = live

    def on_load_checkpoint(self, trainer: pl.Trainer, _model: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and "live_weights" in checkpoint:
            self._other = {name: checkpoint["state_dict"][name] for name in checkpoint["live_weights"]}
            self.model.load_state_dict(checkpoint["live_weights"], strict=False)

    def _swap(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            for name, other in self._other.items():
                live = self._live[name].clone()
                self._live[name].copy_(other)
                other.copy_(live)
        self._swapped = not self._swapped
