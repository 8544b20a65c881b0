"""The page's pictures, as data URLs."""

import base64
import html
import io
import re
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

_SIDE = 220


def data_url(picture: Image.Image, kind: str = "jpeg") -> str:
    content = io.BytesIO()
    picture.save(content, kind, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def photo(pixels: Tensor, heat: Tensor | None = None) -> str:
    """With `heat`, the photo is dimmed, and glows where that is high."""
    values = pixels.permute(1, 2, 0).numpy().astype(np.float32)
    if heat is not None:
        level = heat.numpy()[..., None]
        glow = np.concatenate([np.full_like(level, 255), 230 * level**2, 40 * level], axis=2)
        values = (0.25 * values + 0.35 * values.mean(axis=2, keepdims=True)) * (1 - 0.7 * level) + 0.7 * level * glow
    picture = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    picture.thumbnail((_SIDE, _SIDE))
    return data_url(picture)


def matrix(confusions: Counter[tuple[int, int]], classes: int) -> str:
    """One pixel for each pair of classes, or for a few neighbours where there are over a thousand."""
    side = min(classes, 1000)
    counts = np.zeros((side, side))
    for (truth, predicted), count in confusions.items():
        counts[truth * side // classes, predicted * side // classes] += count
    share = np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(min=1))[..., None]
    colour = np.where(np.eye(side, dtype=bool)[..., None], (37, 99, 160), (200, 60, 40))
    return data_url(Image.fromarray((255 + share * (colour - 255)).astype(np.uint8)), "png")


def in_report(path: Path) -> dict[str, tuple[str, str | None]]:
    """Read the photo, and any heatmap, that a written report shows for each image's path."""
    page = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    found: dict[str, tuple[str, str | None]] = {}
    for card, title in re.findall(r'<figure><div class="photos">(.*?)<div title="(.*?)">', page, re.DOTALL):
        if shown := re.findall(r'src="(data:image/jpeg;base64,[\w+/=]+)"', card):
            # An image may have two cards. The first is among the mistakes, and has the heatmap.
            found.setdefault(html.unescape(title), (shown[0], shown[1] if shown[1:] else None))
    return found
