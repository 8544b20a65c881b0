"""Labelled images, from class folders or from a torch Dataset."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from finetune import plugins
from finetune.console import Progress
from finetune.data.folders import entries, files_under, is_folder, looks_like_image
from finetune.errors import InputError, did_you_mean


@dataclass(frozen=True)
class DatasetItem:
    """An image that is not a file."""

    dataset: Dataset[Any]
    index: int

    def __str__(self) -> str:
        return f"{type(self.dataset).__name__}[{self.index}]"


ImageRef = str | DatasetItem


def content(image: ImageRef) -> Any:
    """What the decoder takes: a path, or a Dataset's own picture."""
    return image if isinstance(image, str) else image.dataset[image.index][0]


@dataclass
class Listing:
    """Images with their labels as text. `skipped` holds, for each reason, what was left out."""

    images: list[ImageRef] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    skipped: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, image: ImageRef, label: str) -> None:
        self.images.append(image)
        self.labels.append(label)


def read_source(source: Any, key: str) -> Listing:
    if isinstance(source, Listing):
        return source
    if isinstance(source, Mapping):
        source = plugins.build(plugins.as_spec(source, key), key)
    if isinstance(source, str | os.PathLike):
        return _class_folders(existing_folder(source, key), key)
    if not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
        raise InputError(f"{key}: expected a folder, or a Dataset with a length, but got a {type(source).__name__}.")
    return _dataset(source, key)


def existing_folder(path: str | os.PathLike[str], key: str) -> Path:
    folder = Path(path).expanduser().absolute()
    if not folder.exists():
        siblings = [entry.name for entry in entries(folder.parent)] if folder.parent.is_dir() else []
        raise InputError(f"{key}: {path} does not exist. {did_you_mean(folder.name, siblings)}".strip())
    if not folder.is_dir():
        raise InputError(f"{key}: {path} is a file. Give a folder that holds one folder of images for each class.")
    return folder


def _class_folders(root: Path, key: str) -> Listing:
    listing = Listing()
    for entry in entries(root):
        if not is_folder(entry):
            listing.skipped["no_label" if looks_like_image(entry.path) else "not_an_image"].append(entry.path)
            continue
        before = len(listing.images)
        for path in files_under(entry.path, above=(os.path.realpath(root),)):
            if looks_like_image(path):
                listing.add(path, entry.name)
            else:
                listing.skipped["not_an_image"].append(path)
        if len(listing.images) == before:
            listing.skipped["empty_class_folder"].append(entry.path)
    if not listing.images:
        found = "its images lie in no class folder" if "no_label" in listing.skipped else "it holds no images"
        raise InputError(f"{key}: cannot use {root}: {found}.\nExpected a folder for each class, as in cats/001.jpg.")
    return listing


def _dataset(dataset: Any, key: str) -> Listing:
    names = getattr(dataset, "classes", None)
    listing = Listing()
    with Progress(f"Listing {key}", len(dataset)) as progress:
        for index in range(len(dataset)):
            item = dataset[index]
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise InputError(f"{key}: a Dataset must give (image, label) pairs, but item {index} is not one.")
            label = item[1].item() if hasattr(item[1], "item") else item[1]
            listing.add(DatasetItem(dataset, index), str(names[label] if names and isinstance(label, int) else label))
            progress.advance()
    if not listing.images:
        raise InputError(f"{key}: the Dataset is empty.")
    return listing
