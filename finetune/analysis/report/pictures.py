"""Renders the report's pictures as data URLs, and reads them back from an earlier report."""

import base64
import html
import io
import re
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

_THUMBNAIL_SIZE = (220, 220)
_MAX_MATRIX_SIDE = 1000
_BLUE = (37, 99, 160)
_RED = (200, 60, 40)
# These match the cards of `page.html`, in this release and in all earlier ones.
_CARD = re.compile(r'<figure><div class="photos">(.*?)<div title="(.*?)">', re.DOTALL)
_JPEG_URL = re.compile(r'src="(data:image/jpeg;base64,[\w+/=]+)"')


def render_thumbnail(pixels: Tensor, saliency: Tensor | None = None) -> str:
    """Render a uint8 image, with its saliency map over it if one is given."""
    channels_last = pixels.permute(1, 2, 0)
    colours = channels_last.numpy().astype(np.float32)
    if saliency is not None:
        colours = _overlay_saliency(colours, saliency.numpy())
    picture = _to_picture(colours)
    picture.thumbnail(_THUMBNAIL_SIZE)
    return _to_data_url(picture, "jpeg")


def render_confusion_matrix(confusions: Counter[tuple[int, int]], class_count: int) -> str:
    """Render one pixel for each pair of classes. With over a thousand classes, neighbours share a pixel."""
    side = min(class_count, _MAX_MATRIX_SIDE)
    counts = np.zeros((side, side))
    for (target, prediction), count in confusions.items():
        row = target * side // class_count
        column = prediction * side // class_count
        counts[row, column] += count

    row_totals = counts.sum(axis=1, keepdims=True).clip(min=1)
    opacity = np.sqrt(counts / row_totals)[..., None]
    is_diagonal = np.eye(side, dtype=bool)[..., None]
    ink = np.where(is_diagonal, _BLUE, _RED)
    colours = 255 + opacity * (ink - 255)
    picture = _to_picture(colours)
    return _to_data_url(picture, "png")


def read_thumbnails(report: Path) -> dict[str, tuple[str, str | None]]:
    """Return the thumbnail and any saliency map that a written report shows, by the image's path."""
    if not report.is_file():
        return {}
    page = report.read_text(encoding="utf-8", errors="replace")
    thumbnails: dict[str, tuple[str, str | None]] = {}
    for card, escaped_path in _CARD.findall(page):
        urls = _JPEG_URL.findall(card)
        if not urls:
            continue
        saliency = urls[1] if len(urls) > 1 else None
        path = html.unescape(escaped_path)
        # An image may have two cards. The first is among the mistakes, and has the saliency map.
        thumbnails.setdefault(path, (urls[0], saliency))
    return thumbnails


def _overlay_saliency(colours: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    """Dim an image, and make it glow from red to yellow where its saliency is high."""
    level = saliency[..., None]
    red = np.full_like(level, 255)
    green = 230 * level**2
    blue = 40 * level
    glow = np.concatenate([red, green, blue], axis=2)
    grey = colours.mean(axis=2, keepdims=True)
    dimmed = 0.25 * colours + 0.35 * grey
    opacity = 0.7 * level
    return np.asarray(dimmed * (1 - opacity) + opacity * glow)


def _to_picture(colours: np.ndarray) -> Image.Image:
    pixels = colours.clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels)


def _to_data_url(picture: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, image_format, quality=80)
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return f"data:image/{image_format};base64,{encoded}"
