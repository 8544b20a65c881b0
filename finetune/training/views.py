"""What the training images look like in each epoch: their augmentation, size and batch size."""

from typing import TYPE_CHECKING, Any

import numpy as np

from finetune.cache.keys import tensor_digest
from finetune.config.serialize import to_plain
from finetune.data.augment import Augmenter
from finetune.data.decoding import Size
from finetune.data.preprocessing import rounded
from finetune.model.tracing import noise_images
from finetune.utils.console import warn

if TYPE_CHECKING:
    from finetune.training.datamodule import ImageDataModule
    from finetune.training.module import TransferLearningModel

_STORED_VIEWS = 4


class Views:
    """`count` is how many views of each image the epochs cycle through; None gives new ones every time."""

    def __init__(self, data: "ImageDataModule", model: "TransferLearningModel | None", size: Size, seed: int) -> None:
        self.augment = data.augment or "none"
        if self.augment == "auto":
            self.augment = "light" if model is None or model.plan.trains_backbone else "none"
        self.augmenter = Augmenter(self.augment, data.flip, seed)
        self.mixes = bool(data.mixup or data.cutmix)
        # Also shows, before any long work, that the user's transforms run.
        sample = self.augmenter(noise_images(4, size), self.augmenter.draws(np.arange(4), 0), size)
        own = self.augmenter.transforms
        self.identity: Any = [seed, to_plain(self.augmenter.preset), own and repr(own.steps), tensor_digest([sample])]

        epochs = max(model.trainer.max_epochs or 0, 0) if model else 0
        self._steps: list[tuple[int, Size, int | None]] = [(0, size, None)]
        for step in data.progressive if model else []:
            assert model is not None
            first = int(step.epoch * epochs + 1e-9) if step.epoch < 1 else int(step.epoch)
            self._steps.append((first, _scaled(model, size, step.scale), step.batch_size))
            if first >= epochs > 0:
                warn(f"data.progressive: epoch {first} never comes, as epochs count from 0 and there are {epochs}.")
        self._steps.sort(key=lambda step: step[0])

        self.count = self._automatic_count(data, model, epochs) if data.views == "auto" else data.views
        if not self.augmenter.is_random:
            if data.views not in ("auto", None, 1):
                warn("data.views has no effect without augmentation.")
            self.count = 1

    def size(self, epoch: int) -> Size:
        return self._step(epoch)[1]

    def batch_size(self, epoch: int) -> int | None:
        """Where a step has its own."""
        return self._step(epoch)[2]

    def _step(self, epoch: int) -> tuple[int, Size, int | None]:
        return [step for step in self._steps if step[0] <= epoch][-1]

    def _automatic_count(self, data: "ImageDataModule", model: "TransferLearningModel | None", epochs: int) -> Any:
        """Fresh views train better, so they are given up only where storing a few saves much of the work."""
        if model is None or not model.settings.cache or model.settings.distill.teacher or self.mixes:
            return None
        still, blocks = len(model.plan.frozen_blocks(epochs)), len(model.plan.blocks)
        pays = blocks / 2 <= still < blocks and epochs > _STORED_VIEWS and not (data.progressive or data.pace)
        return _STORED_VIEWS if pays else None


def _scaled(model: "TransferLearningModel", size: Size, scale: float) -> Size:
    """A smaller size is only there to save time, so a backbone that cannot take it trains at the full one."""
    scaled = size if scale == 1 else rounded([side * scale for side in size], model.structure.step)
    if scaled != size and model.structure.failure(model.feature_extractor, scaled):
        warn(f"data.progressive: the backbone does not take {list(scaled)}, so that step trains at {list(size)}.")
        return size
    return scaled
