"""Data augmentation: batched presets that run on any device, the user's own transforms, mixup and CutMix."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.config import instantiate
from finetune.data.decoding import Size, UnreadableError, decode, to_pil_image
from finetune.data.preprocessing import resize
from finetune.data.randomness import stateless_uniform
from finetune.errors import InputError, did_you_mean, first_line

# Every image gets this many random numbers: six for the geometry, three for the colour, and a spare one.
_DRAWS_PER_IMAGE = 10
_GEOMETRY_DRAWS = slice(0, 6)
_COLOUR_DRAWS = slice(6, 9)


@dataclass(frozen=True)
class Preset:
    """The strength of the built-in augmentation. The field names are part of the feature cache's keys.

    Attributes:
        smallest_crop: The smallest random crop, as a fraction of the image's area.
        stretch: The largest factor between a crop's aspect ratio and the image's.
        degrees: The largest rotation.
        colour: The largest relative change of brightness, contrast and saturation.
        flip: Whether half of the images are flipped horizontally.
    """

    smallest_crop: float = 1.0
    stretch: float = 1.0
    degrees: float = 0.0
    colour: float = 0.0
    flip: bool = True


PRESETS = {
    "flip": Preset(),
    "light": Preset(smallest_crop=0.5, stretch=4 / 3),
    "medium": Preset(smallest_crop=0.5, stretch=4 / 3, degrees=10, colour=0.2),
    "strong": Preset(smallest_crop=0.15, stretch=3 / 2, degrees=25, colour=0.4),
}


def get_preset(name: str, flip: bool) -> Preset | None:
    """Look up a preset by its name. The name `none` gives None."""
    if name == "none":
        return None
    if name not in PRESETS:
        known = ["auto", "none", *PRESETS]
        suggestion = did_you_mean(name, known)
        raise InputError(
            f"data.augment: {name!r} is not a preset. {suggestion}\n"
            f"Choose from {', '.join(known)}, or give a list of transforms by class_path."
        )
    return replace(PRESETS[name], flip=flip)


def apply_preset(preset: Preset, images: Tensor, draws: Tensor, size: Size) -> Tensor:
    """Crop, rotate, flip and colour-jitter a uint8 batch, and return it at `size`.

    `draws` has a row of uniform random numbers for every image.
    """
    draws = draws.float()
    matrices = _build_affine_matrices(preset, draws[:, _GEOMETRY_DRAWS], size)
    output_shape = [len(images), 3, *size]
    grid = functional.affine_grid(matrices, output_shape, align_corners=False)
    pixels = _shrink_for_sampling(preset, images, size).float()
    pixels = functional.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    if preset.colour:
        pixels = _jitter_colour(pixels, preset.colour, draws[:, _COLOUR_DRAWS])
    pixels.round_()
    pixels.clamp_(0, 255)
    return pixels.to(torch.uint8)


def _to_signed(draws: Tensor) -> Tensor:
    """Map uniform numbers from [0, 1) to [-1, 1)."""
    return 2 * draws - 1


def _build_affine_matrices(preset: Preset, draws: Tensor, size: Size) -> Tensor:
    """Return a 2 x 3 matrix for every image, which combines its random crop, horizontal flip and rotation."""
    area_draw, aspect_draw, x_draw, y_draw, flip_draw, angle_draw = draws.unbind(dim=1)
    area = preset.smallest_crop + (1 - preset.smallest_crop) * area_draw
    aspect = preset.stretch ** _to_signed(aspect_draw)
    width = (area * aspect).sqrt().clamp(max=1)
    height = (area / aspect).sqrt().clamp(max=1)
    centre_x = (1 - width) * _to_signed(x_draw)
    centre_y = (1 - height) * _to_signed(y_draw)
    if preset.flip:
        width = torch.where(flip_draw < 0.5, -width, width)

    angle = math.radians(preset.degrees) * _to_signed(angle_draw)
    cos = angle.cos()
    sin = angle.sin()
    # The grid runs from -1 to 1 along both sides, so without the aspect ratio a rotation would become a shear.
    output_height, output_width = size
    output_aspect = output_width / output_height
    x_from_x = width * cos
    x_from_y = -height * sin / output_aspect
    y_from_x = width * sin * output_aspect
    y_from_y = height * cos
    x_row = torch.stack([x_from_x, x_from_y, centre_x], dim=1)
    y_row = torch.stack([y_from_x, y_from_y, centre_y], dim=1)
    return torch.stack([x_row, y_row], dim=1)


def _shrink_for_sampling(preset: Preset, images: Tensor, size: Size) -> Tensor:
    """Shrink the images to the resolution that an average crop needs, because `grid_sample` does not antialias."""
    zoom = math.sqrt(2 / (1 + preset.smallest_crop))  # one over the side of a crop of average area
    input_height, input_width = images.shape[-2:]
    output_height, output_width = size
    height = min(input_height, round(output_height * zoom))
    width = min(input_width, round(output_width * zoom))
    return resize(images, (height, width))


def _jitter_colour(pixels: Tensor, strength: float, draws: Tensor) -> Tensor:
    """Change the saturation, the contrast and the brightness of a float batch, in that order."""
    factors = 1 + strength * _to_signed(draws)
    factors = factors[:, :, None, None, None]  # to broadcast over the channels, rows and columns
    brightness, contrast, saturation = factors.unbind(dim=1)
    grey = pixels.mean(dim=1, keepdim=True)
    mean_grey = grey.mean(dim=(2, 3), keepdim=True)
    pixels = grey.lerp(pixels, saturation)
    pixels = mean_grey.lerp(pixels, contrast)
    return pixels * brightness


class UserTransforms:
    """Applies the user's transforms to one image at a time.

    The first transform gets a PIL image at the working size. Normalization is left to the model.
    """

    def __init__(self, transforms: Any) -> None:
        if not isinstance(transforms, list | tuple):
            transforms = [transforms]
        self.steps: list[Callable[[Any], Any]] = []
        for transform in transforms:
            if instantiate.is_spec(transform):
                spec = instantiate.to_spec(transform, "data.augment")
                transform = instantiate.instantiate(spec, "data.augment")
            self.steps.append(transform)

    def __call__(self, pixels: Tensor, draw: float, size: Size) -> Tensor:
        """Transform one uint8 image. The uniform number `draw` seeds whatever is random in the transforms."""
        image: Any = to_pil_image(pixels)
        seed = int(draw * 2**31)
        with _seed_global_generators(seed):
            for step in self.steps:
                try:
                    image = step(image)
                except Exception as error:
                    step_name = type(step).__name__
                    raise InputError(
                        f"data.augment: {step_name} failed: {first_line(error)}.\n"
                        "The first transform gets a PIL image at `data.image_size`."
                    ) from error
        try:
            return decode(image, size)
        except UnreadableError as error:
            raise InputError(
                f"data.augment: the transforms' result is not an image: {error}.\n"
                "Leave Normalize out: the model normalizes with its backbone's own values."
            ) from error


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the three generators that a transform might draw from, and restore their states afterwards."""
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Augmenter:
    """Makes augmented views of images, with a preset or with the user's transforms.

    A view depends only on the seed, the view's number and the image's content, so it can be cached.
    """

    def __init__(self, augment: Any, flip: bool, seed: int) -> None:
        self.seed = seed
        self.preset: Preset | None = None
        self.transforms: UserTransforms | None = None
        if isinstance(augment, str):
            self.preset = get_preset(augment, flip)
        elif augment:
            self.transforms = UserTransforms(augment)

    @property
    def is_random(self) -> bool:
        """Whether views differ. The user's transforms count as random, because nothing says that they are not."""
        return bool(self.preset or self.transforms)

    def draws(self, ids: np.ndarray, view: int) -> Tensor:
        """Return the random numbers of one view, with a row for every image id."""
        numbers = stateless_uniform(ids, _DRAWS_PER_IMAGE, self.seed, view)
        return torch.from_numpy(numbers).float()

    def __call__(self, images: Tensor, draws: Tensor, size: Size) -> Tensor:
        """Augment a uint8 batch with the random numbers in `draws`, and return it at `size`."""
        if self.preset:
            return apply_preset(self.preset, images, draws, size)
        if self.transforms:
            first_draws = draws[:, 0].tolist()
            views = []
            for image, draw in zip(images.cpu(), first_draws, strict=True):
                views.append(self.transforms(image, draw, size))
            return torch.stack(views)
        return resize(images, size)


class Mixed(NamedTuple):
    """The labels of the images that were mixed into a batch, and their share of every resulting image."""

    labels: Tensor
    share: float


def mix(
    images: Tensor,
    labels: Tensor,
    mixup: float,
    cutmix: float,
    seed: Sequence[int],
) -> tuple[Tensor, Mixed]:
    """Mix every uint8 image with its neighbour in the batch, by mixup or by CutMix.

    `mixup` and `cutmix` are the alphas of their Beta distributions. If both are set, one is chosen at random.
    """
    rng = np.random.default_rng(seed)
    uses_cutmix = bool(cutmix)
    if cutmix and mixup:
        uses_cutmix = rng.random() < 0.5
    if uses_cutmix:
        images, share = _apply_cutmix(images, cutmix, rng)
    else:
        images, share = _apply_mixup(images, mixup, rng)
    neighbour_labels = labels.roll(1, dims=0)
    return images, Mixed(neighbour_labels, share)


def _apply_mixup(images: Tensor, alpha: float, rng: np.random.Generator) -> tuple[Tensor, float]:
    """Blend every image with its neighbour. Return the batch and the neighbour's weight."""
    share = float(rng.beta(alpha, alpha))
    neighbours = images.roll(1, dims=0)
    blended = images.float().lerp_(neighbours.float(), share)
    return blended.round_().to(torch.uint8), share


def _apply_cutmix(images: Tensor, alpha: float, rng: np.random.Generator) -> tuple[Tensor, float]:
    """Paste a box from its neighbour into every image. Return the batch and the box's share of the area."""
    height, width = images.shape[-2:]
    side_fraction = math.sqrt(rng.beta(alpha, alpha))
    box_height = round(height * side_fraction)
    box_width = round(width * side_fraction)
    top = rng.integers(height - box_height + 1)
    left = rng.integers(width - box_width + 1)
    rows = slice(top, top + box_height)
    columns = slice(left, left + box_width)

    neighbours = images.roll(1, dims=0)
    pasted = images.clone()
    pasted[..., rows, columns] = neighbours[..., rows, columns]
    box_area = box_height * box_width
    return pasted, box_area / (height * width)
