"""The one way from a file, a PIL image or an array to RGB pixels, in training and in prediction alike."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from finetune.errors import first_line
from finetune.utils import extras

Size = tuple[int, int]  # height, width
PixelRange = tuple[float, float]  # the values that are black and white in an image of more than 8 bits

MOST_PIXELS = 250_000_000
_PILLOWS_DEFAULT_LIMIT = 89_478_485
# Pillow reads more, but hands some formats (EPS) to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
SUFFIXES = frozenset(
    f".{name}"
    for name in "jpg jpeg jpe jfif mpo png apng webp avif heic heif tif tiff bmp gif ppm pgm pbm pnm jp2".split()  # noqa: SIM905
)
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap height and width
_HEIF_START = re.compile(rb"....ftyp(hei|hev|mif1|msf1)", re.DOTALL)
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")  # Pillow's names for layouts of which it keeps only the high bytes


class UnreadableError(Exception):
    """One image cannot be used. The message says why."""


def decode(source: Any, size: Size | None, pixel_range: PixelRange | None = None) -> Tensor:
    """The whole picture, upright and resized to any `size`, as uint8 of shape 3 x height x width."""
    with _decoding():
        if not _is_file(source):
            return _pixels(as_image(source, pixel_range), size, pixel_range)
        with _open(source) as image:
            if pixel_range and _has_deep_colour(image):
                return _pixels(as_image(_deep_colour(source), pixel_range), size, None)
            # A JPEG decodes several times faster at a fraction of its size; twice the target keeps it sharp.
            if size and image.format in ("JPEG", "MPO"):
                height, width = size[::-1] if _is_turned(image) else size
                image.draft(None, (2 * width, 2 * height))
            return _pixels(image, size, pixel_range)


def upright_size(source: Any) -> Size | None:
    """An image's size from its header alone, or None if it is not an image."""
    try:
        if isinstance(source, Image.Image):
            return source.size[::-1]
        if not _is_file(source):
            height, width, *_ = as_array(source).shape
            return height, width
        with _decoding(), _open(source) as image:
            return image.size if _is_turned(image) else image.size[::-1]
    except Exception:
        return None


def deep_values(source: Any) -> np.ndarray | None:
    """An image's values as they are stored, if it has more than 8 bits. Other files are not decoded."""
    with _decoding():
        if isinstance(source, Image.Image):
            return np.asarray(source) if _is_deep(source) else None
        if not _is_file(source):
            values = as_array(source)
            return values if values.dtype.itemsize > 1 else None
        with _open(source) as image:
            return _deep_colour(source)[..., :3] if _has_deep_colour(image) else deep_values(image)


def as_array(source: Any) -> np.ndarray:
    """Height x width, or that x channels, from such an array or from a tensor with its channels first."""
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        channels_first = source.ndim == 3 and source.shape[0] <= 4
        source = (source.permute(1, 2, 0) if channels_first else source).numpy()
    if not isinstance(source, np.ndarray):
        raise UnreadableError(f"a {type(source).__name__} is not a path, a PIL image or an array")
    if source.ndim not in (2, 3) or (source.ndim == 3 and source.shape[2] > 4):
        raise UnreadableError(f"an array of shape {source.shape} is not height x width x channels")
    return source[:, :, 0] if source.shape[2:] == (1,) else source


def as_image(source: Any, pixel_range: PixelRange | None = None) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    values = as_array(source)
    white = 1 if values.dtype.kind in "fb" else 65535 if values.dtype.name == "uint16" else 255
    pixels = _eight_bit(values, white, pixel_range if values.dtype.itemsize > 1 else None)
    if pixel_range and values.shape[2:] in ((2,), (4,)):  # opacity is not brightness
        pixels[..., -1] = _eight_bit(values[..., -1], white, None)
    return Image.fromarray(pixels)


def _check_size(size: tuple[int, int], **options: bool) -> None:
    """Stand in for Pillow's check of an image's size, and apply our limit to the images that we decode.

    Pillow's default would refuse a 200-megapixel phone's photos, and its setting is one for the whole process. The
    program around us keeps that guard for its own images. If it has made it stricter, it holds for ours too.
    """
    is_stricter = Image.MAX_IMAGE_PIXELS is not None and Image.MAX_IMAGE_PIXELS < _PILLOWS_DEFAULT_LIMIT
    if is_stricter or not _is_decoding.get():
        _pillows_size_check(size, **options)
    elif size[0] * size[1] > MOST_PIXELS:
        raise UnreadableError(f"it has more than {MOST_PIXELS // 10**6} megapixels; scale it down")


_is_decoding = ContextVar("is_decoding", default=False)
_pillows_size_check = Image._decompression_bomb_check
Image._decompression_bomb_check = _check_size


@contextmanager
def _decoding() -> Iterator[None]:
    """Inside the block, our size limit holds, and any failure becomes an UnreadableError."""
    token = _is_decoding.set(True)
    try:
        yield
    except UnreadableError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything from inside a codec
        reason = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        raise UnreadableError(reason) from error
    finally:
        _is_decoding.reset(token)


def _is_file(source: Any) -> bool:
    """A path, or a file's bytes."""
    return isinstance(source, str | os.PathLike | bytes)


@cache
def _formats() -> list[str]:
    Image.init()
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        pass
    else:
        register_heif_opener()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _open(source: Any) -> Iterator[Image.Image]:
    if not isinstance(source, bytes) and Path(source).exists() and not Path(source).is_file():
        raise UnreadableError("not a regular file")
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        if not (start := file.read(12)):
            raise UnreadableError("the file is empty")
        try:
            image = Image.open(file, formats=_formats())
        except UnidentifiedImageError as error:
            if _HEIF_START.match(start) and "HEIF" not in _formats():
                raise UnreadableError(extras.advice("heic", "HEIC")) from error
            raise UnreadableError("not an image in a known format") from error
        yield image


def _is_turned(image: Image.Image) -> bool:
    # Pillow reports a TIFF's size already turned, and would decode a whole PNG to look for EXIF after its pixels.
    if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
        return False
    return image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def _is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _layout(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _has_deep_colour(image: Any) -> bool:
    return image.format in ("PNG", "TIFF") and any(_DEEP_COLOUR.fullmatch(_layout(tile)) for tile in image.tile)


def _deep_colour(source: Any) -> np.ndarray:
    """All 16 bits of a colour image. Read in the other byte order, it gives the low bytes that Pillow leaves out."""

    def swapped(tile: Any) -> Any:
        layout = _layout(tile)[:-1] + ("L" if _layout(tile).endswith("B") else "B")
        return tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)

    with _open(source) as high, _open(source) as low:
        low.tile = list(map(swapped, low.tile))  # type: ignore[attr-defined]
        return np.asarray(ImageOps.exif_transpose(high)).astype(np.uint16) << 8 | np.asarray(
            ImageOps.exif_transpose(low)
        )


def _pixels(image: Image.Image, size: Size | None, pixel_range: PixelRange | None) -> Tensor:
    image = _rgb(ImageOps.exif_transpose(image), pixel_range)
    image = image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _rgb(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    if _is_deep(image):  # convert("RGB") would clip these at 255
        values = np.asarray(image)
        grey = _eight_bit(values, 1 if image.mode == "F" else 65535, pixel_range)
        grey[values == image.info.get("transparency", np.nan)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(values: np.ndarray, white: int, pixel_range: PixelRange | None) -> np.ndarray:
    """Scale by the data set's range or the type's, and never by the image's own, so that brightness compares."""
    if values.dtype == np.uint8:
        return values.copy()
    low, high = pixel_range or (0, white)
    scaled = (values.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
    # A range that was set is a window, and may cut some values off. The type's own must hold them all.
    if (scaled > 255.3).mean() > 0.9 if pixel_range else ((scaled < -0.3) | (scaled > 255.3)).any():
        raise UnreadableError(
            f"its values run from {np.nanmin(values):g} to {np.nanmax(values):g}, outside {low:g} to {high:g}; "
            "see data.pixel_range"
        )
    return np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)  # NaN marks a pixel with no data
