"""Warm-up and the built-in cosine schedule.

The learning rates follow the share of training that is done, and not a count of steps. So they stay right when the
batch size or the length of an epoch changes.
"""

import math
from typing import Any

import pytorch_lightning as pl
from torch.optim import Optimizer

from finetune.training import lightning_compat, optim


class LearningRateSchedule(pl.Callback):
    """Before each step, sets each group's `lr` to its `scheduled_lr` times the warm-up and the cosine factors.

    `scheduled_lr` is the group's initial learning rate, or what a torch scheduler has made of it.
    The cosine gives way to an optimizer or a scheduler that comes from the user's own code.
    """

    def __init__(self, warmup: float, cosine: bool) -> None:
        self.warmup = warmup
        self.cosine = cosine

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # A LearningRateFinder in this very fit has just given every group the same learning rate.
        found = getattr(pl_module, "learning_rate", None)
        if found and lightning_compat.find_tuners(trainer) and not trainer.global_step:
            optim.set_learning_rate(trainer.optimizers[0], found)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        done = _share_done(trainer, batch_idx)
        if not done:  # training has no end to schedule towards
            return
        optimizer = trainer.optimizers[0]
        if self.cosine and (trainer.lr_scheduler_configs or not optim.is_built_in(optimizer)):
            self.cosine = False
            for group in optimizer.param_groups:  # a scheduler that is added late, as by SWA, goes on from here
                group.pop("scheduled_lr", None)
        if not self.cosine and not self.warmup:
            return
        decay = 1.0
        if self.cosine:
            since_warmup = max(0.0, done - self.warmup) / max(1 - self.warmup, 1e-9)
            decay = 0.5 * (1 + math.cos(math.pi * since_warmup))

        for group in optimizer.param_groups:
            if group.get("lr") is None:  # the optimizer finds its own
                continue
            warmup = 1.0
            if self.warmup:
                # What unfreezes later warms up from then, as its optimizer state is new too.
                since_unfrozen = done - _share(group.get("first_epoch", 0), trainer.max_epochs)
                warmup = min(1.0, max(0.0, since_unfrozen) / self.warmup)
            scheduled = group.setdefault("scheduled_lr", group["lr"])
            group["lr"] = scheduled * decay * warmup


def remove_warmup(optimizer: Optimizer) -> None:
    """Show a torch scheduler the learning rates that it set itself, since many derive the next from the last."""
    for group in optimizer.param_groups:
        group["lr"] = group.pop("scheduled_lr", group["lr"])


def _share_done(trainer: pl.Trainer, batch_index: int) -> float:
    """Measure progress at the middle of this step, by epochs or by steps, whichever ends first."""
    batch_count = trainer.num_training_batches
    within_epoch = (batch_index + 0.5) / batch_count if math.isfinite(batch_count) else 0.5
    by_epochs = _share(trainer.current_epoch + within_epoch, trainer.max_epochs)
    by_steps = _share(trainer.global_step + 0.5, trainer.max_steps)
    return max(by_epochs, by_steps)


def _share(progress: float, end: int | None) -> float:
    if end is None or end <= 0:
        return 0.0
    return min(1.0, progress / end)
