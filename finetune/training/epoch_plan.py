"""What each epoch trains on: its image size, batch size, augmented view and number of batches."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from finetune.config.data import DataConfig
from finetune.data.decoding import Size
from finetune.data.preprocessing import rounded
from finetune.model.engine import Engine
from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Network
from finetune.training import devices
from finetune.utils import distributed
from finetune.utils.console import note, warn

_AUTOMATIC_VIEW_COUNT = 4


class ResizeStep(NamedTuple):
    """One step of progressive resizing, in epochs and pixels."""

    first_epoch: int
    image_size: Size
    batch_size: int | None


@dataclass(frozen=True)
class Epoch:
    """The plan for one epoch."""

    image_size: Size
    batch_size: int
    batch_count: int | None  # None is one pass over the training images
    view: int | None  # which of the fixed views of each image it uses; None makes new ones


@dataclass(frozen=True)
class EpochPlan:
    """A pure function from an epoch's number to what it trains on."""

    image_size: Size
    batch_size: int
    view_count: int | None  # how many views of each image the epochs cycle through; None makes new ones every time
    resize_steps: tuple[ResizeStep, ...] = ()
    batch_counts: tuple[int, ...] = ()  # for each epoch; the last one holds for all later epochs

    def epoch(self, number: int) -> Epoch:
        step = ResizeStep(0, self.image_size, None)
        for candidate in self.resize_steps:
            if candidate.first_epoch <= number:
                step = candidate
        batch_count = None
        if self.batch_counts:
            batch_count = self.batch_counts[min(number, len(self.batch_counts) - 1)]
        view = number % self.view_count if self.view_count else None
        return Epoch(step.image_size, step.batch_size or self.batch_size, batch_count, view)


def plan_resize_steps(
    settings: DataConfig, size: Size, max_epochs: int, network: Network, freeze_plan: FreezePlan
) -> tuple[ResizeStep, ...]:
    """Turn `data.progressive` into whole epochs, and into sizes that the backbone takes."""
    structure = freeze_plan.structure
    steps = []
    for step in settings.progressive:
        first_epoch = int(step.epoch)
        if step.epoch < 1:  # a share of the epochs
            first_epoch = int(step.epoch * max_epochs + 1e-9)
        if first_epoch >= max_epochs > 0:
            warn(
                f"data.progressive: epoch {first_epoch} never comes, as epochs count from 0 and there are {max_epochs}."
            )
        scaled = size
        if step.scale != 1:
            scaled = rounded([side * step.scale for side in size], structure.step)
        # A smaller size is only there to save time, so a backbone that cannot take it trains at the full one.
        if scaled != size and structure.explain_refusal(network.feature_extractor, scaled):
            warn(f"data.progressive: the backbone does not take {list(scaled)}, so that step trains at {list(size)}.")
            scaled = size
        steps.append(ResizeStep(first_epoch, scaled, step.batch_size))
    return tuple(sorted(steps, key=lambda step: step.first_epoch))


def find_batch_size(
    network: Network, freeze_plan: FreezePlan, engine: Engine, size: Size, image_count: int, device: torch.device
) -> int:
    """Decide `batch_size: auto` by trying the run's largest step: at full size, after the last unfreezing."""

    def try_step(count: int) -> None:
        images = torch.zeros(count, 3, *size, dtype=torch.uint8, device=device)
        with freeze_plan.dry_run(network, freeze_plan.last_stage_epoch) as parameters:
            with engine.context():
                outputs = network(images)
            torch.autograd.grad(outputs.sum(), parameters, allow_unused=True)

    own_choice = devices.automatic_batch_size(try_step, image_count // distributed.world_size(), device)
    batch_size = min(distributed.all_gather(own_choice))
    note(f"data.batch_size: {batch_size}")
    return batch_size


def choose_view_count(settings: DataConfig, augments: bool, automatic: int | None) -> int | None:
    """Decide `data.views`, given the count that `auto` stands for in this run."""
    if augments:
        return automatic if settings.views == "auto" else settings.views
    if settings.views not in ("auto", None, 1):
        warn("data.views has no effect without augmentation.")
    return 1


def automatic_view_count(freeze_plan: FreezePlan, max_epochs: int) -> int | None:
    """New views train better, so they are given up only where caching a few saves much of the work."""
    frozen_count = len(freeze_plan.frozen_blocks(max_epochs))
    block_count = len(freeze_plan.blocks)
    if block_count / 2 <= frozen_count < block_count and max_epochs > _AUTOMATIC_VIEW_COUNT:
        return _AUTOMATIC_VIEW_COUNT
    return None
