"""Turns whatever a caller hands to `predict` into single images."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from finetune.data import archives
from finetune.data.readers.filesystem import files_under, is_path, looks_like_image
from finetune.data.readers.huggingface import ParquetReader, list_embedded_images
from finetune.data.readers.shards import names_shards, samples, shard_urls
from finetune.data.refs import ParquetItem, ShardItem


def path_of(source: Any) -> str | None:
    """Return the name of an image that is stored somewhere, and None for one in memory."""
    return str(source) if isinstance(source, str | os.PathLike | ShardItem | ParquetItem) else None


def each_image(images: Any) -> Iterator[Any]:
    """Yield one image or many, with each folder, zip, shard or Parquet file replaced by the images in it."""
    for source in [images] if _is_one_image(images) else images:
        is_shards = names_shards(source)
        if is_path(source) and archives.is_dir(source):
            yield from filter(looks_like_image, files_under(os.fspath(source)))
        elif ParquetReader().matches(source):
            yield from list_embedded_images(Path(source))
        elif _is_encoded(source):
            yield _read_bytes(source)
        elif not is_shards:
            yield source
        if is_shards:
            for url in shard_urls(source):
                yield from (image for _, image, _ in samples(url) if image)


def _is_one_image(images: Any) -> bool:
    if isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3):
        return True
    if isinstance(images, str | os.PathLike | Image.Image) or _is_encoded(images):
        return True
    return not isinstance(images, Iterable)


def _is_encoded(source: Any) -> bool:
    """Tell whether this is an image file's content, or a binary file object."""
    is_binary_file = hasattr(source, "read") and not isinstance(source, io.TextIOBase)
    return is_binary_file or isinstance(source, bytes | bytearray | memoryview)


def _read_bytes(source: Any) -> bytes:
    """A file object is read from its start, as Pillow reads one, so a buffer that was just written works too."""
    if not hasattr(source, "read"):
        return bytes(source)
    with suppress(AttributeError, OSError):  # a stream has no start to go back to
        source.seek(0)
    return bytes(source.read())
