"""Logging how training is doing, and stopping it when it has silently failed."""

import sys
import time
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from finetune.errors import InputError, TrainingError
from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Network
from finetune.training import lightning_compat
from finetune.training.datamodule import batch_share
from finetune.training.losses import WeightedLoss
from finetune.training.optim import HEAD
from finetune.utils import distributed

STEPS_BETWEEN_CHECKS = 10  # reading a value off a GPU makes it wait

_NO_STEPS = "An epoch had no batches, so nothing was trained. Check trainer.limit_train_batches and the loader."


class NotFiniteError(TrainingError):
    """The loss or a weight became NaN or infinite."""

    @classmethod
    def about(cls, what: str, trainer: pl.Trainer) -> "NotFiniteError":
        return cls(
            f"{what} became NaN or infinite in epoch {trainer.current_epoch}.\n"
            "Lower model.optimizer.lr, or set trainer.gradient_clip_val."
        )


class TrainingMonitor(pl.Callback):
    """Logs each epoch's mean loss, gradient norm, learning rates, throughput and memory. It raises on NaN.

    Each value is summed on the device and logged once an epoch, so that a step never waits for the device.
    """

    def __init__(self, network: Network, freeze_plan: FreezePlan, get_loss: Callable[[], WeightedLoss]) -> None:
        self.network = network
        self.freeze_plan = freeze_plan
        self.get_loss = get_loss
        self._sums: dict[str, tuple[Any, float]] = {}  # a weighted sum, and the sum of the weights
        self._has_stepped = False

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._loss_sum = torch.zeros((), device=pl_module.device)  # it stays NaN once any loss was
        self._started = time.perf_counter()
        self._image_count = 0

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._started = time.perf_counter()
        self._image_count = 0
        self._sums = {}

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> None:
        if "grad_norm" not in self._sums or trainer.global_step % STEPS_BETWEEN_CHECKS == 0:
            self._add("grad_norm", _gradient_norm(trainer, pl_module, optimizer))
        largest: dict[str, Any] = {}
        for group in optimizer.param_groups:
            if group.get("lr") and group["params"][0].requires_grad:
                name = "lr_head" if group.get("block") == HEAD else "lr_backbone"
                largest[name] = max(largest.get(name, 0), group["lr"])
        for name, learning_rate in largest.items():
            self._add(name, learning_rate)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        _, image_count = batch_share(trainer, batch, batch_idx)
        self._has_stepped = True
        self._image_count += image_count
        if outputs and "loss" in outputs:  # a training_step may skip a batch
            loss = outputs["loss"].detach().float() * trainer.accumulate_grad_batches  # Lightning has divided it
            self._loss_sum += loss
            self._add("train_loss", loss, image_count)
        terms = self.get_loss().last_terms
        if len(terms) > 1:
            for name, term in terms.items():
                self._add(f"train_loss_{name}", term.float(), image_count)

        is_last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        is_last = is_last or trainer.global_step == trainer.max_steps
        is_due = is_last or batch_idx % STEPS_BETWEEN_CHECKS == 0
        if is_due and distributed.any_rank(not self._loss_sum.isfinite())[0]:
            raise NotFiniteError.about("The loss", trainer)
        if is_last:
            self._add("images_per_second", self._image_count / (time.perf_counter() - self._started))
            self._add("peak_memory_mb", _peak_bytes(pl_module.device) / 1e6)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            check_weights(trainer, self.network, self.freeze_plan)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._sums and not lightning_compat.is_restarting(trainer):
            raise InputError(_NO_STEPS)
        check_weights(trainer, self.network, self.freeze_plan)
        for name, (total, weight) in sorted(self._sums.items()):
            pl_module.log(name, total / weight, sync_dist=True, prog_bar=name == "train_loss")

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        was_meant_to_train = trainer.max_epochs != 0 and trainer.max_steps != 0
        if was_meant_to_train and not self._has_stepped and not trainer.global_step:
            raise InputError(_NO_STEPS)

    @property
    def state_key(self) -> str:
        """Stored checkpoints hold this callback's state under this name."""
        return "Vitals"

    def state_dict(self) -> dict[str, Any]:
        """Return the mean over the ranks, as the first rank's checkpoint serves them all."""
        own_totals = {name: float(total) for name, (total, _) in self._sums.items()}
        all_totals = distributed.all_gather(own_totals)
        state = {}
        for name, (_, weight) in self._sums.items():
            mean = sum(totals.get(name, 0.0) for totals in all_totals) / len(all_totals)
            state[name] = [mean, weight]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._sums = {name: (total, weight) for name, (total, weight) in state_dict.items()}

    def _add(self, name: str, value: Tensor | float, weight: float = 1) -> None:
        total, total_weight = self._sums.get(name, (0.0, 0))
        self._sums[name] = (total + value * weight, total_weight + weight)


def check_weights(trainer: pl.Trainer, network: Network, freeze_plan: FreezePlan) -> None:
    """Raise on every rank if a trainable weight of any rank is not finite."""
    tensors = [tensor for tensor in freeze_plan.trainable_state(network).values() if tensor.is_floating_point()]
    largest = torch.nn.utils.get_total_norm(tensors, float("inf"))
    if distributed.any_rank(not largest.isfinite())[0]:
        raise NotFiniteError.about("A weight", trainer)


def _gradient_norm(trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> Tensor:
    gradients = [parameter.grad for parameter in pl_module.parameters() if parameter.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if not scaler:
        return norm
    if getattr(optimizer, "_step_supports_amp_scaling", False):  # a fused optimizer has yet to unscale them
        norm = norm / scaler.scale(torch.ones_like(norm))
    return norm.nan_to_num(0, 0)  # the scaler skips such a step


def _peak_bytes(device: torch.device) -> float:
    """Return the peak memory of the GPU if there is one, and else of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return float("nan")
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
