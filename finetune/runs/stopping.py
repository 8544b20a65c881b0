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

from finetune.runs import lightning_loops
from finetune.runs.recording import Curves
from finetune.training import devices
from finetune.training.module import TransferLearningModel
from finetune.training.vitals import STEPS_BETWEEN_CHECKS, check_weights
from finetune.utils import distributed
from finetune.utils.signals import STOPS, Stopped

SECONDS_BETWEEN_SAVES = 180


class StopRequests:
    """SIGINT and SIGTERM stop the run at once, unless it has `unsaved` steps. Then they are left for it to notice."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.unsaved = False
        self._process = os.getpid()

    def handle(self, number: int, _frame: Any) -> None:
        if os.getpid() != self._process:  # a loader worker that has only just been forked
            return
        # A rank can get one signal twice, from the terminal and from its launcher.
        first, insists = (
            self.received is None,
            self.received == number == signal.SIGINT and distributed.world_size() == 1,
        )
        self.received = self.received or number
        if insists or (first and not self.unsaved):
            raise Stopped(number)

    def forget(self) -> None:
        self.received = None


class LastCheckpoint(pl.Callback):
    """Saves after every epoch, every few minutes within one, and when a signal has come."""

    def __init__(
        self, model: TransferLearningModel, path: Path, stops: StopRequests, curves: Curves, started: float
    ) -> None:
        self.model, self.path, self.stops, self.curves, self.started = model, path, stops, curves, started
        self._saved_at, self._looks, self._saving = time.monotonic(), 0, False

    def attach(self, trainer: pl.Trainer) -> None:
        lightning_loops.call_between_steps(trainer, self._look, lambda: self._look(due=True))

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.stops.unsaved = True

    def on_validation_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and lightning_loops.is_between_updates(trainer):
            self._look()

    def on_save_checkpoint(self, trainer: pl.Trainer, _model: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        jobs = self.model.feed.jobs if self.model.feed else None
        checkpoint["run"] = {
            "curves": self.curves.rows,
            "seconds": time.perf_counter() - self.started,
            "stopped_early": trainer.should_stop,
            "epoch_shape": jobs
            and [len(jobs), jobs.batch_size * distributed.world_size(), trainer.accumulate_grad_batches],
        }
        if self._saving:
            lightning_loops.tidy_position(checkpoint, trainer.validating)

    def save(self) -> None:
        check_weights(self.model)
        self._saving = True
        try:
            self.model.trainer.save_checkpoint(self.path, weights_only=False)
        finally:
            self._saving = False
        self._saved_at, self.stops.unsaved = time.monotonic(), False

    def _look(self, due: bool = False) -> None:
        """All ranks look at the same moments, and act on what any of them has seen."""
        self._looks += 1
        is_fast = distributed.world_size() > 1 and devices.is_accelerator(self.model.device)
        if not due and is_fast and self._looks % STEPS_BETWEEN_CHECKS:
            return
        due = due or time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES
        due, *received = distributed.any_rank(due, *(self.stops.received == each for each in STOPS))
        if any(received):
            self.stops.received = self.stops.received or (signal.SIGINT if received[0] else signal.SIGTERM)
        if due or any(received):
            self.save()
            if self.stops.received:  # also one that came while saving
                raise Stopped(self.stops.received)


class SeededSteps(pl.Callback):
    """Dropout and the like draw from the seed, the rank and the step's place, so a resumed run draws the same."""

    def __init__(self, model: TransferLearningModel) -> None:
        self.model = model

    def on_train_batch_start(self, trainer: pl.Trainer, _model: pl.LightningModule, _batch: Any, index: int) -> None:
        assert self.model.feed
        place = [self.model.feed.seed, trainer.current_epoch, index, distributed.rank()]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.model.device.type != "cpu":
            torch.get_device_module(self.model.device).manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
