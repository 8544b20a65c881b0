"""Logging how training is doing, and stopping it when it has silently failed."""

import sys
import time
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from finetune.errors import InputError, TrainingError
from finetune.utils import distributed

if TYPE_CHECKING:
    from finetune.training.module import TransferLearningModel

STEPS_BETWEEN_CHECKS = 10  # reading a value off a GPU makes it wait


class NotFiniteError(TrainingError):
    """The loss or a weight became NaN or infinite."""


class Vitals(pl.Callback):
    """Each figure is summed where it arises and logged once an epoch, so that a step never waits for the device."""

    def __init__(self, model: "TransferLearningModel") -> None:
        self.model = model
        self._sums: dict[str, tuple[Any, float]] = {}  # a weighted sum, and the sum of the weights
        self._ever_stepped = False

    def on_train_start(self, _trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self._loss = torch.zeros((), device=model.device)
        self._started, self._images = time.perf_counter(), 0

    def on_train_epoch_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._started, self._images, self._sums = time.perf_counter(), 0, {}

    def on_before_optimizer_step(self, trainer: pl.Trainer, model: pl.LightningModule, optimizer: Any) -> None:
        if "grad_norm" not in self._sums or trainer.global_step % STEPS_BETWEEN_CHECKS == 0:
            norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            if scaler and getattr(optimizer, "_step_supports_amp_scaling", False):  # a fused one has yet to unscale
                norm = norm / scaler.scale(torch.ones_like(norm))
            self._add("grad_norm", norm.nan_to_num(0, 0) if scaler else norm)
        for name, is_head in (("lr_head", True), ("lr_backbone", False)):
            groups = [group for group in optimizer.param_groups if (group.get("block") == "head") == is_head]
            if rates := [group["lr"] for group in groups if group.get("lr") and group["params"][0].requires_grad]:
                self._add(name, max(rates))

    def on_train_batch_end(self, trainer: pl.Trainer, _model: Any, out: Any, batch: Any, index: int) -> None:
        losses, images = self.model.latest_losses or (
            {"train_loss": out["loss"]},
            len(batch[1]) * distributed.world_size(),
        )
        self._ever_stepped, self._images, self.model.latest_losses = True, self._images + images, None
        self._loss += out["loss"].detach()
        for name, loss in losses.items():
            self._add(name, loss.detach().float(), images)
        last = trainer.is_last_batch or index + 1 == trainer.num_training_batches
        last = last or trainer.global_step == trainer.max_steps
        if (last or index % STEPS_BETWEEN_CHECKS == 0) and distributed.any_rank(not self._loss.isfinite())[0]:
            raise _not_finite("The loss", trainer)
        if last:
            self._add("images_per_second", self._images / (time.perf_counter() - self._started))
            self._add("peak_memory_mb", _peak_bytes(self.model.device) / 1e6)

    def on_validation_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            check_weights(self.model)

    def on_train_epoch_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        if not self._sums and not trainer.fit_loop.restarting:
            raise _no_steps()
        check_weights(self.model)
        for name, (total, weight) in sorted(self._sums.items()):
            model.log(name, total / weight, sync_dist=True, prog_bar=name == "train_loss")

    def on_fit_end(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        if not self._ever_stepped and not trainer.global_step and 0 not in (trainer.max_epochs, trainer.max_steps):
            raise _no_steps()

    @property
    def state_key(self) -> str:
        """Stored checkpoints hold this callback's state under this name, so it must outlast a renaming."""
        return "Vitals"

    def state_dict(self) -> dict[str, Any]:
        """The ranks' mean, as the first rank's checkpoint serves them all."""
        everyones = distributed.all_gather(
            {name: (float(total), weight) for name, (total, weight) in self._sums.items()}
        )
        return {
            name: [sum(each[name][0] for each in everyones) / len(everyones), weight]
            for name, (_, weight) in self._sums.items()
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._sums = {name: (total, weight) for name, (total, weight) in state_dict.items()}

    def _add(self, name: str, value: Tensor | float, weight: float = 1) -> None:
        total, weights = self._sums.get(name, (0.0, 0))
        self._sums[name] = total + value * weight, weights + weight


def check_weights(model: "TransferLearningModel") -> None:
    tensors = [each for each in model.changing_state().values() if each.is_floating_point()]
    if distributed.any_rank(not torch.nn.utils.get_total_norm(tensors, float("inf")).isfinite())[0]:
        raise _not_finite("A weight", model.trainer)


def _not_finite(what: str, trainer: pl.Trainer) -> NotFiniteError:
    return NotFiniteError(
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
