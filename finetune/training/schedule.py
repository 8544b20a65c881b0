"""Warm-up and the built-in schedules. Rates follow the share of training that is done, not a count of steps, so they
stay right when the batch size or an epoch's length changes."""

import math
from typing import Any

import pytorch_lightning as pl
from torch.optim import Optimizer


class RateSchedule(pl.Callback):
    """Before each step, sets each group's `lr` to its `scheduled_lr` times the warm-up and the cosine."""

    def __init__(self, warmup: float, cosine: bool) -> None:
        self.warmup, self.cosine = warmup, cosine

    def on_train_batch_start(self, trainer: pl.Trainer, _model: pl.LightningModule, _batch: Any, index: int) -> None:
        batches = trainer.num_training_batches
        within = (index + 0.5) / batches if math.isfinite(batches) else 0.5
        done = max(
            _share(trainer.current_epoch + within, trainer.max_epochs),
            _share(trainer.global_step + 0.5, trainer.max_steps),
        )
        if not done:  # training has no end to schedule towards
            return
        decayed = max(0.0, done - self.warmup) / max(1 - self.warmup, 1e-9)
        shared = 0.5 * (1 + math.cos(math.pi * decayed)) if self.cosine else 1.0
        for group in trainer.optimizers[0].param_groups:
            if group.get("lr") is None:  # the optimizer finds its own rate
                continue
            # What unfreezes later warms up from then, as its optimizer state is new too.
            since = done - _share(group.get("first_epoch", 0), trainer.max_epochs)
            warm = min(1.0, max(0.0, since) / self.warmup) if self.warmup else 1.0
            group["lr"] = group.setdefault("scheduled_lr", group["lr"]) * shared * warm


def remove_warmup(optimizer: Optimizer) -> None:
    """Show a scheduler the rates that it set itself, since many work out the next rate from the last."""
    for group in optimizer.param_groups:
        group["lr"] = group.pop("scheduled_lr", group["lr"])


def _share(position: float, end: int | None) -> float:
    return min(1.0, position / end) if end is not None and end > 0 else 0.0
