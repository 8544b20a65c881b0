"""Turns the image names that a run has stored back into references."""

import re
from collections.abc import Callable, Iterable
from functools import cache

from finetune.data import archives
from finetune.data.readers.shards import samples
from finetune.data.refs import ImageRef, ParquetItem

# A shard's URL ends in .tar, or else in a query, as a signed URL does.
_REMOTE_MEMBER_NAME = re.compile(r"(?P<url>.*\.tar|[^#]*\?[^#]*)#")
_END_OF_SHARD_PATH = re.compile(r"\.tar(?=#)")


def images_named(names: Iterable[str]) -> list[ImageRef]:
    """Return the image of every name: a path, `shard.tar#member`, or a row of a Parquet file."""
    names = list(names)
    is_file = cache(archives.is_file)  # Thousands of names share one shard.
    urls = {_find_shard(name, is_file) for name in names if "#" in name}

    shard_items: dict[str, ImageRef] = {}
    for url in sorted(filter(None, urls)):
        for _, image, _ in samples(url):
            if image:
                shard_items[str(image)] = image
    return [shard_items.get(name) or ParquetItem.from_name(name) or name for name in names]


def _find_shard(name: str, is_file: Callable[[str], bool]) -> str | None:
    """Return the path or URL of the shard that a name leads into, or None if it is not the name of a member.

    A file, a folder or a member may itself have `.tar#` in its name, so the disk decides what a local name means.
    """
    if "://" in name:
        match = _REMOTE_MEMBER_NAME.match(name)
        return match["url"] if match else None

    possible_shards = [name[: match.end()] for match in _END_OF_SHARD_PATH.finditer(name)]
    for path in reversed(possible_shards):
        if is_file(path):
            return path
    for path in possible_shards:
        rest_of_file_name = name.removeprefix(path).partition("/")[0]
        ordinary_path = path + rest_of_file_name
        if not archives.is_dir(ordinary_path) and not archives.is_file(ordinary_path):
            return path  # The shard is gone, which reading it will report.
    return None
