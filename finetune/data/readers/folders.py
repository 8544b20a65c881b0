"""Reads class folders, as in cats/001.jpg, and finds the splits inside a folder."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.data.listing import Listing
from finetune.data.readers.base import Reader, ReadRequest
from finetune.data.readers.filesystem import (
    files_under,
    has_image_suffix,
    is_folder,
    list_folder,
    looks_like_image,
    names_folder,
    parse_split_name,
    to_absolute,
)
from finetune.data.readers.label_values import build_listing
from finetune.data.readers.tables.formats import TABLE_SUFFIXES
from finetune.errors import InputError, join_names
from finetune.utils.console import note

_ARCHIVE_PART_NAME = re.compile(r"images?[_-]?(part[_-]?)?\d+$", re.IGNORECASE)  # as in scans_images_part_1
# A text file beside the images may well be a README, so it is read as a table only if the user names it.
_DISCOVERED_TABLE_SUFFIXES = set(TABLE_SUFFIXES) - {".txt"}


class FolderReader(Reader):
    """Reads a folder that holds a subfolder of images for every class."""

    name = "folders"
    description = "a folder of class folders"

    def matches(self, source: Any) -> bool:
        """Match any folder."""
        return names_folder(source)

    def find_splits(self, source: Any, request: ReadRequest) -> dict[str, Any]:
        """Find the tables that label the folder's images, or its split folders, or the folder that it only wraps."""
        folder = to_absolute(source)
        splits = _find_split_tables(folder) or _find_split_folders(folder)
        if not splits:
            inner = _skip_wrapper_folders(folder)
            if inner != folder:
                splits = _find_split_folders(inner) or {"train": inner}
        return {split: os.fspath(path) for split, path in splits.items()}

    def read(self, source: Any, request: ReadRequest) -> Listing:
        """List the images. A folder's name is a class, unless the task makes it a single tag or a number."""
        root = to_absolute(source)
        listing = _list_class_folders(root, request.key, request.nested)
        task = request.task
        if task is None or task.is_single_label:
            return listing
        if task.is_classification:
            labels = [(name,) for name in listing.labels]
            return replace(listing, task=task, labels=labels)
        numeric = build_listing(listing.images, listing.labels, key=request.key, task=task)
        return replace(numeric, skipped=listing.skipped)


def _list_subfolders(folder: Path) -> list[Path]:
    entries = filter(is_folder, list_folder(folder))
    return [Path(entry.path) for entry in entries]


def _has_subfolders(folder: Path) -> bool:
    return any(is_folder(entry) for entry in list_folder(folder))


def _find_split_tables(folder: Path) -> dict[str, Path]:
    """Find the tables that label a folder's images, by split. Return none if its subfolders could be classes."""
    tables = []
    possible_classes = 0
    for entry in list_folder(folder):
        path = Path(entry.path)
        if path.suffix.lower() in _DISCOVERED_TABLE_SUFFIXES:
            tables.append(path)
        if is_folder(entry) and not parse_split_name(entry.name):
            possible_classes += 1
    if not tables or possible_classes > 1 or _find_split_folders(folder):
        return {}

    splits = {}
    for table in tables:
        split = parse_split_name(table.stem)
        if split:
            splits[split] = table
    if "train" in splits:
        # As often as not, a test table has no labels.
        test_table = splits.pop("test", None)
        if test_table:
            note(f"{test_table} is not used. If it has labels, give it as data.test.")
        return splits
    if len(tables) == 1 and _skip_wrapper_folders(folder) == folder:
        return {"train": tables[0]}
    return {}


def _find_split_folders(folder: Path) -> dict[str, Path]:
    """Find the train, val and test folders inside a folder. Return none if it is not organized that way."""
    subfolders = _list_subfolders(folder)
    split_by_path = {}
    for path in subfolders:
        split = parse_split_name(path.name)
        if split:
            split_by_path[path] = split
    splits = {split: path for path, split in split_by_path.items()}

    # Among photos of vehicles, `train` is a class. Then it holds no class folders, or has only classes beside it.
    train_folder = splits.get("train")
    if train_folder is None or not _has_subfolders(train_folder):
        return {}
    is_only_split = len(splits) == 1
    if is_only_split and len(subfolders) > 1:
        return {}

    folder_counts = Counter(split_by_path.values())
    ambiguous = []
    for path, split in split_by_path.items():
        if folder_counts[split] > 1:
            ambiguous.append(path.name)
    if ambiguous:
        raise InputError(
            f"{folder} holds both {' and '.join(ambiguous)}. Set data.train, data.val and data.test separately."
        )

    usable = {}
    for path in subfolders:
        if path in split_by_path and _has_subfolders(path):
            usable[split_by_path[path]] = _skip_wrapper_folders(path)
        else:
            note(f"{path} is not used, as it is not a split with class folders.")
    return usable


def _skip_wrapper_folders(folder: Path) -> Path:
    """Descend to the folder that holds the classes. An unpacked archive often has them inside one more folder."""
    entries = []
    for entry in list_folder(folder):
        if is_folder(entry) or has_image_suffix(entry.name):
            entries.append(entry)
    if len(entries) != 1:
        return folder
    child = entries[0]
    if not is_folder(child) or child.is_symlink():
        return folder

    grandchildren = list_folder(child.path)
    # A split may hold a single class, with folders inside that. A wrapper inside a split repeats the split's name.
    is_single_class = parse_split_name(folder.name) and not parse_split_name(child.name)
    has_folders = any(is_folder(entry) for entry in grandchildren)
    has_images = any(has_image_suffix(entry.name) for entry in grandchildren)
    if is_single_class or has_images or not has_folders:
        return folder
    return _skip_wrapper_folders(Path(child.path))


def _list_class_folders(root: Path, key: str, nested: str) -> Listing:
    """List the images under `root`. A class is a top folder, or a whole folder path if `nested` is path."""
    entries = list_folder(root)
    class_names = [entry.name for entry in entries if is_folder(entry)]
    _check_class_names(class_names, root, key)

    listing = Listing()
    real_root = os.path.realpath(root)
    has_nested_folders = False
    for entry in entries:
        if not is_folder(entry):
            reason = "no_label" if looks_like_image(entry.path) else "not_an_image"
            listing.skip(reason, entry.path)
            continue
        count_before = len(listing.images)
        for path in files_under(entry.path, ancestors=(real_root,)):
            if not looks_like_image(path):
                listing.skip("not_an_image", path)
                continue
            label = entry.name
            parent, _, _ = path.rpartition(os.sep)
            subfolder = parent.removeprefix(entry.path)
            if subfolder:
                has_nested_folders = True
                if nested == "path":
                    label += subfolder.replace(os.sep, "/")
            listing.add(path, label)
        if len(listing.images) == count_before:
            listing.skip("empty_class_folder", entry.path)

    if not listing.images:
        cause = "it holds no images"
        if "no_label" in listing.skipped:
            cause = "its images lie in no class folder"
        raise InputError(
            f"{key}: cannot use {root}: {cause}.\nGive a folder for each class, as in cats/001.jpg, or a table."
        )
    if has_nested_folders and nested != "path":
        note(f"{key}: the top folders are the classes. With data.nested: path, each folder inside them would be one.")
    return listing


def _check_class_names(names: list[str], root: Path, key: str) -> None:
    """Refuse folders that are all named like splits, or like the parts of a download."""

    def is_split_or_part(name: str) -> bool:
        unnumbered = name.rstrip("0123456789")
        return bool(parse_split_name(unnumbered) or _ARCHIVE_PART_NAME.search(name))

    if len(names) < 2:
        return
    if all(map(is_split_or_part, names)):
        raise InputError(
            f"{key}: {join_names(names)} in {root} look like splits or parts, and not like classes.\n"
            "Give the table that labels the images, or the folder that holds the class folders."
        )
