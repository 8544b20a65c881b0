"""Decides whether a folder's label files or its class folders give the labels, when it has both."""

import os
import re
from pathlib import Path

from finetune.data.listing import Listing
from finetune.data.readers.base import NoImagesError
from finetune.data.readers.filesystem import files_under, has_image_suffix, list_subfolders
from finetune.data.readers.label_files import LabelFiles, is_partial, name_states_labels, name_suggests_labels
from finetune.data.readers.names import find_split_names, parse_split_name
from finetune.data.readers.text import read_head
from finetune.errors import InputError, join_names
from finetune.utils.console import note, warn


def files_take_precedence(label_files: LabelFiles, class_folders: list[Path], has_split_folders: bool) -> bool:
    """Return whether the label files give the labels, and not the class folders.

    Raise an error if the two disagree and both are plausible.
    """
    if label_files.request.settings.format != "auto":
        return True
    folder = label_files.folder
    files = label_files.by_split["train"]
    first_file = files[0]
    if _labels_only_test_images(label_files, first_file):
        note(f"{first_file} names only test images, so it is not the training data.")
        return False

    is_only_table = len(files) == 1 and first_file.parent == folder and _has_only_image_folders(folder)
    if not class_folders:
        return is_only_table or label_files.lists_images(first_file) or not list_subfolders(folder)
    if is_only_table and parse_split_name(first_file.stem) and first_file.suffix.lower() != ".txt":
        return label_files.lists_images(first_file)

    listings = _read_intended_labels(label_files, len(class_folders))
    if not listings:
        return False
    contradiction = _find_contradiction(listings, class_folders)
    if contradiction:
        _report_contradiction(label_files, listings, class_folders, contradiction)
        return True
    if not has_split_folders and _holds_out_images(label_files, listings):
        return True  # With the folders alone, the held-out images would be trained on.
    if label_files.find_split(first_file) in ("train", None):
        note(f"The folders are the classes. They agree with {label_files.quote(files)}, which is not used.")
    return False


def _labels_only_test_images(label_files: LabelFiles, path: Path) -> bool:
    """Return whether a file names only images in a test folder that has a train folder beside it."""
    folder = label_files.folder
    split_by_name = find_split_names(subfolder.name for subfolder in list_subfolders(folder))
    has_train_and_test = {"train", "test"} <= set(split_by_name.values())
    if not has_train_and_test or label_files.find_split(path) == "train":
        return False
    result = label_files.try_read(path)
    prefixes = tuple(f"{folder / name}{os.sep}" for name, split in split_by_name.items() if split == "test")
    return isinstance(result, Listing) and all(str(image).startswith(prefixes) for image in result.images)


def _has_only_image_folders(folder: Path) -> bool:
    """Return whether a folder has at most one subfolder besides its split folders, and those have no class folders."""
    subfolders = list_subfolders(folder)
    splits = [path for path in subfolders if parse_split_name(path.name)]
    return len(subfolders) - len(splits) <= 1 and not any(map(list_subfolders, splits))


def _read_intended_labels(label_files: LabelFiles, class_count: int) -> list[Listing]:
    """Return the listings of the training files that are meant as labels, and say that the others are not used.

    Raise an error if a file is clearly meant as labels, but cannot be read.
    """
    key = label_files.request.key
    listings = []
    for path in label_files.by_split["train"]:
        result = label_files.try_read(path)
        if isinstance(result, NoImagesError) or _is_class_table(path, class_count):
            continue
        suggests_labels = name_suggests_labels(path.name) and not path.name.startswith("metadata")
        if isinstance(result, Listing):
            if suggests_labels or result.has_named_labels:
                listings.append(result)
                continue
        elif name_states_labels(path) or (suggests_labels and _has_conventional_name(path)):
            raise InputError(f"{result}\nTo take the folders as classes instead, set data.format: folders.")

        message = f"The folders are the classes, and {path} is not used. To use it, give it as {key}."
        top_name = path.relative_to(label_files.folder).parts[0]
        if suggests_labels:
            warn(message)
        elif not parse_split_name(top_name):  # A file in a split's folder is reported when that folder is read.
            note(message)
    return listings


def _is_class_table(path: Path, class_count: int) -> bool:
    """Return whether a table has a numbered row for each class. Its numbers may happen to be the names of images."""
    rows = read_head(path).splitlines()[1:]
    return len(rows) == class_count and all(re.match(r"\d+[,;\t]", row) for row in rows)


def _has_conventional_name(path: Path) -> bool:
    """Return whether a file has the name that some tool or site always gives to the labels."""
    if path.name in ("metadata.csv", "metadata.jsonl"):
        return "file_name" in read_head(path)
    return is_partial(path) or parse_split_name(path.stem) is not None


def _find_contradiction(listings: list[Listing], class_folders: list[Path]) -> str | None:
    """Describe a difference between the labels and the folders. Return None if they divide the images alike."""
    prefix = os.fspath(class_folders[0].parent) + os.sep
    folder_names = {path.name for path in class_folders}
    label_by_folder: dict[str, object] = {}
    folder_by_label: dict[object, str] = {}
    for listing in listings:
        for image, label in zip(listing.images, listing.labels, strict=True):
            if not isinstance(image, str) or not image.startswith(prefix):
                continue
            folder = image.removeprefix(prefix).partition(os.sep)[0]
            if label in folder_names and label != folder and not folder.isdigit():
                return f"{folder} has images labelled {label!r}"
            other_label = label_by_folder.setdefault(folder, label)
            if other_label != label:
                return f"{folder} has images labelled {other_label!r} and {label!r}"
            other_folder = folder_by_label.setdefault(label, folder)
            if other_folder != folder:
                return f"{label!r} is the label of images in {other_folder} and in {folder}"
    return None


def _report_contradiction(
    label_files: LabelFiles, listings: list[Listing], class_folders: list[Path], contradiction: str
) -> None:
    """Say that the files override the folders, or raise an error if it is in doubt that the files are the labels."""
    key = label_files.request.key
    files = label_files.by_split["train"]
    if not _are_clearly_the_labels(files, listings, class_folders):
        folder_names = join_names(path.name for path in class_folders)
        raise InputError(
            f"{key}: in {label_files.folder}, the classes could be the folders {folder_names}, or the labels "
            f"in {label_files.quote(files)}, and these differ: {contradiction}.\n"
            f"Give the file as {key}, or set data.format: folders."
        )
    # Folders that far outnumber the classes are patients or the like, and nobody would take them for classes.
    report = note if len(class_folders) > 2 * len(listings[0].class_counts) else warn
    report(
        f"The labels are taken from {label_files.quote(files)}, and differ from the folders: {contradiction}. "
        "To take the folders as classes, set data.format: folders."
    )


def _are_clearly_the_labels(files: list[Path], listings: list[Listing], class_folders: list[Path]) -> bool:
    """Return whether the files have conventional names, are meant as labels, and cover most of the folders' images."""
    listed_count = sum(len(listing.images) for listing in listings)
    image_count = sum(has_image_suffix(path) for folder in class_folders for path in files_under(folder))
    cover_most_images = 2 * listed_count > image_count
    are_meant_as_labels = all(listing.has_named_labels for listing in listings) or all(map(is_partial, files))
    return all(map(_has_conventional_name, files)) and are_meant_as_labels and cover_most_images


def _holds_out_images(label_files: LabelFiles, listings: list[Listing]) -> bool:
    """Return whether the files set some images aside for validation or testing."""
    if any(listing.has_other_splits for listing in listings):
        return True
    held_out_files = [*label_files.by_split.get("val", ()), *label_files.by_split.get("test", ())]
    return any(map(label_files.lists_images, held_out_files))
