"""Learning from a transformers image processor what its model expects of an image.

Each family has settings of its own, such as `rescale_offset` or `do_flip_channel_order`. So the processor is run on a
test picture, and our normalisation is fitted to what comes out.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from finetune.data.preprocessing import Normalize
from finetune.errors import InputError, first_line
from finetune.model.tracing import noise_images

_TOLERANCE = 0.05  # in grey levels
_GEOMETRY = ("do_resize", "do_center_crop", "do_pad", "do_thumbnail", "do_align_long_axis")


@dataclass(frozen=True)
class Normalisation:
    """`mean` and `std` are for RGB pixels from 0 to 1. With `is_bgr`, the model takes the channels in reverse."""

    mean: list[float]
    std: list[float]
    is_bgr: bool


def input_size(settings: Mapping[str, Any], config: Any) -> list[int]:
    """The height and width that the model was trained at, from its processor's published settings."""
    size = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size = size or settings.get("size") or getattr(config, "image_size", 224)
    if isinstance(size, dict):
        size = [size["height"], size["width"]] if "height" in size else size.get("shortest_edge", 224)
    return [size, size] if isinstance(size, int) else list(size)


def measure_normalisation(processor: Any, size: list[int], name: str) -> Normalisation:
    """Find the normalisation that gives the processor's own tensor, or refuse the model if there is none.

    Resizing, cropping and padding are left out of the comparison, as we resize the whole picture ourselves.
    """
    picture = noise_images(1, (size[0], size[1]))
    # A second, darker picture shows up a processor that goes by each image's own statistics.
    pictures = torch.cat([picture, picture // 3])
    try:
        given = [Image.fromarray(each.permute(1, 2, 0).numpy()) for each in pictures]
        switched_off = {step: False for step in _GEOMETRY if getattr(processor, step, None)}
        expected = processor(images=given, return_tensors="pt", **switched_off)["pixel_values"]
    except Exception as error:  # each family has errors of its own
        raise unmatched(name, f"its image processor fails on a test picture ({first_line(error)})") from error
    if getattr(expected, "shape", None) != pictures.shape:
        raise unmatched(name, "its image processor turns a picture into a tensor of another shape")

    for is_bgr in (False, True):
        as_rgb = expected.flip(1) if is_bgr else expected
        normalisation = _fitted(pictures, as_rgb, is_bgr)
        normalize = Normalize(normalisation.mean, normalisation.std)
        if ((normalize(pictures) - as_rgb) * normalize.std).abs().max() < _TOLERANCE:
            return normalisation
    raise unmatched(name, "its image processor does more than scale and shift each channel")


def _fitted(pictures: torch.Tensor, outputs: torch.Tensor, is_bgr: bool) -> Normalisation:
    """Fit `output = (pixel - mean) / std` for each channel, by least squares."""
    means, stds = [], []
    for channel in range(3):
        pixels = pictures[:, channel].flatten().numpy() / 255
        slope, intercept = np.polyfit(pixels, outputs[:, channel].flatten().double().numpy(), 1)
        means.append(_rounded(-intercept / slope))
        stds.append(_rounded(1 / slope))
    return Normalisation(means, stds, is_bgr)


def _rounded(value: float) -> float:
    """Without the noise of float32, so that a published 0.485 comes out as just that."""
    return float(f"{round(value, 7):.6g}") + 0.0  # the sum turns -0.0 into 0.0


def unmatched(name: str, why: str) -> InputError:
    """The refusal of a model whose preprocessing we cannot reproduce."""
    return InputError(
        f"model.backbone: we cannot give {name} the input that it was trained on, as {why}.\n"
        "Choose another backbone, or wrap this one and its preprocessing in a module, given as a class_path."
    )
