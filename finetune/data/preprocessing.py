"""Prepares pixels for a backbone: chooses the input size, resizes and normalizes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.data.decoding import Size, upright_size
from finetune.data.refs import ImageRef, content
from finetune.utils.batching import subsample

_SAMPLE_SIZE = 200
_MAX_ASPECT_RATIO = 4.0


class Normalize(nn.Module):
    """Normalizes uint8 batches with a mean and a standard deviation. Float batches count as already normalized."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            per_channel = torch.tensor(values).view(1, -1, 1, 1)
            self.register_buffer(name, 255 * per_channel, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Return the normalized batch, in channels-last memory format."""
        images = images.contiguous(memory_format=torch.channels_last)
        if images.dtype != torch.uint8:
            return images
        images = images.to(self.mean.dtype)
        return images.sub_(self.mean).div_(self.std)


def sample_images(images: Sequence[ImageRef]) -> Sequence[ImageRef]:
    """Return an evenly spaced sample that is small enough to inspect quickly."""
    return subsample(images, _SAMPLE_SIZE)


def median_aspect(images: Sequence[ImageRef]) -> float:
    """Estimate the median ratio of width to height, from the headers of a sample of the images."""
    ratios = [width / height for height, width in _sample_sizes(images)]
    if not ratios:
        return 1.0
    median = np.median(ratios)
    clipped = np.clip(median, 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO)
    return float(clipped)


def median_pixel_count(images: Sequence[ImageRef]) -> float:
    """Estimate the median number of pixels in the same way. It is 0 if no header can be read."""
    return float(np.median([math.prod(size) for size in _sample_sizes(images)] or [0]))


def _sample_sizes(images: Sequence[ImageRef]) -> list[Size]:
    sizes = (upright_size(content(image)) for image in sample_images(images))
    return [size for size in sizes if size is not None and 0 not in size]


def shaped(pixels: float, aspect: float, multiple: int) -> Size:
    """Return a size with about that many pixels and that aspect ratio, whose sides are multiples of `multiple`."""
    height = math.sqrt(pixels / aspect)
    width = math.sqrt(pixels * aspect)
    return rounded((height, width), multiple)


def rounded(size: Sequence[float], multiple: int) -> Size:
    """Round both sides of a size to the nearest positive multiple of `multiple`."""

    def round_side(side: float) -> int:
        steps = round(side / multiple)
        return max(1, steps) * multiple

    height, width = size
    return round_side(height), round_side(width)


def resize(images: Tensor, size: Size) -> Tensor:
    """Resize a uint8 batch, with antialiasing."""
    current_size = tuple(images.shape[-2:])
    if current_size == tuple(size):
        return images
    if images.device.type == "cpu":
        # Only the CPU has a uint8 kernel, and there it is the fastest one.
        return functional.interpolate(images, size, mode="bilinear", antialias=True)
    resized = functional.interpolate(images.float(), size, mode="bilinear", antialias=True)
    return resized.round_().to(torch.uint8)
