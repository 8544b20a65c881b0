"""Finds the images that stored runs were trained on again, so that other images can be searched for leaks from them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune import run_folder
from finetune.analysis.leaks import ImageList, find_leaks
from finetune.cache.images import ImageCache
from finetune.cache.keys import hex_digest
from finetune.cache.store import Store
from finetune.config.data import DataConfig
from finetune.config.model import ModelConfig
from finetune.data.decoding import PixelRange, Size
from finetune.data.descriptors import Descriptors
from finetune.data.readers.stored_names import images_named
from finetune.data.sources import Sources
from finetune.errors import InputError
from finetune.model.network import Architecture
from finetune.utils.console import quietly, warn
from finetune.utils.units import parse_bytes


class Decoding(NamedTuple):
    """How a model's images are decoded. With these, the descriptors that its fit cached are found again."""

    size: Size
    pixel_range: PixelRange | None
    store: Store | None

    @classmethod
    def of_model(cls, architecture: Architecture, settings: ModelConfig) -> "Decoding":
        assert architecture.image_size is not None
        store = Store.shared(parse_bytes(settings.cache_limit, "model.cache_limit")) if settings.cache else None
        return cls(architecture.image_size, architecture.pixel_range, store)


def list_training_images(folder: Path, with_validation: bool, decoding: Decoding) -> ImageList:
    """List what a run was trained on, and warn of any kind of leak that cannot be looked for."""
    images = _list_images(folder, run_folder.list_trained_splits(with_validation), decoding)
    unreadable_count = len(images.paths) - len(images.described)
    if not images.paths:
        warn(f"{folder} does not list its training images, so leaks from them cannot be looked for.")
    elif unreadable_count:
        warn(
            f"{unreadable_count:,} of the {len(images.paths):,} training images of {folder} have moved, have changed "
            "or were no files. Identical copies of them are still found, but near-duplicates are not."
        )
    return images


def describe_inherited_leak(folder: Path, splits: Sequence[str], decoding: Decoding) -> str | None:
    """Say why a run's images in these splits may not be new to the earlier runs that it builds on, if that is so."""
    earlier_runs = run_folder.list_earlier_runs(folder)
    own = _list_images(folder, splits, decoding) if earlier_runs else None
    for earlier in earlier_runs:
        assert own is not None
        if not (earlier / run_folder.IMAGES).is_file():
            return f"{earlier} does not say which images it was trained on"
        if find_leaks(own, list_training_images(earlier, run_folder.was_refitted_on_validation(earlier), decoding)):
            return f"{earlier} was trained on some of the same images, or on related ones"
    return None


def _list_images(folder: Path, splits: Sequence[str], decoding: Decoding) -> ImageList:
    rows = list(run_folder.listed_images(folder, *splits))
    if not rows:
        return ImageList([], [], [], None, np.arange(0))
    paths = [row["path"] for row in rows]
    digests = [row["digest"] for row in rows]
    if "group_name" in rows[0]:
        group_names = [row["group_name"] for row in rows]
    else:
        name_by_path = _read_group_names(folder)
        group_names = [name_by_path.get(path, "") for path in paths]
    return ImageList(paths, digests, group_names, *_describe_images(paths, digests, decoding))


def _describe_images(paths: list[str], digests: list[str], decoding: Decoding) -> tuple[Descriptors | None, np.ndarray]:
    """Return the descriptors of the images that are still as they were, and their positions."""
    try:
        images = images_named(paths)
    except InputError:  # a shard is gone
        return None, np.arange(0)
    image_cache = ImageCache(images, *decoding)
    descriptors = image_cache.descriptors()
    is_unchanged = [hex_digest(key) == digest for key, digest in zip(image_cache.keys, digests, strict=True)]
    described = np.setdiff1d(np.flatnonzero(is_unchanged), list(image_cache.problems)).astype(np.int64)
    return descriptors.only(described), described


def _read_group_names(folder: Path) -> dict[str, str]:
    """Read each image's group from the training table, as the first release did not copy that into `images.csv`."""
    stored = run_folder.read_config(folder).get("data", {})
    if stored.get("table", {}).get("group") is None:
        return {}
    try:
        with quietly():
            listing = Sources(DataConfig(stored["train"], task=stored["task"], table=stored["table"])).listing("train")
    except InputError:
        warn(f"The training table of {folder} cannot be read any more, so groups that it shares are not found.")
        return {}
    return dict(zip(map(str, listing.images), listing.groups or [], strict=False))
