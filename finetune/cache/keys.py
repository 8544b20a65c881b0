"""The hashes that serve as cache keys."""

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

from finetune.data import archives
from finetune.data.decoding import UnreadableError, as_array
from finetune.data.refs import ImageRef, ParquetItem, ShardItem, content

KEY_BYTES = 16
KEY = np.dtype(f"S{KEY_BYTES}")  # the dtype of an array of keys


def digest(*parts: Any) -> bytes:
    """Hash values that JSON can represent into a key."""
    text = json.dumps(parts, sort_keys=True)
    return _hash_bytes(text.encode())


def tensor_digest(tensors: Iterable[Tensor]) -> str:
    """Hash the exact bits of tensors, whatever their device and memory format."""
    hasher = hashlib.sha256()
    for tensor in tensors:
        header = f"{tensor.dtype}{tuple(tensor.shape)}"
        hasher.update(header.encode())
        flat = tensor.detach().cpu().contiguous().view(-1)
        hasher.update(flat.view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def content_digest(image: ImageRef) -> bytes:
    """Hash a file's bytes, or the pixels of a Dataset's item, into a key."""
    if isinstance(image, str):
        return _hash_file(Path(image))
    return _hash_bytes(_to_bytes(content(image)))


def stat_digest(image: ImageRef) -> bytes:
    """Return a key that changes whenever the image may have, so that an untouched file need not be read again.

    An image that has no such metadata gets a random key, which never matches an earlier one.
    """
    if isinstance(image, ShardItem) and image.version:
        return digest(image.url, image.version, image.offset)
    path = image.path if isinstance(image, ParquetItem) else image
    if not isinstance(path, str):
        return os.urandom(KEY_BYTES)
    try:
        stat = Path(archives.find_archive(path) or path).stat()
    except OSError:
        return os.urandom(KEY_BYTES)
    # The change time is included because, unlike the modification time, no program can set it back.
    return digest(str(image), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)


def hex_digest(key: bytes) -> str:
    """Format one element of an array of keys as hex. NumPy strips its trailing zero bytes, so they are put back."""
    return key.ljust(KEY_BYTES, b"\0").hex()


def as_ids(keys: np.ndarray) -> np.ndarray:
    """Return the first half of every key as a uint64."""
    halves = np.ascontiguousarray(keys, dtype=KEY).view("<u8")
    return halves[::2]


def _hash_bytes(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:KEY_BYTES]


def _hash_file(path: Path) -> bytes:
    try:
        if archives.find_archive(path):
            return _hash_bytes(archives.read_bytes(path))
        if path.exists() and not path.is_file():
            raise UnreadableError("not a regular file")
        with path.open("rb") as file:
            hasher = hashlib.file_digest(file, "sha256")
    except OSError as error:
        raise UnreadableError(error.strerror) from error
    return hasher.digest()[:KEY_BYTES]


def _to_bytes(image: Any) -> bytes:
    """Return bytes that identify an image given as encoded bytes, a path, a PIL image or an array."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return content_digest(os.fspath(image))
    if isinstance(image, Image.Image):
        header = f"{image.mode}{image.size}{image.getpalette()}"
        return header.encode() + image.tobytes()
    array = as_array(image)
    header = f"{array.dtype}{array.shape}"
    return header.encode() + array.tobytes()
