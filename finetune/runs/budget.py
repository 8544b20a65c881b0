"""Fitting a whole schedule into a time, by choosing how many batches each epoch gets.

Stages, sizes and rates are all laid out over epochs, so they shrink or stretch with them. Before each epoch, the
time that is left, less what the end of the run needs, is shared among the epochs that are left.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pytorch_lightning as pl
import torch

from finetune.data.decoding import UnreadableError, decode
from finetune.data.refs import ImageRef, content, safe_threads
from finetune.model.freezing import eval_mode
from finetune.model.tracing import noise_images
from finetune.runs.evidence import KNOWN_IF_COSTLY
from finetune.training.feed import Feed
from finetune.training.module import TransferLearningModel
from finetune.utils import distributed
from finetune.utils.console import note, warn
from finetune.utils.units import format_seconds

_SECONDS_TO_SAVE = 2.5  # solving, writing the model and the report, and the process's own end
_MOST_SPENT_VALIDATING = 0.1


class TimeBudget(pl.Callback):
    def __init__(
        self,
        model: TransferLearningModel,
        seconds: float,
        started: float,
        test_images: Sequence[ImageRef],
        reports: bool,
    ) -> None:
        self.model, self.seconds, self.deadline, self.test_images = model, seconds, started + seconds, test_images
        self.reports = reports
        self.batches: dict[int, int] = {}
        self._per_image = 0.0  # seconds for a forward pass at full size
        self._per_pixel = 0.0  # seconds of training for each pixel, with what learns at present
        self._per_decode = 0.0
        self._between_epochs = 0.3
        self._start_ups: list[float] = []  # seconds that each epoch's first step took beyond a usual one
        self._first_step_ended: float | None = None
        self._views_cached = 0
        self._epoch_ended: float | None = None

    @property
    def feed(self) -> Feed:
        assert self.model.feed
        return self.model.feed

    def plan(self, epoch: int, sample: Callable[[], Any], one_pass: int) -> list[int]:
        """The batches of every epoch: those that are done as they were, and the rest as the clock now allows."""
        trainer = self.model.trainer
        self._plan_from(epoch, sample, one_pass)
        plans = distributed.all_gather((self.batches, trainer.check_val_every_n_epoch))
        self.batches, trainer.check_val_every_n_epoch = plans[0]
        return [self.batches.get(each, one_pass) for each in range(max(self.batches) + 1)]

    def _batch_size(self, epoch: int) -> int:
        return self.feed.views.batch_size(epoch) or self.feed.batch_size

    def _plan_from(self, epoch: int, sample: Callable[[], Any], one_pass: int) -> None:
        trainer = self.model.trainer
        epochs = range(epoch, max(trainer.max_epochs or 0, epoch + 1))
        if self._epoch_ended:
            caching = sum(self.feed.seconds_caching[self._views_cached :])
            self._between_epochs = time.perf_counter() - self._epoch_ended - caching
        if not self.batches:
            self._per_image, self._per_decode = self._time_forward(), self._time_decode()
            self._validate_less_often(len(epochs))
        if not self.batches or epoch in self.model.plan.stage_epochs:
            self._per_pixel = self._time_step(epoch, sample()) / (self._batch_size(epoch) * self._pixels(epoch))

        left = self.deadline - time.perf_counter() - self._reserve(epochs)
        images_each = left / (self._per_pixel * sum(map(self._pixels, epochs)))
        batches = round(images_each / self._batch_size(epoch))
        if batches < 1 and not self.batches:
            least = self.seconds - left + self._per_pixel * sum(self._batch_size(e) * self._pixels(e) for e in epochs)
            warn(
                f"time_budget: this run needs about {format_seconds(least)} even with one batch in each epoch. "
                "Lower trainer.max_epochs or data.image_size, or choose a smaller backbone."
            )
        if not self.model.plan.trains_backbone and self.model.settings.head.solve and batches > one_pass:
            if not self.batches:
                note(
                    "time_budget: only a solved head learns, which more time would not improve, so the run ends early."
                )
            images_each = one_pass * self._batch_size(epoch)
        self.batches |= {each: max(1, round(images_each / self._batch_size(each))) for each in epochs}

    def on_train_epoch_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._epoch_started = time.perf_counter()
        self._first_step_ended = None

    def on_train_batch_end(self, trainer: pl.Trainer, _model: Any, _outputs: Any, batch: Any, _index: int) -> None:
        """An epoch's first step also starts workers, searches for kernels and compiles, so it is timed apart."""
        now = time.perf_counter()
        pixels = len(batch[1]) * self._pixels(trainer.current_epoch)
        if self._first_step_ended is None:
            self._first_step_ended = now
            self._pixels_since_first_step = 0
            if self._epoch_ended and self._is_like_the_one_before(trainer.current_epoch):
                self._start_ups.append(max(0.0, now - self._epoch_started - pixels * self._per_pixel))
            return
        self._pixels_since_first_step += pixels
        self._per_pixel = (now - self._first_step_ended) / self._pixels_since_first_step

    def on_train_epoch_end(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._epoch_ended, self._views_cached = time.perf_counter(), len(self.feed.seconds_caching)

    def _is_like_the_one_before(self, epoch: int) -> bool:
        """A new stage or size has its kernels set up once, which says nothing of the epochs after it."""
        same_shape = self._pixels(epoch) == self._pixels(epoch - 1)
        same_batch = self._batch_size(epoch) == self._batch_size(epoch - 1)
        return same_shape and same_batch and epoch not in self.model.plan.stage_epochs

    def _pixels(self, epoch: int) -> int:
        return math.prod(self.feed.views.size(epoch))

    def _pass_seconds(self, images: int) -> float:
        """For that many training or validation images to be scored. A frozen backbone's features are stored."""
        if not self.model.plan.trains_backbone and self.feed.store:
            return 0.0
        return (
            images
            * (self._per_image + (0 if self.feed.pixels.is_stored else self._per_decode))
            / distributed.world_size()
        )

    def _validation_seconds(self) -> float:
        return self._pass_seconds(len(self.feed.images.val)) * self.model.trainer.enable_validation

    def _reserve(self, epochs: range) -> float:
        """The time that the rest of the run needs besides its training steps."""
        model, feed, every = self.model, self.feed, self.model.trainer.check_val_every_n_epoch or 1
        validating = sum((epoch + 1) % every == 0 for epoch in epochs) * self._validation_seconds()
        extracts_again = model.plan.trains_backbone and model.settings.head.solve
        some = min(KNOWN_IF_COSTLY, len(feed.images.train)) * self.reports + len(feed.images.val)
        extracting = self._pass_seconds(len(feed.images.labels) if extracts_again else some)
        if self.reports and not self.batches and not feed.has_features:  # the pass that finds suspect labels
            extracting += self._pass_seconds(len(feed.images.labels))
        new_views = max(0, min(feed.views.count or 0, epochs.stop) - epochs.start - 1)
        caching = new_views * max(feed.seconds_caching, default=0.0)
        testing = len(self.test_images) * (self._per_image + self._per_decode) / distributed.world_size()
        checkpoints = (len(epochs) + 1) * self._between_epochs
        starting = len(epochs) * min(self._start_ups, default=0.0)
        return validating + extracting + caching + testing + checkpoints + starting + _SECONDS_TO_SAVE

    def _validate_less_often(self, epochs: int) -> None:
        trainer = self.model.trainer
        affordable = _MOST_SPENT_VALIDATING * self.seconds / max(self._validation_seconds(), 1e-9)
        watched = trainer.early_stopping_callback or any(
            each.reduce_on_plateau for each in trainer.lr_scheduler_configs
        )
        if affordable < epochs and trainer.check_val_every_n_epoch == 1 and not watched:
            trainer.check_val_every_n_epoch = math.ceil(epochs / max(1, int(affordable)))
            note(f"time_budget: validating every {trainer.check_val_every_n_epoch} epochs, to leave time for training.")

    def _time_forward(self) -> float:
        images = noise_images(8, self.feed.size).to(self.model.device)
        with eval_mode(self.model), torch.no_grad(), self.feed.precision.context():
            return _fastest(lambda: self.model(images).sum().item()) / len(images)

    def _time_decode(self) -> float:
        sample = (self.test_images or self.feed.images.images)[:4]
        started = time.perf_counter()
        for image in sample:
            with suppress(UnreadableError):
                decode(content(image), self.feed.size, self.feed.pixel_range)
        return (time.perf_counter() - started) / len(sample) / safe_threads(sample)

    def _time_step(self, epoch: int, batch: Any) -> float:
        """Forward and backward on a real batch, in eval mode and with no optimizer step, so that nothing changes."""
        model = self.model
        images, labels = model.transfer_batch_to_device(batch, model.device, 0)
        images = self.feed.on_device(images)

        def step() -> None:
            with self.feed.precision.context():
                loss = model.objective.total(model.losses((images, labels)))
            torch.autograd.grad(loss, learning, allow_unused=True)
            loss.item()

        with model.trying(epoch) as learning:
            return _fastest(step)


def _fastest(work: Callable[[], Any]) -> float:
    """Time two calls. The first may be mostly kernel search and compilation, however long it takes."""
    times: list[float] = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
