"""References to images. An image is a path, an item of a Dataset, a member of a tar shard, or a Parquet cell."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import fsspec

from finetune.data import parquet_images
from finetune.errors import TrainingError, first_line
from finetune.utils.launcher import cores_for_this_process

_RETRY_DELAYS = (1, 4, 15)  # seconds
_PARQUET_NAME = re.compile(r"(.*\.(?:parquet|pq))#(.*)/(\d+)/(\d+)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True, slots=True)
class DatasetItem:
    """An image that a torch Dataset returns."""

    dataset: Any
    index: int
    split: str

    def __str__(self) -> str:
        class_name = type(self.dataset).__name__
        return f"{self.split}:{class_name}[{self.index}]"

    def load(self) -> Any:
        """Return the image as the Dataset gives it."""
        return self.dataset[self.index][0]


@dataclass(frozen=True, slots=True)
class ShardItem:
    """An image inside a tar shard, which is read by its byte range.

    `version` changes whenever the shard does. It is None if the shard's filesystem cannot tell.
    """

    url: str
    member: str
    offset: int
    size: int
    version: str | None

    def __str__(self) -> str:
        return f"{self.url}#{self.member}"

    def load(self) -> bytes:
        """Return the bytes of the image's file."""
        data = self._request_range()
        if len(data) > self.size:
            # A server that does not support range requests sends the whole shard.
            return data[self.offset : self.offset + self.size]
        return data

    def _request_range(self) -> bytes:
        """Request the image's byte range, and retry if that fails."""
        filesystem, path = fsspec.url_to_fs(self.url)
        end = self.offset + self.size
        delays = iter(_RETRY_DELAYS)
        while True:
            try:
                return bytes(filesystem.cat_file(path, start=self.offset, end=end))
            except Exception as error:
                delay = next(delays, None)
                if delay is None or isinstance(error, FileNotFoundError):
                    # The image is not at fault, so it must not be skipped as unreadable.
                    raise TrainingError(f"Could not read from {self.url}: {first_line(error)}.") from error
                time.sleep(delay)


@dataclass(frozen=True, slots=True)
class ParquetItem:
    """An image inside a Parquet file. `row` counts from the start of its row group."""

    path: str
    column: str
    group: int
    row: int

    def __str__(self) -> str:
        return f"{self.path}#{self.column}/{self.group}/{self.row}"

    @classmethod
    def from_name(cls, name: str) -> Self | None:
        """Undo `str`. Return None for any other kind of name."""
        match = _PARQUET_NAME.fullmatch(name) if "#" in name else None
        if match is None:
            return None
        return cls(match[1], match[2], int(match[3]), int(match[4]))

    def load(self) -> bytes | str:
        """Return the bytes of the image's file, or its path if the cell holds only that."""
        return parquet_images.read_image(self.path, self.column, self.group, self.row)


ImageRef = str | DatasetItem | ShardItem | ParquetItem  # A path may lead through a zip archive.


def content(image: Any) -> Any:
    """Return what `decode` takes for a reference: a path, a file's bytes, or an image in memory."""
    if isinstance(image, DatasetItem | ShardItem | ParquetItem):
        return image.load()
    return image


def safe_threads(images: Sequence[ImageRef] = ()) -> int:
    """Return how many threads may read these images at once."""
    if any(isinstance(image, DatasetItem) for image in images):
        return 1  # A user's Dataset may not be thread-safe.
    return cores_for_this_process()
