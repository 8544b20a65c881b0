"""One rule for the brightness of a data set's 16-bit and float images."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from finetune.data.decoding import PixelRange, UnreadableError, deep_values
from finetune.data.preprocessing import sample
from finetune.data.refs import ImageRef, content, safe_threads
from finetune.utils.console import Progress, note, warn

_USUAL_WHITES = (63, 255, 1023, 4095, 16383, 65535)


def automatic_range(images: Sequence[ImageRef]) -> PixelRange | None:
    """None takes each type as it is: floats from 0 to 1, and 16 bits from 0 to 65535.

    If a sample has any image of more than 8 bits, and does not already span its type, all the images are looked at.
    """
    spans = _spans(sample(images))
    if not spans or (all(kind == "integer" and low >= 0 for kind, low, _ in spans) and _white(spans) == 65535):
        return None
    spans = _spans(images) if len(sample(images)) < len(images) else spans
    ranges = {kind: _range(kind, [each for each in spans if each[0] == kind]) for kind in {each[0] for each in spans}}
    if len(ranges) > 1:
        if any(ranges.values()):
            warn("Both 16-bit and float images are here, so each is taken at its type's range. See data.pixel_range.")
        return None
    ((kind, found),) = ranges.items()
    if found:
        note(f"data.pixel_range: in the {kind} images, {found[0]:g} is black and {found[1]:g} is white.")
    return found


def _range(kind: str, spans: list[tuple[str, float, float]]) -> PixelRange | None:
    low, high = min(each[1] for each in spans), max(each[2] for each in spans)
    if kind == "float" and low >= -1e-3 and high <= 1.001:
        return None
    if low < 0 or high > 65535 or (kind == "float" and high < 100):
        return (min(low, 0.0), high) if high > min(low, 0.0) else None
    return None if kind == "integer" and _white(spans) == 65535 else (0.0, float(_white(spans)))


def _white(spans: list[tuple[str, float, float]]) -> float:
    return next((white for white in _USUAL_WHITES if all(high <= white for _, _, high in spans)), math.inf)


def _spans(images: Sequence[ImageRef]) -> list[tuple[str, float, float]]:
    def span(image: ImageRef) -> tuple[str, float, float] | None:
        try:
            values = deep_values(content(image))
        except UnreadableError:
            return None  # reported when it is decoded
        if values is None or not (finite := values[np.isfinite(values)]).size:
            return None
        return "float" if values.dtype.kind == "f" else "integer", float(finite.min()), float(finite.max())

    spans = []
    with ThreadPoolExecutor(safe_threads(images)) as pool, Progress("Measuring brightness", len(images)) as progress:
        for start in range(0, len(images), 256):
            spans += list(pool.map(span, images[start : start + 256]))
            progress.advance(len(spans) - start)
    return [each for each in spans if each]
