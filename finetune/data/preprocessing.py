"""What a model does to pixels before its backbone sees them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from finetune.data.decoding import Size, upright_size
from finetune.data.refs import ImageRef, content
from finetune.utils.batching import subsample

_SAMPLED_HEADERS = 200
_MOST_ELONGATED = 4.0


class Normalize(nn.Module):
    """Normalises uint8 batches. Float batches are taken as normalised already."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(1, -1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        return images.to(self.mean.dtype).sub_(self.mean).div_(self.std) if images.dtype == torch.uint8 else images


def sample(images: Sequence[ImageRef]) -> Sequence[ImageRef]:
    return subsample(images, _SAMPLED_HEADERS)


def median_aspect(images: Sequence[ImageRef]) -> float:
    """Width over height, from the headers of a sample."""
    ratios = [size[1] / size[0] for image in sample(images) if (size := upright_size(content(image))) and all(size)]
    return float(np.clip(np.median(ratios), 1 / _MOST_ELONGATED, _MOST_ELONGATED)) if ratios else 1.0


def shaped(pixels: float, aspect: float, multiple: int) -> Size:
    """The size with about that many pixels and that aspect ratio, whose sides are multiples of `multiple`."""
    return rounded((math.sqrt(pixels / aspect), math.sqrt(pixels * aspect)), multiple)


def rounded(size: Sequence[float], multiple: int) -> Size:
    height, width = (max(1, round(side / multiple)) * multiple for side in size)
    return height, width


def resize(images: Tensor, size: Size) -> Tensor:
    """Resize a uint8 batch, with antialiasing."""
    if tuple(images.shape[-2:]) == tuple(size):
        return images
    if images.device.type == "cpu":  # only the CPU has a uint8 kernel, and it is the fastest there
        return nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
    return nn.functional.interpolate(images.float(), size, mode="bilinear", antialias=True).round_().to(torch.uint8)
