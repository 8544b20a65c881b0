"""The one way from a file, a PIL image or an array to RGB pixels, in training and in prediction alike."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from finetune.errors import first_line

Size = tuple[int, int]  # height, width

# Pillow reads more, but hands some formats (EPS) to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
SUFFIXES = frozenset(
    f".{name}"
    for name in "jpg jpeg jpe jfif mpo png apng webp avif heic heif tif tiff bmp gif ppm pgm pbm pnm jp2".split()  # noqa: SIM905
)
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap height and width


class UnreadableError(Exception):
    """One image cannot be used. The message says why."""


def decode(source: Any, size: Size) -> Tensor:
    """The whole picture, upright and resized to `size`, as uint8 of shape 3 x height x width."""
    try:
        if isinstance(source, str | os.PathLike):
            with _open(Path(source)) as image:
                # A JPEG decodes several times faster at a fraction of its size; twice the target keeps it sharp.
                height, width = size[::-1] if _is_turned(image) else size
                image.draft(None, (2 * width, 2 * height))
                return _pixels(image, size)
        return _pixels(as_image(source), size)
    except UnreadableError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything from inside a codec
        raise UnreadableError(_reason(error)) from error


def upright_size(source: Any) -> Size | None:
    """An image's size from its header alone, or None if it is not an image."""
    try:
        if not isinstance(source, str | os.PathLike):
            return as_image(source).size[::-1]
        with _open(Path(source)) as image:
            return image.size if _is_turned(image) else image.size[::-1]
    except Exception:
        return None


def as_image(source: Any) -> Image.Image:
    """A PIL image from one, from an array (height x width x channels) or from a tensor (channels first)."""
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        channels_first = source.ndim == 3 and source.shape[0] <= 4
        source = (source.permute(1, 2, 0) if channels_first else source).numpy()
    if not isinstance(source, np.ndarray):
        raise UnreadableError(f"a {type(source).__name__} is not a path, a PIL image or an array")
    if source.ndim == 3 and source.shape[2] == 1:
        source = source[:, :, 0]
    if source.ndim not in (2, 3) or (source.ndim == 3 and source.shape[2] > 4):
        raise UnreadableError(f"an array of shape {source.shape} is not height x width x channels")
    return Image.fromarray(_eight_bit(source))


def _open(path: Path) -> Image.Image:
    if path.stat().st_size == 0:
        raise UnreadableError("the file is empty")
    Image.init()
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])


def _is_turned(image: Image.Image) -> bool:
    # TIFF is left out because Pillow reports its size already turned.
    return image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def _pixels(image: Image.Image, size: Size) -> Tensor:
    image = _rgb(ImageOps.exif_transpose(image)).resize(size[::-1], Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # convert("RGB") would clip these at 255
        values = np.asarray(image)
        image = Image.fromarray(_eight_bit(values, white=1 if image.mode == "F" else 65535))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(values: np.ndarray, white: int | None = None) -> np.ndarray:
    """Scale by the type's range and never by the image's own, so that brightness compares between images."""
    if values.dtype == np.uint8:
        return values
    if white is None:
        white = 1 if values.dtype.kind in "fb" else 65535 if values.dtype == np.uint16 else 255
    low, high = float(values.min()), float(values.max())
    if not (low >= -1e-3 * white and high <= 1.001 * white):
        raise UnreadableError(f"its {values.dtype} values run from {low:g} to {high:g}, outside 0 to {white}")
    return np.rint(values.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)


def _reason(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a known format"
    return error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
