"""Subclasses as users write them, to be reached by class_path."""

from pathlib import Path
from typing import ClassVar

import lightning
import torch
from kit import own_loader
from torch import nn
from torch.nn import functional

from finetune import ImageDataModule, TransferLearningModel


class Scaled(TransferLearningModel):
    """An argument, a parameter, and a forward whose effect shows in every prediction."""

    def __init__(self, *args, shift: float = 0.0, **options):
        super().__init__(*args, **options)
        self.shift = shift
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, images):
        assert isinstance(images, torch.Tensor) and images.ndim == 4
        logits = super().forward(images) * self.gain
        return logits + self.shift * (torch.arange(logits.shape[1], device=logits.device) == 0)


class OwnStep(TransferLearningModel):
    """Only training differs, so its predictions need none of its code."""

    batches: ClassVar[list] = []

    def training_step(self, batch, batch_idx):
        images, labels = batch
        OwnStep.batches.append(images)
        return functional.cross_entropy(self(images), labels)


class FixedBackbone(TransferLearningModel):
    """Fixes two options, gives another a default of its own, and takes a module."""

    def __init__(self, activation: nn.Module, ema: float = 0.5, **options):
        super().__init__(backbone="test_resnet", pretrained=False, ema=ema, **options)
        self.activation = activation

    def forward(self, images):
        return self.fc(self.activation(self.feature_extractor(images)))


class Boosted(TransferLearningModel):
    """Arguments without annotations, whose defaults a file cannot hold."""

    def __init__(self, boost={0: 1e4}, activation=nn.Tanh, **options):  # noqa: B006
        super().__init__(**options)
        self.boost = boost
        self.activation = activation()

    def forward(self, images):
        logits = self.activation(super().forward(images))
        return logits + torch.tensor([self.boost.get(index, 0.0) for index in range(logits.shape[1])])


class TestsOnBlack(TransferLearningModel):
    """Only its scoring differs."""

    def test_step(self, batch, batch_idx):
        super().test_step((torch.zeros_like(batch[0]), batch[1]), batch_idx)


class OwnValidation(ImageDataModule):
    def val_dataloader(self):
        return own_loader()


class Inverted(ImageDataModule):
    def __init__(self, white: int = 255, **options):
        super().__init__(**options)
        self.white = white

    def on_after_batch_transfer(self, batch, dataloader_idx):
        images, labels = super().on_after_batch_transfer(batch, dataloader_idx)
        return self.white - images, labels


class Tensors(lightning.LightningDataModule):
    """From the other of Lightning's two packages. It names its classes only in `setup`."""

    def __init__(self, count: int):
        super().__init__()
        self.count = count

    def setup(self, stage):
        self.classes = ["red", "green", "blue"]
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.loaders = [own_loader(self.count), own_loader(9)]

    def train_dataloader(self):
        return self.loaders[0]

    def val_dataloader(self):
        return [self.loaders[1]]

    def teardown(self, stage):
        Path("torn down").touch()
        self.loaders = None
