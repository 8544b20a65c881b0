"""Finds the images that a stored run was trained on again, so that new test images can be compared with them."""

from pathlib import Path

import numpy as np

from finetune import run_folder
from finetune.analysis.leaks import ImageList
from finetune.cache.images import ImageCache
from finetune.cache.keys import hex_digest
from finetune.cache.store import Store
from finetune.config.data import DataConfig
from finetune.data.descriptors import Descriptors
from finetune.data.readers.stored_names import images_named
from finetune.data.sources import Sources
from finetune.errors import InputError
from finetune.training.module import TransferLearningModel
from finetune.utils.console import quietly, warn
from finetune.utils.units import parse_bytes


def list_training_images(folder: Path, model: TransferLearningModel) -> ImageList:
    """List what the model of this run was trained on, and warn of any kind of leak that cannot be looked for."""
    splits = ("train", "val") if model.history.saw_validation else ("train",)
    rows = list(run_folder.listed_images(folder, *splits))
    if not rows:
        warn(f"{folder} does not list its training images, so leaks from them cannot be looked for.")
        return ImageList([], [], [], None, np.arange(0))
    paths = [row["path"] for row in rows]
    digests = [row["digest"] for row in rows]
    if "group_name" in rows[0]:
        group_names = [row["group_name"] for row in rows]
    else:
        name_by_path = _read_group_names(folder)
        group_names = [name_by_path.get(path, "") for path in paths]

    descriptors, described = _describe_images(paths, digests, model)
    if len(described) < len(paths):
        warn(
            f"{len(paths) - len(described):,} of the run's {len(paths):,} training images have moved or changed. "
            "Identical copies of them are still found, but near-duplicates are not."
        )
    return ImageList(paths, digests, group_names, descriptors, described)


def _describe_images(
    paths: list[str], digests: list[str], model: TransferLearningModel
) -> tuple[Descriptors | None, np.ndarray]:
    """Return the descriptors of the images that are still as they were, and their positions. The fit cached them."""
    settings = model.settings
    architecture = model.architecture
    try:
        images = images_named(paths)
    except InputError:  # a shard is gone
        return None, np.arange(0)
    assert architecture.image_size is not None
    store = Store.shared(parse_bytes(settings.cache_limit, "model.cache_limit")) if settings.cache else None
    image_cache = ImageCache(images, architecture.image_size, architecture.pixel_range, store)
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
        warn("The run's training table cannot be read any more, so groups that it shares are not found.")
        return {}
    return dict(zip(map(str, listing.images), listing.groups or [], strict=False))
