"""Chooses one pixel range for all of a data set's 16-bit and float images, for `data.pixel_range: auto`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from finetune.data.decoding import PixelRange, UnreadableError, read_high_depth_values
from finetune.data.preprocessing import sample_images
from finetune.data.refs import ImageRef, content, safe_threads
from finetune.utils.console import Progress, note, warn

_UINT16_WHITE = 65535
_COMMON_WHITE_LEVELS = (63, 255, 1023, 4095, 16383, _UINT16_WHITE)  # for 6, 8, 10, 12, 14 and 16 bits
_BATCH_SIZE = 256


class _ValueRange(NamedTuple):
    """The smallest and the largest finite value of one high-depth image."""

    kind: str  # "integer" or "float"
    low: float
    high: float


def automatic_range(images: Sequence[ImageRef]) -> PixelRange | None:
    """Return the values that should become black and white, or None to use the range of every image's type.

    A type's range is 0 to 1 for floats, and 0 to 65535 for 16-bit integers. A sample is measured first. All images
    are measured only if the sample has high-depth images that do not already use all 16 bits.
    """
    sample = sample_images(images)
    value_ranges = _measure_images(sample)
    if not value_ranges or _uses_all_16_bits(value_ranges):
        return None
    if len(sample) < len(images):
        value_ranges = _measure_images(images)

    by_kind = defaultdict(list)
    for value_range in value_ranges:
        by_kind[value_range.kind].append(value_range)
    pixel_ranges = {}
    for kind, measured in by_kind.items():
        pixel_ranges[kind] = _choose_range(kind, measured)
    if len(pixel_ranges) > 1:
        if any(pixel_ranges.values()):
            warn("The data has both 16-bit and float images, so each keeps its type's range. See data.pixel_range.")
        return None

    kind, pixel_range = pixel_ranges.popitem()
    if pixel_range:
        black, white = pixel_range
        note(f"data.pixel_range: in the {kind} images, {black:g} is black and {white:g} is white.")
    return pixel_range


def _uses_all_16_bits(value_ranges: list[_ValueRange]) -> bool:
    """Return whether the images hold unsigned integers, some of which need more than 14 bits."""
    for value_range in value_ranges:
        if value_range.kind != "integer" or value_range.low < 0:
            return False
    high = max(value_range.high for value_range in value_ranges)
    return _round_up_to_white_level(high) == _UINT16_WHITE


def _choose_range(kind: str, value_ranges: list[_ValueRange]) -> PixelRange | None:
    """Choose the pixel range for images of one kind. Return None if their type's own range fits."""
    low = min(value_range.low for value_range in value_ranges)
    high = max(value_range.high for value_range in value_ranges)
    is_float = kind == "float"
    if is_float and low >= -1e-3 and high <= 1.001:
        return None

    # Such values are measurements, and were not scaled to any bit depth.
    exceeds_16_bits = low < 0 or high > _UINT16_WHITE
    has_small_floats = is_float and high < 100
    if exceeds_16_bits or has_small_floats:
        black = min(low, 0.0)
        if high <= black:
            return None
        return black, high

    white = _round_up_to_white_level(high)
    if not is_float and white == _UINT16_WHITE:
        return None
    return 0.0, float(white)


def _round_up_to_white_level(value: float) -> float:
    """Return the white level of the smallest common bit depth that holds `value`."""
    for white in _COMMON_WHITE_LEVELS:
        if value <= white:
            return white
    return math.inf


def _measure_images(images: Sequence[ImageRef]) -> list[_ValueRange]:
    """Return the value ranges of the high-depth images among `images`."""
    value_ranges: list[_ValueRange] = []
    with (
        ThreadPoolExecutor(safe_threads(images)) as pool,
        Progress("Measuring brightness", len(images)) as progress,
    ):
        for start in range(0, len(images), _BATCH_SIZE):
            batch = images[start : start + _BATCH_SIZE]
            measured = pool.map(_measure_image, batch)
            value_ranges.extend(filter(None, measured))
            progress.advance(len(batch))
    return value_ranges


def _measure_image(image: ImageRef) -> _ValueRange | None:
    """Return the value range of a high-depth image, or None for any other."""
    try:
        values = read_high_depth_values(content(image))
    except UnreadableError:
        return None  # It is reported later, when it is decoded.
    if values is None:
        return None
    finite = values[np.isfinite(values)]
    if not finite.size:
        return None
    kind = "float" if values.dtype.kind == "f" else "integer"
    low = float(finite.min())
    high = float(finite.max())
    return _ValueRange(kind, low, high)
