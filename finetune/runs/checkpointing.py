"""Being stopped at any moment: signals, `last.ckpt`, and steps whose randomness needs no saving."""

import os
import random
import signal
import time
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from finetune.training import devices, lightning_compat
from finetune.training.callbacks.monitor import STEPS_BETWEEN_CHECKS, check_weights
from finetune.training.module import TransferLearningModel
from finetune.utils import distributed, files
from finetune.utils.signals import STOPS, Stopped

SECONDS_BETWEEN_SAVES = 180


class StopRequests:
    """Handles SIGINT and SIGTERM. They stop the run at once, unless it has steps that `LastCheckpoint` must save."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.has_unsaved_steps = False
        self._process_id = os.getpid()

    def handle(self, number: int, _frame: Any) -> None:
        if os.getpid() != self._process_id:  # a loader worker that has only just been forked
            return
        is_first = self.received is None
        # A second Ctrl-C does not wait. One of several ranks gets each twice, from the terminal and from its launcher.
        insists = self.received == number == signal.SIGINT and distributed.world_size() == 1
        if is_first:
            self.received = number
        if insists or (is_first and not self.has_unsaved_steps):
            raise Stopped(number)

    def forget(self) -> None:
        self.received = None


class LastCheckpoint(pl.Callback):
    """Saves after every epoch, every few minutes within one, and when a signal has come."""

    def __init__(self, model: TransferLearningModel, path: Path, stops: StopRequests) -> None:
        self.model = model
        self.path = path
        self.stops = stops
        self._last_saved = time.monotonic()
        self._check_count = 0
        self._is_saving = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            lightning_compat.call_between_steps(trainer, self._save_if_due, lambda: self._save_if_due(is_due=True))

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.stops.has_unsaved_steps = True

    def on_validation_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        is_fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        if is_fitting and not lightning_compat.is_accumulating_gradients(trainer):  # no checkpoint holds gradients
            self._save_if_due()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_saving:
            lightning_compat.tidy_progress(checkpoint, trainer.validating)

    def save(self) -> None:
        trainer = self.model.trainer
        check_weights(trainer, self.model, self.model.freeze_plan)
        self._is_saving = True
        try:
            trainer.save_checkpoint(self.path, weights_only=False)
        finally:
            self._is_saving = False
        self._last_saved = time.monotonic()
        self.stops.has_unsaved_steps = False

    def _save_if_due(self, is_due: bool = False) -> None:
        """All ranks check at the same moments, and act on what any of them has seen."""
        self._check_count += 1
        is_costly = distributed.world_size() > 1 and devices.is_accelerator(self.model.device)
        if is_costly and not is_due and self._check_count % STEPS_BETWEEN_CHECKS:
            return
        is_due = is_due or time.monotonic() - self._last_saved > SECONDS_BETWEEN_SAVES
        own_signals = [self.stops.received == number for number in STOPS]
        is_due, *signals = distributed.any_rank(is_due, *own_signals)
        if any(signals) and not self.stops.received:
            self.stops.received = STOPS[signals.index(True)]
        if is_due or any(signals):
            self.save()
            if self.stops.received:  # also one that came while saving
                raise Stopped(self.stops.received)


class SeededSteps(pl.Callback):
    """Seeds each step from the run's seed, the epoch, the batch and the rank, so a resumed run draws the same."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        entropy = [self.seed, trainer.current_epoch, batch_idx, distributed.rank()]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type != "cpu":
            torch.get_device_module(pl_module.device).manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint whole or not at all. Lightning's own moves the file from $TMPDIR, which is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with files.atomic_write(Path(path)) as temporary, temporary.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                if isinstance(error.__context__, OSError):  # this is how torch reports a full disk
                    raise error.__context__ from None
                raise
