"""Augmentation: presets that work on a whole batch on its device, the user's own transforms, mixup and cutmix."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from finetune.config import instantiate
from finetune.data.decoding import Size, UnreadableError, as_image, decode
from finetune.data.preprocessing import resize
from finetune.data.randomness import uniform
from finetune.errors import InputError, did_you_mean, first_line

DRAWS = 10  # random numbers that a preset takes for each image


@dataclass(frozen=True)
class Preset:
    smallest_crop: float = 1.0  # as a share of the area
    stretch: float = 1.0  # the most that a crop's aspect ratio differs from the image's
    degrees: float = 0.0
    colour: float = 0.0  # the most that brightness, contrast and saturation change
    flip: bool = True


PRESETS = {
    "flip": Preset(),
    "light": Preset(smallest_crop=0.5, stretch=4 / 3),
    "medium": Preset(smallest_crop=0.5, stretch=4 / 3, degrees=10, colour=0.2),
    "strong": Preset(smallest_crop=0.15, stretch=3 / 2, degrees=25, colour=0.4),
}


def preset_named(name: str, flip: bool) -> Preset | None:
    if name == "none":
        return None
    if name not in PRESETS:
        known = ["auto", "none", *PRESETS]
        raise InputError(
            f"data.augment: {name!r} is not a preset. {did_you_mean(name, known)}\n"
            f"Choose from {', '.join(known)}, or give a list of transforms by class_path."
        )
    return replace(PRESETS[name], flip=flip)


def apply_preset(preset: Preset, images: Tensor, draws: Tensor, size: Size) -> Tensor:
    """Crop, turn, flip and recolour each uint8 image by its own `draws`, and return it at `size`."""
    area, aspect, across, down, flip, turn, *colour = draws.float().unbind(dim=1)
    area = preset.smallest_crop + (1 - preset.smallest_crop) * area
    aspect = preset.stretch ** (2 * aspect - 1)
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    centre_x, centre_y = (1 - width) * (2 * across - 1), (1 - height) * (2 * down - 1)
    if preset.flip:
        width = torch.where(flip < 0.5, -width, width)
    angle = math.radians(preset.degrees) * (2 * turn - 1)
    # The grid's units are halves of each side, so a turn needs the aspect ratio to stay a turn and not a shear.
    wide = size[1] / size[0]
    top = torch.stack([width * angle.cos(), -height * angle.sin() / wide, centre_x], dim=1)
    bottom = torch.stack([width * angle.sin() * wide, height * angle.cos(), centre_y], dim=1)

    # Sampling does not antialias, so first shrink to what an average crop needs.
    zoom = math.sqrt(2 / (1 + preset.smallest_crop))
    source = min(images.shape[-2], round(size[0] * zoom)), min(images.shape[-1], round(size[1] * zoom))
    grid = nn.functional.affine_grid(torch.stack([top, bottom], 1), [len(images), 3, *size], align_corners=False)
    pixels = resize(images, source).float()
    pixels = nn.functional.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    if preset.colour:
        brightness, contrast, saturation = (1 + preset.colour * (2 * x.view(-1, 1, 1, 1) - 1) for x in colour[:3])
        grey = pixels.mean(dim=1, keepdim=True)
        pixels = grey.mean(dim=(2, 3), keepdim=True).lerp(grey.lerp(pixels, saturation), contrast) * brightness
    return pixels.round_().clamp_(0, 255).to(torch.uint8)


class Transforms:
    """The user's transforms. They get a PIL image at working size, and leave normalising to the model."""

    def __init__(self, given: Any) -> None:
        listed = given if isinstance(given, list | tuple) else [given]
        self.steps: list[Callable[[Any], Any]] = [
            instantiate.instantiate(instantiate.to_spec(each, "data.augment"), "data.augment")
            if instantiate.is_spec(each)
            else each
            for each in listed
        ]

    def __call__(self, pixels: Tensor, draw: float, size: Size) -> Tensor:
        image: Any = as_image(pixels)
        with _seeded(int(draw * 2**31)):
            for step in self.steps:
                try:
                    image = step(image)
                except Exception as error:
                    raise InputError(
                        f"data.augment: {type(step).__name__} failed: {first_line(error)}.\n"
                        "The first transform gets a PIL image at `data.image_size`."
                    ) from error
        try:
            return decode(image, size)
        except UnreadableError as error:
            raise InputError(
                f"data.augment: the transforms' result is not a picture: {error}.\n"
                "Leave Normalize out: the model normalises with its backbone's own values."
            ) from error


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the three generators that a transform might draw from, and put them back afterwards."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


class Augmenter:
    """Makes views of images. A view depends only on the seed, the view's number and the image's own content."""

    def __init__(self, augment: Any, flip: bool, seed: int) -> None:
        self.seed = seed
        self.preset = preset_named(augment, flip) if isinstance(augment, str) else None
        self.transforms = Transforms(augment) if augment and not isinstance(augment, str) else None

    @property
    def is_random(self) -> bool:
        """The user's transforms count as random, as nothing says that they are not."""
        return bool(self.preset or self.transforms)

    def draws(self, ids: np.ndarray, view: int) -> Tensor:
        return torch.from_numpy(uniform(ids, DRAWS, self.seed, view)).float()

    def __call__(self, images: Tensor, draws: Tensor, size: Size) -> Tensor:
        if self.preset:
            return apply_preset(self.preset, images, draws, size)
        if self.transforms:
            pairs = zip(images.cpu(), draws[:, 0].tolist(), strict=True)
            return torch.stack([self.transforms(image, draw, size) for image, draw in pairs])
        return resize(images, size)


class Mixed(NamedTuple):
    """The second label of each mixed image, and its share of the picture."""

    labels: Tensor
    share: float


def mix(images: Tensor, labels: Tensor, mixup: float, cutmix: float, seed: Sequence[int]) -> tuple[Tensor, Mixed]:
    """Blend each uint8 image with its neighbour in the batch, or paste in a part of it."""
    rng = np.random.default_rng(seed)
    others = images.roll(1, dims=0)
    if cutmix and (not mixup or rng.random() < 0.5):
        height, width = images.shape[-2:]
        side = math.sqrt(rng.beta(cutmix, cutmix))
        rows, columns = round(height * side), round(width * side)
        top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
        images = images.clone()
        images[..., top : top + rows, left : left + columns] = others[..., top : top + rows, left : left + columns]
        share = rows * columns / (height * width)
    else:
        share = float(rng.beta(mixup, mixup))
        images = images.float().lerp_(others.float(), share).round_().to(torch.uint8)
    return images, Mixed(labels.roll(1, dims=0), share)
