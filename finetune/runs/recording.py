"""What a run writes and shows while it trains: curves, checkpoints and progress."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import TorchCheckpointIO

from finetune.config.serialize import to_plain
from finetune.errors import TrainingError
from finetune.run_folder import METRICS
from finetune.utils import distributed, files
from finetune.utils.console import Progress, note, warn


class Curves(Logger):
    """Writes `metrics.csv` with one row for each epoch. The head's start, if it was scored, is epoch -1."""

    folder: Path  # known once the run has claimed it

    def __init__(self) -> None:
        super().__init__()
        self.epoch = 0
        self.rows: dict[int, dict[str, float]] = {}
        self._unsaved = False

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(getattr(self, "folder", ""))

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """`config.yaml` holds them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if kept := {name: value for name, value in metrics.items() if name != "epoch" and not name.startswith("test_")}:
            self.rows.setdefault(int(metrics.get("epoch", self.epoch)), {}).update(to_plain(kept))
            self._unsaved = True

    def save(self) -> None:
        if self._unsaved and distributed.rank() == 0:
            columns = sorted({name for row in self.rows.values() for name in row}, key=_column_order)
            rows = ([epoch, *(_short(row.get(name)) for name in columns)] for epoch, row in self.rows.items())
            try:
                files.write_csv(self.folder / METRICS, ["epoch", *columns], rows)
                self._unsaved = False
            except TrainingError as error:
                if not isinstance(error.__cause__, PermissionError):
                    raise
                # Windows cannot replace a file that is open in a spreadsheet, which is no reason to stop training.
                warn(f"Cannot update {self.folder / METRICS}. If another program has it open, close it.", once=True)

    def finalize(self, status: str) -> None:
        self.save()


def _column_order(name: str) -> tuple[bool, str]:
    return not name.startswith(("train_", "val_")), name


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")


class EpochLines(Checkpoint):
    """Progress within an epoch, if `bars` is on, and one line after it.

    It is a Checkpoint only because Lightning calls those last, when the epoch's metrics have been logged.
    """

    def __init__(self, curves: Curves, bars: bool) -> None:
        self.curves, self.bars = curves, bars
        self._progress: Progress | None = None
        self._validated = False

    def on_train_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self.curves.epoch = trainer.current_epoch

    def on_train_epoch_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self.curves.epoch, self._validated = trainer.current_epoch, False
        batches = trainer.num_training_batches
        self._start(_title(trainer), int(batches) if math.isfinite(batches) else None)

    def on_train_batch_end(self, trainer: pl.Trainer, _model: Any, _outputs: Any, _batch: Any, index: int) -> None:
        if self.bars and not self._progress:  # an epoch that was resumed has no start
            self._start(_title(trainer), int(trainer.num_training_batches) - index)
        if self._progress:
            self._progress.advance()

    def on_validation_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._validated = True
        if trainer.is_last_batch:
            self._start("Validating", int(sum(trainer.num_val_batches)))

    def on_validation_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if self._progress and trainer.is_last_batch:
            self._progress.advance()

    def on_train_epoch_end(self, trainer: pl.Trainer, model: Any) -> None:
        self._close()
        metrics = trainer.callback_metrics
        if "train_loss" in metrics:
            parts = [f"loss {metrics['train_loss']:.3f}"]
            parts += (
                [f"val {model.task.format_metrics(model.scores['val'])}"]
                if self._validated and "val" in model.scores
                else []
            )
            parts += [f"{metrics['images_per_second']:,.0f} images/s"] if "images_per_second" in metrics else []
            note(f"{_title(trainer)}: {', '.join(parts)}")

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._close()

    def _start(self, title: str, total: int | None) -> None:
        self._close()
        self._progress = Progress(title, total) if self.bars else None

    def _close(self) -> None:
        if self._progress:
            self._progress.close()
        self._progress = None


def _title(trainer: pl.Trainer) -> str:
    """Epochs count from 0 everywhere, as they do in Lightning and in `freeze.stages`."""
    left = (trainer.max_epochs or 0) - trainer.current_epoch - 1
    return f"Epoch {trainer.current_epoch}" + (f" ({left} more)" if left > 0 else "")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own stages the file in $TMPDIR, from where the move is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        with files.atomic_write(Path(path)) as temporary, temporary.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # how torch reports a full disk
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        return None
