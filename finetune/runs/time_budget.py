"""Fitting a whole schedule into a given time, by choosing how many batches each epoch gets.

Freeze stages, image sizes and learning rates are all laid out over epochs, so they shrink or stretch with them. Before
each epoch, the time that is left, less what the end of the run needs, is shared among the epochs that are left.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch

from finetune.data.decoding import UnreadableError, decode
from finetune.data.refs import content, safe_threads
from finetune.errors import InputError
from finetune.model.freezing import eval_mode
from finetune.model.tracing import noise_images
from finetune.runs.finalize import OOD_EXAMPLES_IF_COSTLY
from finetune.training import lightning_compat
from finetune.training.callbacks.recenter import count_images_to_recenter
from finetune.training.datamodule import ImageDataModule
from finetune.training.devices import engine_of
from finetune.training.epoch_plan import EpochPlan
from finetune.training.module import TransferLearningModel
from finetune.training.stage_data import StageData
from finetune.utils import distributed
from finetune.utils.console import note, warn
from finetune.utils.units import format_seconds

_SECONDS_TO_SAVE = 2.5  # fitting the probe, writing the model and the report, and the process's own end
_MOST_SPENT_VALIDATING = 0.1  # as a share of the budget


def check_time_budget(trainer: pl.Trainer, data: Any) -> None:
    if not isinstance(data, ImageDataModule):
        raise InputError(
            f"time_budget decides how many batches each epoch gets, which {type(data).__name__} does not allow.\n"
            "Use trainer.max_time, or a subclass of finetune.ImageDataModule."
        )
    if (trainer.max_epochs or 0) < 1 or trainer.max_steps != -1 or trainer.limit_train_batches != 1.0:
        raise InputError(
            "time_budget decides how many batches each epoch gets.\n"
            "It needs trainer.max_epochs above 0, and neither max_steps nor limit_train_batches."
        )


class TimeBudget(lightning_compat.LateCallback):
    """Measures how fast training goes, and gives the DataModule a new `EpochPlan` before each epoch.

    `started` is the `time.perf_counter()` reading from which the `seconds` count. `on_new_plan` is told of each plan.
    """

    def __init__(
        self,
        model: TransferLearningModel,
        data: ImageDataModule,
        seconds: float,
        started: float,
        writes_report: bool,
        on_new_plan: Callable[[], None],
    ) -> None:
        self.model = model
        self.data = data
        self.seconds = seconds
        self.deadline = started + seconds
        self.writes_report = writes_report
        self.on_new_plan = on_new_plan
        self.test_images = data.sources.listing("test").images if data.sources.has("test") else []
        self._batch_counts: dict[int, int] = {}  # by epoch

        # What has been measured, in seconds.
        self._per_forward = 0.0  # for one image at full size
        self._per_decode = 0.0
        self._per_pixel = 0.0  # of training, with what is trainable at present
        self._between_epochs = 0.3
        self._start_ups: list[float] = []  # what each epoch's first step took beyond a usual one

        self._epoch_started = 0.0
        self._epoch_ended: float | None = None
        self._first_step_ended: float | None = None
        self._pixels_since_first_step = 0
        self._views_cached = 0

    # ---- Planning

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        def plan_next_epoch() -> None:
            if trainer.current_epoch < (trainer.max_epochs or 0) and not trainer.should_stop:
                self._apply(self.plan(trainer.current_epoch))

        if trainer.limit_train_batches != 0:  # which is how a resumed run skips epochs that are done
            self._apply(self.plan(lightning_compat.first_epoch(trainer)))
            lightning_compat.call_between_steps(trainer, lambda: None, plan_next_epoch)

    def _apply(self, plan: EpochPlan) -> None:
        self.data.fit_plan.epochs = plan
        self.on_new_plan()

    def plan(self, epoch: int) -> EpochPlan:
        """Return a plan in which the epochs that are done stay as they were, and the rest fit the time that is left."""
        trainer = self.model.trainer
        batches, sampler = self.data.training_batches(epoch)
        epochs = range(epoch, max(trainer.max_epochs or 0, epoch + 1))
        is_first_plan = not self._batch_counts

        if self._epoch_ended:
            caching = sum(self._stage_data.feature_cache.seconds_per_view[self._views_cached :])
            self._between_epochs = time.perf_counter() - self._epoch_ended - caching
        if is_first_plan:
            self._per_forward = self._time_forward()
            self._per_decode = self._time_decode()
            self._validate_less_often(len(epochs))
        if is_first_plan or epoch in self.model.freeze_plan.stage_epochs:
            seconds = self._time_step(epoch, batches[next(iter(sampler))])
            self._per_pixel = seconds / (self._batch_size(epoch) * self._pixels(epoch))

        image_count = self._images_per_epoch(epochs, sampler.batches_per_pass)
        for number in epochs:
            self._batch_counts[number] = max(1, round(image_count / self._batch_size(number)))
        # Every rank follows the first one's clock.
        plans = distributed.all_gather((self._batch_counts, trainer.check_val_every_n_epoch))
        self._batch_counts, trainer.check_val_every_n_epoch = plans[0]
        counts = [self._batch_counts.get(number, sampler.batches_per_pass) for number in range(epochs.stop)]
        return replace(self.data.fit_plan.epochs, batch_counts=tuple(counts))

    def _images_per_epoch(self, epochs: range, batches_per_pass: int) -> float:
        is_first_plan = not self._batch_counts
        seconds_left = self.deadline - time.perf_counter() - self._seconds_besides_training(epochs)
        image_count = seconds_left / (self._per_pixel * sum(map(self._pixels, epochs)))
        batch_size = self._batch_size(epochs.start)
        batch_count = round(image_count / batch_size)

        if batch_count < 1 and is_first_plan:
            fewest_pixels = sum(self._batch_size(epoch) * self._pixels(epoch) for epoch in epochs)
            needed = self.seconds - seconds_left + self._per_pixel * fewest_pixels
            warn(
                f"time_budget: this run needs about {format_seconds(needed)} even with one batch in each epoch. "
                "Lower trainer.max_epochs or data.image_size, or choose a smaller backbone."
            )
        is_only_a_probe = self.model.uses_probe and not self.model.freeze_plan.trains_backbone
        if is_only_a_probe and batch_count > batches_per_pass:
            if is_first_plan:
                note("time_budget: more time would not improve a linear probe, so the run ends early.")
            return batches_per_pass * batch_size
        return image_count

    def _seconds_besides_training(self, epochs: range) -> float:
        """Estimate what the rest of the run needs besides its training steps."""
        dataset = self._stage_data.dataset
        cache = self._stage_data.feature_cache
        interval = self.model.trainer.check_val_every_n_epoch or 1
        validation_count = sum((epoch + 1) % interval == 0 for epoch in epochs)
        validating = validation_count * self._validation_seconds()

        if self.model.freeze_plan.trains_backbone and self.model.uses_probe:  # the probe is refitted
            extracted_images = len(dataset.labels)
        else:
            extracted_images = len(dataset.val)
            if self.writes_report:
                extracted_images += min(OOD_EXAMPLES_IF_COSTLY, len(dataset.train))
        if self.writes_report and not self._batch_counts and not cache.has_features:  # the search for label issues
            extracted_images += len(dataset.labels)
        extracting = self._forward_seconds(extracted_images)
        if cache.continues_from_activations:
            extracting *= 1 - len(cache.plan.blocks) / len(self.model.freeze_plan.blocks)

        view_count = min(self.data.fit_plan.epochs.view_count or 0, epochs.stop)
        caching = max(0, view_count - epochs.start - 1) * max(cache.seconds_per_view, default=0.0)
        testing = len(self.test_images) * (self._per_forward + self._per_decode) / distributed.world_size()
        checkpointing = (len(epochs) + 1) * self._between_epochs
        starting = len(epochs) * min(self._start_ups, default=0.0)
        return validating + extracting + caching + testing + checkpointing + starting + _SECONDS_TO_SAVE

    def _forward_seconds(self, image_count: int) -> float:
        """Estimate the time to score training or validation images. A frozen backbone's features are stored."""
        if not self.model.freeze_plan.trains_backbone and self._stage_data.feature_cache.store:
            return 0.0
        per_image = self._per_forward
        if not self._stage_data.images.is_stored:
            per_image += self._per_decode
        return image_count * per_image / distributed.world_size()

    def _validation_seconds(self) -> float:
        if not self.model.trainer.enable_validation:
            return 0.0
        image_count = len(self._stage_data.dataset.val)
        if self.model.freeze_plan.trains_backbone:  # one rank runs these images, while the others wait
            recentering_count = count_images_to_recenter(self.data, self.data.fit_plan.epochs.batch_size)
            image_count += recentering_count * distributed.world_size()
        return self._forward_seconds(image_count)

    def _validate_less_often(self, epoch_count: int) -> None:
        trainer = self.model.trainer
        affordable = _MOST_SPENT_VALIDATING * self.seconds / max(self._validation_seconds(), 1e-9)
        has_plateau_scheduler = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        is_monitored = has_plateau_scheduler or trainer.early_stopping_callback
        if affordable < epoch_count and trainer.check_val_every_n_epoch == 1 and not is_monitored:
            trainer.check_val_every_n_epoch = math.ceil(epoch_count / max(1, int(affordable)))
            note(f"time_budget: validating every {trainer.check_val_every_n_epoch} epochs, to leave time for training.")

    # ---- Measuring

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._epoch_started = time.perf_counter()
        self._first_step_ended = None

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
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

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._epoch_ended = time.perf_counter()
        self._views_cached = len(self._stage_data.feature_cache.seconds_per_view)

    def _is_like_the_one_before(self, epoch: int) -> bool:
        """A new stage or size has its kernels set up once, which says nothing of the epochs after it."""
        same_shape = self._pixels(epoch) == self._pixels(epoch - 1)
        same_batch = self._batch_size(epoch) == self._batch_size(epoch - 1)
        return same_shape and same_batch and epoch not in self.model.freeze_plan.stage_epochs

    def _time_forward(self) -> float:
        images = noise_images(8, self.data.fit_plan.epochs.image_size).to(self.model.device)
        with eval_mode(self.model), torch.no_grad(), engine_of(self.model.trainer).context():
            return _time_fastest(lambda: self.model(images).sum().item()) / len(images)

    def _time_decode(self) -> float:
        sample = (self.test_images or self._stage_data.dataset.images)[:4]
        architecture = self.model.architecture
        started = time.perf_counter()
        for image in sample:
            with suppress(UnreadableError):
                decode(content(image), self.data.fit_plan.epochs.image_size, architecture.pixel_range)
        return (time.perf_counter() - started) / len(sample) / safe_threads(sample)

    def _time_step(self, epoch: int, batch: Any) -> float:
        """Time a forward and a backward pass on a real batch, in a way that changes nothing."""
        model = self.model
        inputs, *targets = lightning_compat.move_to_device(batch, model.device)
        inputs = self.data.finish_inputs(inputs)

        def step() -> None:
            with engine_of(model.trainer).context():
                loss = model.objective.total(model.compute_losses((inputs, *targets)))
            torch.autograd.grad(loss, parameters, allow_unused=True)
            loss.item()

        with model.freeze_plan.dry_run(model, epoch) as parameters:
            return _time_fastest(step)

    @property
    def _stage_data(self) -> StageData:
        return self.data.prepare("fit")

    def _batch_size(self, epoch: int) -> int:
        return self.data.fit_plan.epochs.epoch(epoch).batch_size

    def _pixels(self, epoch: int) -> int:
        return math.prod(self.data.fit_plan.epochs.epoch(epoch).image_size)


def _time_fastest(work: Callable[[], Any]) -> float:
    """Time two calls. The first may be mostly kernel search and compilation, however long it takes."""
    durations = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        durations.append(time.perf_counter() - started)
    return min(durations)
