"""What the console shows of each epoch."""

import math
from typing import Any

import pytorch_lightning as pl

from finetune.training.lightning_compat import LateCallback
from finetune.training.module import TransferLearningModel
from finetune.utils.console import Progress, note


class EpochProgress(LateCallback):
    """Shows a progress bar within an epoch, if `show_bars` is on, and one line of metrics after it."""

    def __init__(self, model: TransferLearningModel, show_bars: bool) -> None:
        self.model = model
        self.show_bars = show_bars
        self._bar: Progress | None = None
        self._has_validated = False

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._has_validated = False
        self._open_bar(_title(trainer), trainer.num_training_batches)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._bar is None:  # an epoch that was resumed has no start
            self._open_bar(_title(trainer), trainer.num_training_batches - batch_idx)
        if self._bar:
            self._bar.advance()

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._has_validated = True
        if trainer.is_last_batch:
            self._open_bar("Validating", sum(trainer.num_val_batches))

    def on_validation_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if self._bar and trainer.is_last_batch:
            self._bar.advance()

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close_bar()
        metrics = trainer.callback_metrics
        if "train_loss" not in metrics:
            return
        parts = [f"loss {metrics['train_loss']:.3f}"]
        if self._has_validated and "val" in self.model.scores:
            parts.append(f"val {self.model.task.format_metrics(self.model.scores['val'])}")
        if "images_per_second" in metrics:
            parts.append(f"{metrics['images_per_second']:,.0f} images/s")
        note(f"{_title(trainer)}: {', '.join(parts)}")

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._close_bar()

    def _open_bar(self, title: str, total: float) -> None:
        self._close_bar()
        if self.show_bars:
            self._bar = Progress(title, int(total) if math.isfinite(total) else None)

    def _close_bar(self) -> None:
        if self._bar:
            self._bar.close()
        self._bar = None


def _title(trainer: pl.Trainer) -> str:
    """Epochs count from 0 everywhere, as they do in Lightning and in `freeze.stages`."""
    title = f"Epoch {trainer.current_epoch}"
    remaining = (trainer.max_epochs or 0) - trainer.current_epoch - 1
    return f"{title} ({remaining} more)" if remaining > 0 else title
