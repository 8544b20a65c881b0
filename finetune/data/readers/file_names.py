"""Takes each image's label from its name, by the regular expression in `data.label_pattern`."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from finetune.data.listing import Listing
from finetune.data.readers.base import Reader, ReadRequest
from finetune.data.readers.filesystem import (
    files_under,
    is_folder_path,
    list_subfolders,
    looks_like_image,
    to_absolute,
    unwrap_single,
)
from finetune.data.readers.label_values import build_listing
from finetune.data.readers.masks import find_masks, warn_of_masks
from finetune.data.readers.names import find_split_names
from finetune.errors import InputError
from finetune.utils.console import note


class FileNameReader(Reader):
    """Reads the images under a folder, at any depth. It is used only if `data.label_pattern` is set."""

    name = "file_names"
    description = "labelled file names"
    uses = ("label_pattern",)

    def matches(self, source: Any) -> bool:
        return False

    def accepts(self, source: Any) -> bool:
        return is_folder_path(source)

    def find_splits(self, source: Any, request: ReadRequest) -> dict[str, Any]:
        """Find the train, val and test folders in which the pattern matches some image."""
        subfolders = list_subfolders(to_absolute(source))
        if len(subfolders) == 1 and find_split_names(path.name for path in list_subfolders(subfolders[0])):
            subfolders = list_subfolders(subfolders[0])  # An archive often has one folder around everything.
        split_by_name = find_split_names(path.name for path in subfolders)
        if "train" not in split_by_name.values():
            return {}
        splits: dict[str, list[str]] = {}
        for path in subfolders:
            split = split_by_name.get(path.name)
            if split == "train" or (split and _matches_any_file(path, request)):
                splits.setdefault(split, []).append(os.fspath(path))
            else:
                note(f"{path} is not used, as it is not a split whose names match data.label_pattern.")
        return {split: unwrap_single(paths) for split, paths in splits.items()}

    def read(self, source: Any, request: ReadRequest) -> Listing:
        root = to_absolute(source)
        others = Listing()
        images = []
        for path in files_under(root):
            if looks_like_image(path):
                images.append(path)
            else:
                others.skip("not_an_image", path)
        masks = find_masks(images, root)
        warn_of_masks(masks)
        listing = label_by_pattern([path for path in images if path not in masks], root, request)
        listing.skipped.update(others.skipped)
        return listing


def label_by_pattern(paths: list[str], root: Path, request: ReadRequest) -> Listing:
    """List the images under `root` with the labels that the pattern finds, and skip those in which it finds none."""
    if not paths:
        raise InputError(f"{request.key}: {root} holds no images. Give the folder that holds them.")
    raw = Listing()
    for path, label in zip(paths, _find_labels(paths, root, request), strict=True):
        if label:
            raw.add(path, label)
        else:
            raw.skip("no_label", path, "data.label_pattern does not match")
    if not raw.images:
        example = Path(os.path.relpath(paths[0], root)).as_posix()
        raise InputError(
            f"{request.key}: data.label_pattern matches no image in {root}, such as {example}. "
            "Change the pattern so that its group captures the label in that name."
        )
    listing = build_listing(raw.images, raw.labels, key=request.key, task=request.task)
    listing.skipped = raw.skipped
    return listing


def _matches_any_file(folder: Path, request: ReadRequest) -> bool:
    """Return whether the pattern finds a label for some file under a folder."""
    paths = list(files_under(folder))
    return any(_find_labels(paths, folder, request))


def _find_labels(paths: list[str], root: Path, request: ReadRequest) -> list[str | None]:
    """Return the label that the pattern finds for each file, or None where it finds none.

    The files' names are searched, and only if none of those matches, their paths. The folders above `root` are never
    searched, as `(cat|dog)` would match every file under dogs-vs-cats/.
    """
    assert request.settings.label_pattern
    pattern = re.compile(request.settings.label_pattern)
    group = pattern.groupindex.get("label", 1)
    prefix = os.fspath(root) + os.sep

    def get_relative_path(path: str) -> str:
        return path.removeprefix(prefix).replace(os.sep, "/")

    forms: list[Callable[[str], str]] = [os.path.basename, get_relative_path]
    if "/" in pattern.pattern:
        forms.append(lambda path: f"/{root.name}/{get_relative_path(path)}")
    labels: list[str | None] = []
    for form in forms:
        matches = (pattern.search(form(path)) for path in paths)
        labels = [match[group] if match else None for match in matches]
        if any(labels):
            break
    return labels
