"""Turns the paths and objects that a caller hands to `predict` and its relatives into single images."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from finetune.data import archives
from finetune.data.readers.filesystem import files_under, is_path, looks_like_image, to_absolute
from finetune.data.readers.huggingface import ParquetReader, list_embedded_images
from finetune.data.readers.shards import names_shards, samples, shard_urls
from finetune.data.refs import ImageRef, ParquetItem, ShardItem
from finetune.errors import InputError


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


def check_path_exists(path: str, setting: str | None = None) -> None:
    """Refuse a path that is no file, folder, member of a zip or pattern of shards. The error names the `setting`."""
    is_in_archive = archives.is_dir(path) or archives.is_file(path)
    if not os.path.lexists(path) and not is_in_archive and not names_shards(path):
        raise _make_path_error(f"{path} does not exist", setting)


def list_unlabelled(paths: Sequence[str], setting: str | None = None, limit: int | None = None) -> list[ImageRef]:
    """List each image at these paths once, under an absolute name, so that the name can be stored in a table.

    Args:
        paths: Image files, folders, zips, tar shards or Parquet files. Each must hold an image.
        setting: The option or config key that gave the paths, for error messages.
        limit: Stop after this many images.
    """
    images = (image for path in paths for image in _iterate_images_at(path, setting))
    return list(dict.fromkeys(islice(images, limit)))


def _iterate_images_at(path: str, setting: str | None) -> Iterator[ImageRef]:
    check_path_exists(os.path.expanduser(path), setting)  # noqa: PTH111 (Path's own raises on an unknown ~name)
    images = each_image(path if "://" in path else _to_plain_absolute(path))
    first = next(images, None)
    if first is None:
        raise _make_path_error(f"{path} holds no images", setting)
    yield first
    yield from images


def _to_plain_absolute(path: str) -> str:
    """Make a path absolute, and drop its `..` parts unless one of them follows a link."""
    absolute = os.fspath(to_absolute(path))
    plain = os.path.normpath(absolute)
    return plain if os.path.realpath(plain) == os.path.realpath(absolute) else absolute


def _make_path_error(problem: str, setting: str | None) -> InputError:
    prefix = f"{setting}: " if setting else ""
    return InputError(f"{prefix}{problem}. Give image files, or folders of them.")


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
    """Return an image file's content. A file object is read from its start, as Pillow reads one."""
    if not hasattr(source, "read"):
        return bytes(source)
    with suppress(AttributeError, OSError):  # a stream has no start to go back to
        source.seek(0)
    return bytes(source.read())
