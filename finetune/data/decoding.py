"""Decodes a file, a PIL image or an array to RGB pixels. Training and prediction both use this module.

A "high-depth" image has more than 8 bits per channel: 16-bit and 32-bit integers, or floats.
"""

import io
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from finetune import limits
from finetune.data import archives, tiff
from finetune.errors import first_line
from finetune.utils import extras

Size = tuple[int, int]  # height, width
PixelRange = tuple[float, float]  # the values that become black and white in a high-depth image

DICOM_ADVICE = "Convert DICOM files to 16-bit PNG or TIFF first, for example with pydicom or `dcmj2pnm +on2`."

_PILLOW_DEFAULT_MAX_PIXELS = 89_478_485

# Pillow reads more formats than these, but it hands some of them (EPS) to other programs.
_SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif"),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "JPEG2000": (".jp2",),
}
IMAGE_SUFFIXES: frozenset[str] = frozenset().union(*_SUFFIXES_BY_FORMAT.values())

_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
_HEIF_SIGNATURE = re.compile(rb"....ftyp(hei|hev|mif1|msf1)", re.DOTALL)
_DICOM_SIGNATURE = re.compile(rb".{128}DICM", re.DOTALL)
_SIGNATURE_BYTES = 132
# Pillow's raw modes for a PNG's 16-bit colour, of which it keeps only the high bytes.
_16_BIT_COLOUR_RAW_MODES = ("RGB;16B", "RGBA;16B")

_is_decoding = ContextVar("is_decoding", default=False)


class UnreadableError(Exception):
    """One image cannot be used. The message says why."""


class TooManyPixelsError(UnreadableError):
    """An image is over the limit on pixels."""


def decode(source: Any, size: Size | None, pixel_range: PixelRange | None = None) -> Tensor:
    """Decode a whole image to an upright uint8 tensor of shape 3 x height x width.

    Args:
        source: A path, a file's bytes, a PIL image, an array or a tensor.
        size: The size to resize to, or None to keep the image's own.
        pixel_range: The values that become black and white, if the image is high-depth.

    Raises:
        UnreadableError: The image cannot be decoded, for whatever reason.
    """
    with _guard_decoding():
        if not _is_file(source):
            return _to_tensor(to_pil_image(source, pixel_range), size, pixel_range)
        with _open_image(source) as image:
            if isinstance(image, tiff.TiffImage):
                return _to_tensor(_render_tiff(image, pixel_range), size, pixel_range=None)
            if image.format == "TIFF":
                return _to_tensor(tiff.drop_false_alpha(image), size, pixel_range)
            if pixel_range and _has_16_bit_colour(image):
                values = _read_16_bit_colour(source)
                scaled = to_pil_image(values, pixel_range)
                return _to_tensor(scaled, size, pixel_range=None)
            if size and image.format in ("JPEG", "MPO"):
                _request_jpeg_draft(image, size)
            return _to_tensor(image, size, pixel_range)


def upright_size(source: Any) -> Size | None:
    """Return an image's size after its EXIF rotation, from the header alone. Return None if it is not an image."""
    try:
        if isinstance(source, Image.Image):
            return source.height, source.width
        if not _is_file(source):
            height, width = as_array(source).shape[:2]
            return height, width
        with _guard_decoding(), _open_image(source) as image:
            width, height = image.size
            if isinstance(image, Image.Image) and _is_stored_sideways(image):
                return width, height
            return height, width
    except Exception:
        return None


def count_pixels(data: bytes) -> int:
    """Return how many pixels decoding a file would hold in memory, from its header alone.

    Raises:
        UnreadableError: The header cannot be read, or the image is over `limits.IMAGE_PIXELS`.
    """
    with _guard_decoding(), _open_image(data) as image:
        if isinstance(image, tiff.TiffImage):
            return image.pixel_count
        return math.prod(image.size)


def read_high_depth_values(source: Any) -> np.ndarray | None:
    """Return the stored values of a high-depth image. For any other image, return None without decoding it."""
    with _guard_decoding():
        if isinstance(source, Image.Image):
            if _is_high_depth(source):
                return np.asarray(source)
            return None
        if not _is_file(source):
            values = as_array(source)
            if values.dtype.itemsize > 1:
                return values
            return None
        with _open_image(source) as image:
            if isinstance(image, tiff.TiffImage):
                return image.read_bands().colour if image.takes_pixel_range else None
            if _has_16_bit_colour(image):
                return _read_16_bit_colour(source)[..., :3]
            return read_high_depth_values(image)


def as_array(source: Any) -> np.ndarray:
    """Convert an array or a tensor to an array of shape height x width, or height x width x channels.

    An array must have its channels last. A tensor may also have them first.
    """
    if isinstance(source, Tensor):
        tensor = source.detach().cpu()
        has_channels_first = tensor.ndim == 3 and tensor.shape[0] <= 4
        if has_channels_first:
            tensor = tensor.permute(1, 2, 0)
        source = tensor.numpy()
    if not isinstance(source, np.ndarray):
        raise UnreadableError(f"a {type(source).__name__} is not a path, a PIL image or an array")
    if source.ndim == 2:
        return source
    if source.ndim != 3 or source.shape[2] > 4:
        raise UnreadableError(f"an array of shape {source.shape} is not height x width x channels")
    if source.shape[2] == 1:
        return source[:, :, 0]
    return source


def to_pil_image(source: Any, pixel_range: PixelRange | None = None) -> Image.Image:
    """Convert an array or a tensor to an 8-bit PIL image. A PIL image is returned as it is."""
    if isinstance(source, Image.Image):
        return source
    values = as_array(source)
    white = _get_white_level(values.dtype)
    is_high_depth = values.dtype.itemsize > 1
    if is_high_depth:
        pixels = _scale_to_uint8(values, white, pixel_range)
    else:
        pixels = _scale_to_uint8(values, white, pixel_range=None)
    channel_count = np.atleast_3d(values).shape[2]
    has_alpha = channel_count in (2, 4)
    if pixel_range and has_alpha:
        # The pixel range describes brightness, so it does not apply to opacity.
        alpha = values[..., -1]
        pixels[..., -1] = _scale_to_uint8(alpha, white, None)
    return Image.fromarray(pixels)


def _patch_pillow_size_check() -> None:
    """Wrap Pillow's private decompression bomb check, so that `IMAGE_PIXELS` limits the images that we decode.

    Pillow's default limit would refuse the photos of a 200-megapixel phone, and its public setting,
    `Image.MAX_IMAGE_PIXELS`, applies to the whole process. With this wrapper, the program that imports us keeps
    Pillow's guard for its own images. If that program has made the limit stricter, it applies to our images too.

    tests/data/test_decoding.py has a contract test for the private name and for how Pillow calls it.
    """
    pillow_check = Image._decompression_bomb_check

    def check_size(size: tuple[int, int], **options: bool) -> None:
        process_limit = Image.MAX_IMAGE_PIXELS
        is_stricter = process_limit is not None and process_limit < _PILLOW_DEFAULT_MAX_PIXELS
        if is_stricter or not _is_decoding.get():
            pillow_check(size, **options)
        elif math.prod(size) > limits.IMAGE_PIXELS:
            raise TooManyPixelsError(f"it has more than {limits.IMAGE_PIXELS // 10**6} megapixels; scale it down")

    Image._decompression_bomb_check = check_size


def _is_outside_decoding(_record: logging.LogRecord) -> bool:
    """Filter out what a library logs about our images. It names no file, and we report those that are unreadable."""
    return not _is_decoding.get()


_patch_pillow_size_check()
logging.getLogger("PIL.TiffImagePlugin").addFilter(_is_outside_decoding)
logging.getLogger("tifffile").addFilter(_is_outside_decoding)


@contextmanager
def _guard_decoding() -> Iterator[None]:
    """Apply our size limit inside the block, and turn any failure into an `UnreadableError`."""
    token = _is_decoding.set(True)
    try:
        yield
    except UnreadableError:
        raise
    except Exception as error:  # A damaged file can raise nearly anything from inside a codec.
        if isinstance(error, OSError) and error.strerror:
            raise UnreadableError(error.strerror) from error
        raise UnreadableError(first_line(error)) from error
    finally:
        _is_decoding.reset(token)


def _is_file(source: Any) -> bool:
    """Return whether the source is an encoded image: a path, or a file's bytes."""
    return isinstance(source, str | os.PathLike | bytes)


@cache
def _load_formats() -> list[str]:
    """Load Pillow's plugins, and return those of our formats that this installation can read."""
    Image.init()
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        pass
    else:
        register_heif_opener()
    return [name for name in _SUFFIXES_BY_FORMAT if name in Image.OPEN]


def _open_file(source: Any) -> IO[bytes]:
    """Open a path or a file's bytes for reading."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if archives.find_archive(source):
        return io.BytesIO(archives.read_bytes(source))
    path = Path(source)
    if path.exists() and not path.is_file():
        raise UnreadableError("not a regular file")
    return path.open("rb")


@contextmanager
def _open_image(source: Any) -> Iterator[Image.Image | tiff.TiffImage]:
    """Open an encoded image. Only its header is read until its pixels are used."""
    with _open_file(source) as file:
        signature = file.read(_SIGNATURE_BYTES)
        if not signature:
            raise UnreadableError("the file is empty")
        if _DICOM_SIGNATURE.match(signature):
            raise UnreadableError(f"it is a DICOM file. {DICOM_ADVICE}".removesuffix("."))
        if signature.startswith(tiff.SIGNATURES):
            yield _open_tiff(file, signature)
            return
        try:
            image = Image.open(file, formats=_load_formats())
        except UnidentifiedImageError as error:
            if _HEIF_SIGNATURE.match(signature) and "HEIF" not in _load_formats():
                raise UnreadableError(extras.advice("heic", "HEIC")) from error
            raise UnreadableError("not an image in a known format") from error
        yield image


def _open_tiff(file: IO[bytes], signature: bytes) -> Image.Image | tiff.TiffImage:
    """Open an ordinary 8-bit TIFF with Pillow, and any other with tifffile."""
    if not signature.startswith(tiff.BIG_ENDIAN_BIGTIFF):
        with suppress(UnidentifiedImageError):
            image = Image.open(file, formats=["TIFF"])
            if tiff.suits_pillow(image):
                return image
    tiff_image = tiff.TiffImage(file)
    Image._decompression_bomb_check(tiff_image.size)
    return tiff_image


def _render_tiff(image: tiff.TiffImage, pixel_range: PixelRange | None) -> Image.Image:
    """Decode a TIFF's bands to an upright 8-bit PIL image."""
    colour, alpha, is_premultiplied = image.read_bands()
    if not image.takes_pixel_range:
        pixel_range = None
    band_count = colour.shape[2]
    # As in a PNG, 16-bit colour without a range keeps its high bytes, while grey is rounded.
    keeps_high_bytes = band_count > 1 and not pixel_range
    pixels = _scale_tiff_values(colour, pixel_range, keeps_high_bytes)
    if image.is_inverted:
        pixels = 255 - pixels
    height, width = pixels.shape[:2]
    mode = {1: "L", 3: "RGB", 4: "CMYK"}[band_count]
    picture = Image.frombytes(mode, (width, height), pixels.tobytes())
    if alpha is None:
        return picture
    opacity = Image.fromarray(_scale_tiff_values(alpha, None, keeps_high_bytes))
    channels = [*picture.convert("RGB").split(), opacity]
    return Image.merge("RGBa" if is_premultiplied else "RGBA", channels).convert("RGBA")


def _scale_tiff_values(values: np.ndarray, pixel_range: PixelRange | None, keeps_high_bytes: bool) -> np.ndarray:
    """Scale a TIFF's values to 8 bits. Without a range, 65535 is white in all integers of 16 bits or more."""
    if keeps_high_bytes and values.dtype == np.uint16:
        return (values >> 8).astype(np.uint8)
    if values.dtype.kind == "f":
        white = 1
    else:
        white = 255 if values.dtype.itemsize == 1 else 65535
    return _scale_to_uint8(values, white, pixel_range)


def _request_jpeg_draft(image: Image.Image, size: Size) -> None:
    """Have a JPEG decoded at a fraction of its size, which is several times faster."""
    height, width = size
    # Twice the target size keeps the result sharp.
    draft_size = (2 * width, 2 * height)
    if _is_stored_sideways(image):
        draft_size = draft_size[::-1]
    image.draft(None, draft_size)


def _is_stored_sideways(image: Image.Image) -> bool:
    """Return whether the EXIF orientation swaps the height and the width that Pillow reports."""
    if image.format == "TIFF":
        return False  # Pillow reports a TIFF's size after the rotation.
    if image.format == "PNG" and "exif" not in image.info:
        return False  # Pillow would decode the whole image to look for EXIF data after the pixels.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation in _SIDEWAYS_ORIENTATIONS


def _is_high_depth(image: Image.Image) -> bool:
    """Return whether Pillow holds the image as floats, or as integers of 16 or 32 bits."""
    return image.mode == "F" or image.mode.startswith("I")


def _has_16_bit_colour(image: Any) -> bool:
    """Return whether a PNG stores 16 bits per colour channel, although Pillow reports an 8-bit mode."""
    return image.format == "PNG" and any(tile.args in _16_BIT_COLOUR_RAW_MODES for tile in image.tile)


def _read_16_bit_colour(source: Any) -> np.ndarray:
    """Read all 16 bits of a colour PNG.

    Pillow keeps only the high bytes. Decoding the file again in the opposite byte order gives the low ones.
    """
    image: Any
    swapped: Any
    with _open_image(source) as image, _open_image(source) as swapped:
        swapped.tile = [tile._replace(args=tile.args.replace(";16B", ";16L")) for tile in swapped.tile]
        values = np.asarray(ImageOps.exif_transpose(image)).astype(np.uint16)
        values <<= 8
        values |= np.asarray(ImageOps.exif_transpose(swapped))
    return values


def _to_tensor(image: Image.Image, size: Size | None, pixel_range: PixelRange | None) -> Tensor:
    """Rotate a PIL image upright, convert it to RGB, resize it, and return it with its channels first."""
    image = ImageOps.exif_transpose(image)
    image = _to_rgb(image, pixel_range)
    if size:
        height, width = size
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.array(image))
    return pixels.permute(2, 0, 1)


def _to_rgb(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    """Convert an image of any mode to 8-bit RGB. Transparent parts become white."""
    if _is_high_depth(image):
        # `convert("RGB")` would clip these values at 255.
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        grey = _scale_to_uint8(values, white, pixel_range)
        transparent_value = image.info.get("transparency", np.nan)
        grey[values == transparent_value] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image


def _get_white_level(dtype: np.dtype[Any]) -> int:
    """Return the value that means white in an array of this type."""
    if dtype.kind in "fb":
        return 1
    if dtype.name == "uint16":
        return 65535
    return 255


def _scale_to_uint8(values: np.ndarray, white: int, pixel_range: PixelRange | None) -> np.ndarray:
    """Scale values to 8 bits, from the data set's `pixel_range` or else from 0 to `white`.

    An image is never scaled by its own range, so that brightness stays comparable between images.
    """
    if values.dtype == np.uint8:
        return values.copy()
    low, high = pixel_range or (0, white)
    scale = np.float32(255 / (high - low))
    scaled = values.astype(np.float32) - np.float32(low)
    scaled *= scale
    is_too_bright = scaled > 255.3
    if pixel_range:
        # A range that was set is a window, so it may cut some values off, though not nearly all of them.
        is_out_of_range = is_too_bright.mean() > 0.9
    else:
        is_too_dark = scaled < -0.3
        is_out_of_range = is_too_dark.any() or is_too_bright.any()
    if is_out_of_range:
        smallest = np.nanmin(values)
        largest = np.nanmax(values)
        raise UnreadableError(
            f"its values run from {smallest:g} to {largest:g}, outside {low:g} to {high:g}; see data.pixel_range"
        )
    # NaN marks a pixel with no data.
    scaled = np.nan_to_num(scaled).clip(0, 255)
    return np.rint(scaled).astype(np.uint8)
