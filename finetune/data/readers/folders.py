"""Reads class folders, as in cats/001.jpg, and finds the splits and the label files inside a folder."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune import limits
from finetune.data.listing import Listing
from finetune.data.readers.base import Reader, ReadRequest
from finetune.data.readers.filesystem import (
    explain_other_files,
    files_under,
    has_image_suffix,
    is_folder,
    is_folder_path,
    list_folder,
    list_subfolders,
    looks_like_image,
    scan_folder,
    to_absolute,
)
from finetune.data.readers.label_files import LabelFiles, is_named_like_label_file, may_be_label_file
from finetune.data.readers.label_precedence import files_take_precedence
from finetune.data.readers.label_values import build_listing
from finetune.data.readers.masks import find_masks, warn_of_masks
from finetune.data.readers.names import find_non_classes, find_split_names, parse_split_name
from finetune.errors import InputError, join_names
from finetune.utils.console import note, warn

_UNLABELLED_FOLDERS = ("no_label", "unlabeled", "unlabelled")  # as CVAT and Roboflow export them
_PATTERN_ADVICE = r"For labels in file names, as in cat.12.jpg, set data.label_pattern, such as '^(\D+)[._-]\d'."


class FolderReader(Reader):
    """Reads a folder that holds a subfolder of images for every class."""

    name = "folders"
    description = "class folders"

    def matches(self, source: Any) -> bool:
        """Match any folder, and a zip archive."""
        return is_folder_path(source)

    def find_splits(self, source: Any, request: ReadRequest) -> dict[str, Any]:
        """Return the folder's label files, or else its split folders, or else the one subfolder that has the data."""
        folder = to_absolute(source)
        label_files = None
        if request.settings.format != self.name:
            label_files = LabelFiles(folder, request)
        split_folders = _find_split_folders(folder)
        inner = _skip_wrapper_folders(folder)
        class_folders = []
        if label_files:
            inner_splits = split_folders or _find_split_folders(inner)
            class_folders = _find_class_folders(inner_splits.get("train", inner))
            if files_take_precedence(label_files, class_folders, has_split_folders=bool(inner_splits)):
                return label_files.find_splits()

        if not split_folders:
            child = _find_wrapped_folder(folder)  # It may have label files of its own.
            return {"train": os.fspath(child)} if child else {}
        splits = {split: os.fspath(path) for split, path in split_folders.items()}
        if label_files:
            splits |= label_files.find_held_out_files(class_folders, besides=splits)
        for path in list_subfolders(folder):
            if path not in split_folders.values() and parse_split_name(path.name) not in splits:
                note(f"{path} is not used, as it is not a split with class folders or labels.")
        return splits

    def read(self, source: Any, request: ReadRequest) -> Listing:
        """List the images. A folder's name is a class, unless the task makes it a single tag or a number."""
        listing = _list_class_folders(to_absolute(source), request)
        task = request.task
        if task is None or task.is_single_label:
            return listing
        if task.is_classification:
            labels = [(name,) for name in listing.labels]
            return replace(listing, task=task, labels=labels)
        numeric = build_listing(listing.images, listing.labels, key=request.key, task=task)
        return replace(numeric, skipped=listing.skipped)


def _holds_images(folder: Path) -> bool:
    return any(map(looks_like_image, files_under(folder)))


def _may_hold_labels(folder: Path) -> bool:
    """Return whether a folder has class folders or a label file in it, as opposed to only loose images."""
    if list_subfolders(folder) == [folder / folder.name]:  # An unpacked archive repeats its name.
        folder /= folder.name
    return any(is_folder(entry) or may_be_label_file(entry.name) for entry in scan_folder(folder))


def _find_class_folders(folder: Path) -> list[Path]:
    """Return the folders that would be the training classes without a label file, or [] if they cannot be classes."""
    root = _skip_wrapper_folders(folder)
    subfolders = [path for path in list_subfolders(root) if _holds_images(path)]
    names = [path.name for path in subfolders]
    if len(names) < 2 or find_non_classes(names):
        return []
    return subfolders


def _find_split_folders(folder: Path) -> dict[str, Path]:
    """Find the train, val and test folders inside a folder. Return {} if it is not organized that way."""
    subfolders = list_subfolders(folder)
    split_by_name = find_split_names(path.name for path in subfolders)
    split_by_path = {folder / name: split for name, split in split_by_name.items()}
    splits = {split: path for path, split in split_by_path.items()}

    # Among photos of vehicles, `train` is a class. Then it holds no class folders, or has only classes beside it.
    train_folder = splits.get("train")
    if train_folder is None or not _may_hold_labels(train_folder):
        return {}
    if len(splits) == 1 and any(_holds_images(path) for path in subfolders if path not in split_by_path):
        return {}

    folder_counts = Counter(split_by_path.values())
    ambiguous = [path.name for path, split in split_by_path.items() if folder_counts[split] > 1]
    if ambiguous:
        raise InputError(
            f"{folder} holds both {' and '.join(ambiguous)}. Set data.train, data.val and data.test separately."
        )
    return {split: path for split, path in splits.items() if _may_hold_labels(path)}


def _skip_wrapper_folders(folder: Path) -> Path:
    """Descend to the folder that holds the data. An unpacked archive often has it inside one more folder."""
    for _ in range(limits.NESTING):
        child = _find_wrapped_folder(folder)
        if child is None:
            return folder
        folder = child
    raise InputError(f"The folders are nested more than {limits.NESTING} deep, which is the limit.")


def _find_wrapped_folder(folder: Path) -> Path | None:
    """Return a folder's only subfolder, unless that is a class."""
    entries = []
    for entry in scan_folder(folder):
        if is_folder(entry) or has_image_suffix(entry.name):
            entries.append(entry)
        if len(entries) > 1:
            return None
    if not entries or not is_folder(entries[0]):
        return None
    child = Path(entries[0].path)
    # A split may hold a single class, with folders inside that. A wrapper inside a split repeats the split's name.
    is_single_class = parse_split_name(folder.name) and not parse_split_name(child.name)
    if is_single_class or child.is_symlink():
        return None

    grandchildren = list_folder(child)
    if any(is_named_like_label_file(entry.name) for entry in grandchildren):
        return child
    has_folders = any(is_folder(entry) for entry in grandchildren)
    has_images = any(has_image_suffix(entry.name) for entry in grandchildren)
    return child if has_folders and not has_images else None


def _list_class_folders(root: Path, request: ReadRequest) -> Listing:
    """List the images under `root`. A class is a top folder, or a whole folder path if `data.nested` is path."""
    key = request.key
    labels_by_path = request.settings.nested == "path"
    may_guess = request.settings.format != FolderReader.name  # With `format: folders`, every folder is a class.
    listing = Listing()
    real_root = os.path.realpath(root)
    class_names = []
    nested_classes = set()
    masks: set[str] = set()
    for entry in list_folder(root):
        if not is_folder(entry):
            reason = "no_label" if looks_like_image(entry.path) else "not_an_image"
            listing.skip(reason, entry.path)
            continue
        images = _collect_images(entry.path, real_root, listing)
        if not images:
            listing.skip("empty_class_folder", entry.path)
            continue
        class_names.append(entry.name)
        for path in images:
            subfolder = _get_subfolder(path, entry.path)
            if subfolder:
                nested_classes.add(entry.name)
            listing.add(path, entry.name + subfolder if labels_by_path else entry.name)
        if may_guess and not labels_by_path:
            masks |= find_masks(images, entry.path)

    if not listing.images:
        raise InputError(f"{key}: cannot use {root}: {_explain_emptiness(listing)}")
    if may_guess:
        new_names = [name for name in class_names if name not in request.known_classes]
        _check_class_names(new_names, nested_classes, root, key)
        listing = _drop_unlabelled_folders(listing, new_names, class_names)
    if masks:
        warn_of_masks(masks, "To keep them, set data.format: folders.")
        listing = listing.only([index for index, image in enumerate(listing.images) if image not in masks])
    if nested_classes and not labels_by_path:
        note(f"{key}: the top folders are the classes. With data.nested: path, each folder inside them would be one.")
    return listing


def _collect_images(class_folder: str, real_root: str, listing: Listing) -> list[str]:
    """Return the images under a class folder, and record its other files in `listing` as skipped."""
    images = []
    for path in files_under(class_folder, ancestors=(real_root,)):
        if looks_like_image(path):
            images.append(path)
        else:
            listing.skip("not_an_image", path)
    return images


def _get_subfolder(image: str, class_folder: str) -> str:
    """Return the folders between a class folder and an image, as in /indoor/night, or "" if there are none."""
    parent, _, _ = image.rpartition(os.sep)
    return parent.removeprefix(class_folder).replace(os.sep, "/")


def _explain_emptiness(listing: Listing) -> str:
    """Say why a folder gave no labelled image, judging by what was skipped, and what to do about it."""
    advice = "Give a folder for each class, as in cats/001.jpg, or a table."
    if "no_label" in listing.skipped:
        return f"its images lie in no class folder.\n{advice}\n{_PATTERN_ADVICE}"
    other_files = [path for path, _ in listing.skipped.get("not_an_image", [])]
    return f"it holds no images.\n{explain_other_files(other_files) or advice}"


def _check_class_names(names: list[str], nested_classes: set[str], root: Path, key: str) -> None:
    """Refuse folders that are plainly not classes, and warn of one that may not be."""
    non_classes = find_non_classes(names)
    if non_classes:
        raise InputError(
            f"{key}: the folders in {root} are not classes, as some are named like splits or parts of a download: "
            f"{join_names(non_classes)}.\n"
            "Give the file that labels the images, or the folder that holds the class folders. If they are classes "
            f"after all, set data.format: folders.\n{_PATTERN_ADVICE}"
        )
    for name in sorted(nested_classes.intersection(names)):
        if parse_split_name(name):
            warn(f"{key}: the folder {name} is read as one class. If it holds the classes, give {root / name}.")


def _drop_unlabelled_folders(listing: Listing, new_names: list[str], all_names: list[str]) -> Listing:
    """Skip the images in a folder such as no_label, unless it is a class, as it is beside a folder named label."""
    unlabelled = {name for name in new_names if name.lower() in _UNLABELLED_FOLDERS}
    others = set(all_names) - unlabelled
    if not unlabelled or len(others) < 2 or any("label" in name.lower() for name in others):
        return listing
    warn(f"The images in {join_names(unlabelled)} are left out. If that is a class, set data.format: folders.")
    return listing.without(lambda label: label.partition("/")[0] in unlabelled)
