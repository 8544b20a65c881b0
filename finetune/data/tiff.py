"""Reads high-depth, planar and multi-band TIFF with tifffile. Pillow reads ordinary 8-bit TIFF.

A "band" is what TIFF calls a sample: one of the values of a pixel. A file that cannot be used raises a `ValueError`.
"""

import math
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from finetune import limits
from finetune.utils.console import warn

BIG_ENDIAN_BIGTIFF = b"MM\0+"  # Pillow misreads the header that starts with this
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", BIG_ENDIAN_BIGTIFF)

# The values of the PhotometricInterpretation tag, and how many bands each one declares.
_MIN_IS_WHITE = 0
_MIN_IS_BLACK = 1
_RGB = 2
_PALETTE = 3
_CMYK = 5
_YCBCR = 6
_COLOUR_BAND_COUNTS = {_MIN_IS_WHITE: 1, _MIN_IS_BLACK: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}

# The values of other tags.
_UNSPECIFIED_BAND = 0
_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2
_SEPARATE_PLANES = 2
_SIGNED_INTEGER = 2
_JPEG_COMPRESSION = 7

_BANDS_IN_A_PIXEL = 4  # the pixel limit allows for this many, and for fewer pixels if there are more


class Bands(NamedTuple):
    """The stored values that make the picture, rotated upright."""

    colour: np.ndarray  # height x width x bands, which are grey, RGB or CMYK
    alpha: np.ndarray | None  # height x width
    is_premultiplied: bool


def suits_pillow(image: Any) -> bool:
    """Return whether a TIFF that Pillow has opened should also be decoded by it."""
    tags = image.tag_v2
    photometric = tags.get(ExifTags.Base.PhotometricInterpretation, _MIN_IS_WHITE)
    if photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _CMYK):
        return True  # Pillow converts the other colour spaces, and opens them only with 8 bits.
    band_count = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    is_premultiplied = _PREMULTIPLIED_ALPHA in tags.get(ExifTags.Base.ExtraSamples, ())
    has_plain_alpha = image.mode in ("LA", "RGBA") and not is_premultiplied
    has_extra_bands = band_count > _COLOUR_BAND_COUNTS[photometric] + has_plain_alpha
    is_planar = band_count > 1 and tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    is_high_depth = max(tags.get(ExifTags.Base.BitsPerSample, [1])) > 8
    is_signed = _SIGNED_INTEGER in tags.get(ExifTags.Base.SampleFormat, ())
    return not (has_extra_bands or is_planar or is_high_depth or is_signed)


def drop_false_alpha(image: Image.Image) -> Image.Image:
    """Return a TIFF that Pillow decodes without its alpha band, if that does not hold opacity."""
    if image.mode not in ("LA", "RGBA"):
        return image
    alpha = np.asarray(image.getchannel("A"))
    if _is_opacity(alpha, index=len(image.mode) - 1):
        return image
    return image.convert("RGB")


class TiffImage:
    """The first page of a TIFF. Only its header is read until `read_bands` is called."""

    def __init__(self, file: IO[bytes]) -> None:
        import tifffile

        pages = tifffile.TiffFile(file, offset=0).pages
        if not pages:
            raise ValueError("the TIFF is damaged: it has no pages")
        self._page: Any = pages.first
        tags = self._page.tags
        self._photometric = tags.valueof(ExifTags.Base.PhotometricInterpretation, _MIN_IS_BLACK)
        self._orientation = tags.valueof(ExifTags.Base.Orientation, 1)
        self._check_header()

    @property
    def size(self) -> tuple[int, int]:
        """The upright width and height, in Pillow's order."""
        if self._orientation in (5, 6, 7, 8):
            return self._page.imagelength, self._page.imagewidth
        return self._page.imagewidth, self._page.imagelength

    @property
    def pixel_count(self) -> int:
        """How many pixels decoding holds in memory. Where there are more than four bands, every four count as one."""
        return max(math.prod(self.size), self._value_count // _BANDS_IN_A_PIXEL)

    @property
    def _value_count(self) -> int:
        # A tile is decoded whole, even if it is larger than the image.
        return int(max(math.prod(self._page.shaped), math.prod(self._page.chunks)))

    @property
    def is_inverted(self) -> bool:
        """Whether the lowest value is white."""
        return bool(self._photometric == _MIN_IS_WHITE)

    @property
    def takes_pixel_range(self) -> bool:
        """Whether the values need a range to become brightness. Amounts of ink and a palette's indices do not."""
        return self._page.dtype.name not in ("uint8", "bool") and self._photometric not in (_CMYK, _PALETTE)

    def read_bands(self) -> Bands:
        """Decode the page, and pick the bands that make the picture."""
        values = _rotate_upright(self._read_values(), self._orientation)
        if self._page.parent.pages.is_multipage:
            width, height = self.size
            warn(
                f"A TIFF has several pages, and only the first is used (here {width} x {height} pixels). "
                "If the pages are bands, save them as the bands of one page.",
                once=True,
            )
        band_count = values.shape[2]
        declared_count = _COLOUR_BAND_COUNTS[self._photometric]
        alpha_index, alpha_kind = self._find_alpha_band()
        other_indices = [index for index in range(band_count) if index != alpha_index]

        used_count = declared_count
        if self._photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK) and len(other_indices) >= 3:
            used_count = 3  # Satellite images are often tagged as grey with extra bands.
        used_indices = other_indices[:used_count]
        if len(other_indices) > declared_count:
            _warn_of_bands(band_count, used_indices)
        colour = values[..., _as_slice(used_indices)]
        if self._photometric == _PALETTE:
            colour = self._page.colormap.T[colour[..., 0].astype(np.intp)]

        if alpha_index is None or not _is_opacity(values[..., alpha_index], alpha_index):
            return Bands(colour, alpha=None, is_premultiplied=False)
        return Bands(colour, values[..., alpha_index], alpha_kind == _PREMULTIPLIED_ALPHA)

    def _check_header(self) -> None:
        """Refuse a page that cannot be made into a picture, or that is too large to decode."""
        page = self._page
        if page.dtype is None or page.dtype.kind not in "buif" or not isinstance(page.bitspersample, int):
            raise ValueError("the TIFF's values are not integers or floats of one size; convert it to grey or RGB")
        # tifffile converts YCbCr only as part of decoding a JPEG.
        is_converted = page.compression == _JPEG_COMPRESSION and page.planarconfig != _SEPARATE_PLANES
        is_raw_ycbcr = self._photometric == _YCBCR and not (is_converted and page.samplesperpixel == 3)
        if self._photometric not in _COLOUR_BAND_COUNTS or is_raw_ycbcr:
            name = getattr(self._photometric, "name", self._photometric)
            raise ValueError(f"the TIFF's colour space ({name}) cannot be read in this form; convert it to grey or RGB")
        if 0 in page.shaped or page.samplesperpixel < _COLOUR_BAND_COUNTS[self._photometric]:
            raise ValueError("the TIFF is damaged: it has no pixels, or too few bands for its colour space")
        if self._value_count > _BANDS_IN_A_PIXEL * limits.IMAGE_PIXELS:
            raise ValueError(
                f"it has more than {limits.IMAGE_PIXELS // 10**6} megapixels, counting every {_BANDS_IN_A_PIXEL} of "
                f"its {page.samplesperpixel} bands as one pixel; scale it down, or keep fewer bands"
            )

    def _read_values(self) -> np.ndarray:
        """Decode all the bands to an array of shape height x width x bands."""
        page = self._page
        if len(page.dataoffsets) < math.prod(page.chunked):
            raise ValueError("the TIFF is damaged: some of its strips or tiles are missing")
        # The callers already decode one image in each thread.
        stored = page.asarray(squeeze=False, maxworkers=1)  # planes x depth x height x width x interleaved bands
        if page.planarconfig == _SEPARATE_PLANES:
            values: np.ndarray = np.moveaxis(stored[:, 0, :, :, 0], 0, -1)
        else:
            values = stored[0, 0]
        if page.bitspersample < 8 and self._photometric != _PALETTE:
            white = 2**page.bitspersample - 1
            values = np.rint(values * np.float32(255 / white)).astype(np.uint8)
        return values

    def _find_alpha_band(self) -> tuple[int | None, int]:
        """Return the index of the first band that is tagged as alpha, or None, and the kind that it is tagged as."""
        band_count = self._page.samplesperpixel
        kinds = self._page.extrasamples
        if not kinds and self._photometric == _RGB and band_count == 4:
            kinds = [_STRAIGHT_ALPHA]  # OpenCV writes RGBA without the tag.
        declared_count = _COLOUR_BAND_COUNTS[self._photometric]
        first_extra = max(declared_count, band_count - len(kinds))
        for index, kind in zip(range(first_extra, band_count), kinds, strict=False):
            if kind != _UNSPECIFIED_BAND:
                return index, kind
        return None, _UNSPECIFIED_BAND


def _as_slice(indices: list[int]) -> slice | list[int]:
    """Turn the indices of the first bands into a slice, which selects them without a copy."""
    if indices == list(range(len(indices))):
        return slice(len(indices))
    return indices


def _rotate_upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply the Orientation tag to an array whose first two axes are rows and columns."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values


def _is_opacity(band: np.ndarray, index: int) -> bool:
    """Return whether a band that is tagged as alpha holds opacity, and warn if it does not.

    Many programs tag any fourth band as alpha, including the near infrared of an aerial photo.
    """
    opaque = 1.0 if band.dtype.kind == "f" else np.iinfo(band.dtype).max
    # The margin admits an 8-bit 255 that was shifted to 16 bits, and excludes an 8-bit 254.
    nearly_opaque = 0.9961 * opaque
    is_opacity = nearly_opaque < band.max() < 1.001 * opaque and band.min() >= 0
    if not is_opacity:
        warn(
            f"Band {index + 1} of a TIFF is tagged as alpha, but no pixel is opaque or its values are not opacities. "
            "It may be infrared, so it is dropped, here and in other such images.",
            once=True,
        )
        return False
    sample = band[::4, ::4]
    is_translucent = (sample > 0) & (sample < nearly_opaque)
    if is_translucent.mean() > 0.9:
        warn(
            f"Nearly all of a TIFF is translucent by its band {index + 1}, so it is blended with white. "
            "If that band is not opacity, save the images without it.",
            once=True,
        )
    return True


def _warn_of_bands(band_count: int, used_indices: list[int]) -> None:
    """Say once for each number of bands which of them are used."""
    numbers = [index + 1 for index in used_indices]
    if len(numbers) == 1:
        used = f"only band {numbers[0]} is used"
    elif len(numbers) == 3:
        used = f"bands {numbers[0]}, {numbers[1]} and {numbers[2]} are used as red, green and blue"
    else:
        used = "bands 1 to 4 are used as CMYK"
    warn(
        f"In {band_count}-band TIFFs that do not declare the meaning of every band, {used}. "
        "To use others, save the images with those bands only.",
        once=True,
    )
