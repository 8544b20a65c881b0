"""Digests of what a cached result depends on."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from finetune.data.decoding import UnreadableError, as_array
from finetune.data.refs import ImageRef, ShardItem, content

KEY = np.dtype("S16")


def digest(*parts: Any) -> bytes:
    """Of plain values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()[: KEY.itemsize]


def tensor_digest(tensors: Iterable[Tensor]) -> str:
    """Of the exact bits, whatever the device and the layout in memory."""
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        hasher.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def content_digest(image: ImageRef) -> bytes:
    """Of a file's bytes, or of a Dataset's pixels."""
    if not isinstance(image, str):
        return hashlib.sha256(_as_bytes(content(image))).digest()[: KEY.itemsize]
    try:
        if Path(image).exists() and not Path(image).is_file():
            raise UnreadableError("not a regular file")
        with Path(image).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[: KEY.itemsize]
    except OSError as error:
        raise UnreadableError(error.strerror) from error


def _as_bytes(picture: Any) -> bytes:
    if isinstance(picture, bytes):
        return picture
    if isinstance(picture, str | os.PathLike):
        return content_digest(os.fspath(picture))
    if isinstance(picture, Image.Image):
        return f"{picture.mode}{picture.size}{picture.getpalette()}".encode() + picture.tobytes()
    values = as_array(picture)
    return f"{values.dtype}{values.shape}".encode() + values.tobytes()


def stat_digest(image: ImageRef) -> bytes:
    """Changes whenever a file may have, so that an untouched file is not read again.

    The change time is part of it because, unlike the modification time, no program can set it back.
    """
    if isinstance(image, ShardItem) and image.version:
        return digest(image.url, image.version, image.offset)
    try:
        if isinstance(image, str):
            stat = Path(image).stat()
            return digest(image, stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
    except OSError:
        pass
    return os.urandom(KEY.itemsize)


def hex_digest(key: bytes) -> str:
    """One key of an array as text. NumPy hands it over without its trailing zero bytes, which are put back."""
    return key.ljust(KEY.itemsize, b"\0").hex()


def as_ids(keys: np.ndarray) -> np.ndarray:
    """The first half of each key, as a uint64."""
    return np.ascontiguousarray(keys, dtype=KEY).view("<u8")[::2]
