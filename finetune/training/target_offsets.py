"""Gives a regression model the offsets that let float32 tell its targets apart. `tasks/base.py` defines them."""

import numpy as np
import torch
from torch import Tensor

from finetune.data.dataset import ImageDataset
from finetune.data.listing import Listing
from finetune.errors import join_names
from finetune.model.network import Network
from finetune.utils.console import note, warn

_FARTHEST_MEAN = 1000  # from the labels' own mean, in their standard deviations; beyond it float32 blurs them


def choose(network: Network, training_images: Listing) -> None:
    """Set the offsets that suit the training labels. An inherited head still predicts the same, if that is near."""
    dataset = ImageDataset.from_listings({"train": training_images}, network.classes, network.task)
    offsets = network.task.choose_offsets(dataset.labels)
    previous = network.architecture.target_offsets
    scale = network.fc.scale
    if offsets == previous or scale is None:
        return
    network.architecture.target_offsets = offsets

    labels = torch.from_numpy(network.task.subtract_offsets(dataset.labels, offsets))
    deviation, mean = torch.std_mean(labels.double(), dim=0, correction=0)
    same_predictions = scale.mean.cpu().double() + subtract(previous, offsets)
    is_near = (same_predictions - mean).abs() <= _FARTHEST_MEAN * deviation
    scale.mean.copy_(torch.where(is_near, same_predictions, mean).float())


def subtract(offsets: list[float] | None, others: list[float] | None) -> Tensor:
    """Return the float64 shift that makes values which are relative to `offsets` relative to `others`."""
    return torch.tensor(offsets or [0.0], dtype=torch.float64) - torch.tensor(others or [0.0], dtype=torch.float64)


def make_relative(labels: Tensor, offsets: list[float]) -> Tensor:
    """Subtract the offsets from labels that still include them, as those from a user's own loader do.

    A batch does not say which loader made it. But an offset is thousands of times the spread of its target, so a label
    that includes it is nearer to it than to 0.
    """
    given = labels.cpu().double()
    relative = given - torch.tensor(offsets, dtype=torch.float64)
    nearer_to_zero = torch.where(relative.abs() < given.abs(), relative, given)
    return nearer_to_zero.float().to(labels.device)


def announce(dataset: ImageDataset, offsets: list[float] | None) -> None:
    """Name the targets that have an offset, and warn of those that need one which the model lacks."""
    if dataset.task.is_classification:
        return
    labels = dataset.labels[dataset.sources["train"]]
    if offsets:
        named = [f"{name} ({offset:.15g})" for name, offset in zip(dataset.classes, offsets, strict=True) if offset]
        note(
            f"To keep their precision, these targets are trained relative to an offset: {join_names(named)}. "
            "Predictions include it."
        )
        labels = labels - np.array(offsets)
    warn_if_rounded(dataset.task.choose_offsets(labels), dataset.classes)


def warn_if_rounded(needed_offsets: list[float] | None, classes: list[str]) -> None:
    """Warn of the targets that need an offset, in a fit that cannot give them one."""
    if needed_offsets is None:
        return
    names = [name for name, offset in zip(classes, needed_offsets, strict=True) if offset]
    warn(
        f"The values of {join_names(names)} are too close together for their size, so float32 rounds them in this fit. "
        "Subtract a constant from them, or fit a new TransferLearningModel on an ImageDataModule, which does that."
    )
