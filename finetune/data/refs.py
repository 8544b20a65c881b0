"""Where one image is: a file, an item of a Dataset, or a member of a tar shard."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import fsspec
from torch.utils.data import Dataset

from finetune.errors import TrainingError, first_line
from finetune.utils.launcher import cores_for_this_process

_SECONDS_BEFORE_RETRIES = (1, 4, 15)


@dataclass(frozen=True, slots=True)
class DatasetItem:
    dataset: Dataset[Any]
    index: int
    split: str

    def __str__(self) -> str:
        return f"{self.split}:{type(self.dataset).__name__}[{self.index}]"

    def content(self) -> Any:
        return self.dataset[self.index][0]


@dataclass(frozen=True, slots=True)
class ShardItem:
    """`version` changes whenever the shard does, where its filesystem can tell."""

    url: str
    member: str
    offset: int
    size: int
    version: str | None

    def __str__(self) -> str:
        return f"{self.url}#{self.member}"

    def content(self) -> bytes:
        system, path = fsspec.url_to_fs(self.url)
        for pause in (*_SECONDS_BEFORE_RETRIES, None):
            try:
                content = bytes(system.cat_file(path, start=self.offset, end=self.offset + self.size))
                break
            except Exception as error:  # the image is not at fault, so it must not be skipped as unreadable
                if pause is None or isinstance(error, FileNotFoundError):
                    raise TrainingError(f"Could not read from {self.url}: {first_line(error)}.") from error
                time.sleep(pause)
        # A server that knows no ranges sends the whole shard.
        return content if len(content) <= self.size else content[self.offset : self.offset + self.size]


ImageRef = str | DatasetItem | ShardItem


def content(image: Any) -> Any:
    """What the decoder takes: a path, a file's bytes, or a picture."""
    return image.content() if isinstance(image, DatasetItem | ShardItem) else image


def safe_threads(images: Sequence[ImageRef] = ()) -> int:
    """How many threads may read these images at once. A user's Dataset may not be safe to share."""
    return 1 if any(isinstance(each, DatasetItem) for each in images) else cores_for_this_process()
