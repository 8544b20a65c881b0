"""Works out from a transformers image processor what input its model expects.

Each family has settings of its own, such as `rescale_offset` or `do_flip_channel_order`. So instead of interpreting
them, the processor is run on test images, and a normalisation is fitted to its output.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from finetune.data.preprocessing import Normalize
from finetune.errors import InputError, first_line
from finetune.model.backbones import hub
from finetune.model.tracing import noise_images

_DEFAULT_SIZE = 224
_TOLERANCE = 0.05  # in grey levels
_GEOMETRIC_STEPS = ("do_resize", "do_center_crop", "do_pad", "do_thumbnail", "do_align_long_axis")


@dataclass(frozen=True)
class Normalisation:
    """The mean and standard deviation for RGB pixels from 0 to 1, and whether the model takes the channels as BGR."""

    mean: list[float]
    std: list[float]
    is_bgr: bool


def load_processor(name: str, source: str, config: Any) -> tuple[Any, dict[str, Any]]:
    """Return the image processor that was published at `source`, and its settings. Errors call the backbone `name`."""
    import transformers

    try:
        settings, _ = hub.fetch(transformers.ImageProcessingMixin.get_image_processor_dict, source)
    except OSError as error:
        raise InputError(
            f"model.backbone: {name} has no preprocessor_config.json within reach, so its normalisation is unknown.\n"
            "Check the connection, or save its image processor into the model's folder."
        ) from error

    class_name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    has_remote_code = "AutoImageProcessor" in settings.get("auto_map", {})
    if has_remote_code and not hasattr(transformers, str(class_name)):
        raise _unsupported(name, "it has an image processor of its own, whose code is never run for you")
    if class_name is None and type(config) not in transformers.IMAGE_PROCESSOR_MAPPING:
        # ViT's processor stands in, since it only rescales and normalises.
        return transformers.ViTImageProcessor.from_dict(settings), settings
    try:
        loader = transformers.AutoImageProcessor.from_pretrained
        processor = hub.fetch(loader, source, config=config, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise _unsupported(name, f"its image processor cannot be built ({first_line(error)})") from error
    return processor, settings


def read_input_size(settings: Mapping[str, Any], config: Any) -> list[int]:
    """Return the height and width that the model was trained at, from its processor's published settings."""
    size: Any = None
    if settings.get("do_center_crop", True):
        size = settings.get("crop_size")
    if not size:
        size = settings.get("size") or getattr(config, "image_size", _DEFAULT_SIZE)

    if isinstance(size, dict):
        if "height" in size:
            return [size["height"], size["width"]]
        size = size.get("shortest_edge", _DEFAULT_SIZE)
    if isinstance(size, int):
        return [size, size]
    return list(size)


def measure_normalisation(processor: Any, size: list[int], name: str) -> Normalisation:
    """Find the normalisation that reproduces the processor's output, or refuse the model if there is none."""
    height, width = size[:2]
    noise = noise_images(1, (height, width))
    # A second, darker image exposes a processor that normalises each image by its own statistics.
    images = torch.cat([noise, noise // 3])
    expected = _run_processor(processor, images, name)

    for is_bgr in (False, True):
        expected_rgb = expected.flip(1) if is_bgr else expected
        mean, std = _fit_mean_and_std(images, expected_rgb)
        normalize = Normalize(mean, std)
        errors = (normalize(images) - expected_rgb) * normalize.std
        if errors.abs().max() < _TOLERANCE:
            return Normalisation(mean, std, is_bgr)
    raise _unsupported(name, "its image processor does more than scale and shift each channel")


def _run_processor(processor: Any, images: Tensor, name: str) -> Tensor:
    """Process uint8 images without resizing, cropping or padding, since finetune resizes whole images itself."""
    try:
        pil_images = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]
        disabled_steps = {step: False for step in _GEOMETRIC_STEPS if getattr(processor, step, None)}
        batch = processor(images=pil_images, return_tensors="pt", **disabled_steps)
        outputs: Tensor = batch["pixel_values"]
    except Exception as error:  # each family has errors of its own
        raise _unsupported(name, f"its image processor fails on a test image ({first_line(error)})") from error
    if getattr(outputs, "shape", None) != images.shape:
        raise _unsupported(name, "its image processor turns an image into a tensor of another shape")
    return outputs


def _fit_mean_and_std(images: Tensor, outputs: Tensor) -> tuple[list[float], list[float]]:
    """Fit `output = (pixel - mean) / std` for each channel, by least squares."""
    means = []
    stds = []
    for channel in range(3):
        pixels = images[:, channel].flatten().numpy() / 255
        values = outputs[:, channel].flatten().double().numpy()
        slope, intercept = np.polyfit(pixels, values, 1)
        means.append(_round_off_noise(-intercept / slope))
        stds.append(_round_off_noise(1 / slope))
    return means, stds


def _round_off_noise(value: float) -> float:
    """Remove the rounding error of float32, so that a published 0.485 comes out as exactly that."""
    return float(f"{round(value, 7):.6g}") + 0.0  # the addition turns -0.0 into 0.0


def _unsupported(name: str, reason: str) -> InputError:
    """Build the error for a model whose preprocessing cannot be reproduced."""
    return InputError(
        f"model.backbone: we cannot give {name} the input that it was trained on, as {reason}.\n"
        "Choose another backbone, or wrap this one and its preprocessing in a module, given as a class_path."
    )
