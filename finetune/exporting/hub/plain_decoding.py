"""Decodes images as the model card's example does: with Pillow alone, which is all that the other libraries use."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from finetune.data import archives
from finetune.data.decoding import UnreadableError, decode
from finetune.data.refs import content
from finetune.exporting.hub.stock import refuse

_TOLERANCE = 1  # in grey levels


class PlainDecoder:
    """Opens images, and notes in `saw_transparency` whether any of them was transparent."""

    def __init__(self) -> None:
        self.saw_transparency = False

    def open(self, source: Any) -> Image.Image | None:
        """Return an upright RGB image at its own size, or None if finetune cannot read it either.

        Raises:
            InputError: Pillow alone does not give the pixels that the model was trained on.
        """
        stored = content(source)
        try:
            expected = decode(stored, None).permute(1, 2, 0).numpy()
        except UnreadableError:
            return None
        try:
            image = self._open_with_pillow(stored)
        except (OSError, ValueError, Image.DecompressionBombError):
            image = None
        if image is None or not _have_same_pixels(np.asarray(image), expected):
            raise refuse(
                f"transformers and timm read images with Pillow as 8-bit RGB, which does not work for {source}"
            )
        return image

    def _open_with_pillow(self, stored: Any) -> Image.Image:
        if not isinstance(stored, bytes) and archives.find_archive(stored):
            stored = archives.read_bytes(stored)
        with Image.open(io.BytesIO(stored) if isinstance(stored, bytes) else stored) as opened:
            image = ImageOps.exif_transpose(opened)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            self.saw_transparency |= image.getchannel("A").getextrema() != (255, 255)
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return image.convert("RGB")


def _have_same_pixels(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    return np.array_equal(actual, expected) or np.abs(actual.astype(np.int16) - expected).max() <= _TOLERANCE
