"""Turns the image names that a run has stored back into references."""

import re
from collections.abc import Iterable

from finetune.data.readers.shards import samples
from finetune.data.refs import ImageRef, ParquetItem

# A shard's URL ends in .tar, or else in a query, as a signed URL does.
_SHARD_MEMBER_NAME = re.compile(r"(?P<url>.*\.tar|[^#]*://[^#]*\?[^#]*)#")


def images_named(names: Iterable[str]) -> list[ImageRef]:
    """Return the image of every name: a path, `shard.tar#member`, or a row of a Parquet file."""
    names = list(names)
    urls = set()
    for name in names:
        match = _SHARD_MEMBER_NAME.match(name) if "#" in name else None
        if match:
            urls.add(match["url"])

    shard_items: dict[str, ImageRef] = {}
    for url in sorted(urls):
        for _, image, _ in samples(url):
            if image:
                shard_items[str(image)] = image
    return [shard_items.get(name) or ParquetItem.from_name(name) or name for name in names]
