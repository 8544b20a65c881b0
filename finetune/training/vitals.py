"""Logging how training is doing, and stopping it when it has silently failed."""

import sys
import time
from typing import Any

import pytorch_lightning as pl
import torch

from finetune.errors import InputError, TrainingError

_STEPS_BETWEEN_CHECKS = 10  # reading a value off a GPU makes it wait


class Vitals(pl.Callback):
    def on_fit_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._ever_stepped = False

    def on_train_start(self, _trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self._loss = torch.zeros((), device=model.device)
        self._start_epoch()

    def on_train_epoch_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._start_epoch()

    def on_before_optimizer_step(self, _trainer: pl.Trainer, model: pl.LightningModule, optimizer: Any) -> None:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CHECKS == 1:
            gradients = [each.grad for each in model.parameters() if each.grad is not None]
            _log(model, "grad_norm", torch.nn.utils.get_total_norm(gradients))
        for name, is_head in (("lr_head", True), ("lr_backbone", False)):
            groups = [group for group in optimizer.param_groups if (group.get("block") == "head") == is_head]
            if rates := [group["lr"] for group in groups if group.get("lr") and group["params"][0].requires_grad]:
                _log(model, name, max(rates))

    def on_train_batch_end(
        self, trainer: pl.Trainer, model: pl.LightningModule, out: Any, batch: Any, index: int
    ) -> None:
        self._ever_stepped = True
        self._images += len(batch[1])
        self._loss += out["loss"].detach()
        last = trainer.is_last_batch or index + 1 == trainer.num_training_batches
        last = last or trainer.global_step == trainer.max_steps
        if (last or index % _STEPS_BETWEEN_CHECKS == 0) and not self._loss.isfinite():
            raise _not_finite("The loss", trainer)
        if last:
            _log(model, "images_per_second", self._images / (time.perf_counter() - self._started))
            _log(model, "peak_memory_mb", _peak_bytes(model.device) / 1e6)

    def on_train_epoch_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        if not self._images and not trainer.fit_loop.restarting:
            raise _no_steps()
        if not torch.nn.utils.get_total_norm([each for each in model.parameters() if each.requires_grad]).isfinite():
            raise _not_finite("A weight", trainer)

    def on_fit_end(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        if not self._ever_stepped and not trainer.global_step and 0 not in (trainer.max_epochs, trainer.max_steps):
            raise _no_steps()

    def _start_epoch(self) -> None:
        self._started, self._images, self._steps = time.perf_counter(), 0, 0


def _log(model: pl.LightningModule, name: str, value: Any) -> None:
    model.log(name, value, on_step=False, on_epoch=True, batch_size=1)


def _not_finite(what: str, trainer: pl.Trainer) -> TrainingError:
    return TrainingError(
        f"{what} became NaN or infinite in epoch {trainer.current_epoch}.\n"
        "Lower model.optimizer.lr, or set trainer.gradient_clip_val."
    )


def _no_steps() -> InputError:
    return InputError(
        "An epoch had no batches, so nothing was trained. Check trainer.limit_train_batches and the loader."
    )


def _peak_bytes(device: torch.device) -> float:
    """Of the GPU where there is one, else of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return float("nan")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
