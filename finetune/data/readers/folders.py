"""Finding image files in folders, and reading class folders."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from finetune.data.decoding import SUFFIXES, upright_size
from finetune.data.listing import Listing
from finetune.errors import InputError, join_names
from finetune.utils.console import note

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "val")
_PART = re.compile(r"images?[_-]?(part[_-]?)?\d+$", re.IGNORECASE)
_AROUND_A_SPLITS_NAME = re.compile(r"^seg[_-]|[ _-]?(set|data|images|imgs|labels|split|\d{4}|1)$")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, in order of name."""
    return sorted(unsorted_entries(folder), key=lambda each: each.name)


def unsorted_entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """Without hidden files and what operating systems leave behind."""
    try:
        with os.scandir(folder) as found:
            yield from (each for each in found if not each.name.startswith(".") and each.name.lower() not in _CLUTTER)
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def files_under(folder: str | Path, *, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Every file at any depth. Links are followed, except back to a folder that we are inside."""
    real = os.path.realpath(folder)
    if any(Path(inside).is_relative_to(real) for inside in above):
        return
    for entry in entries(folder):
        if is_folder(entry):
            yield from files_under(entry.path, above=(*above, real))
        else:
            yield entry.path


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def looks_like_image(path: str) -> bool:
    """By its suffix, or else by its first bytes."""
    return has_image_suffix(path) or upright_size(path) is not None


def split_named(name: str) -> str | None:
    """train, val or test, if `name` is one of their usual spellings."""
    return _SPLITS.get(_AROUND_A_SPLITS_NAME.sub("", name.lower()))


def split_folders(folder: Path) -> dict[str, Path]:
    """The train, val and test folders inside `folder`, if that is how it is laid out; else nothing."""
    inside = [Path(entry.path) for entry in entries(folder) if is_folder(entry)]
    named = [(split, path) for path in inside if (split := split_named(path.name))]
    found = dict(named)
    # Among photos of vehicles, `train` is a class: it holds no class folders, or stands only beside other classes.
    if not ("train" in found and _holds_folders(found["train"]) and (len(found) > 1 or len(inside) == 1)):
        return {}
    if twice := [path.name for split, path in named if sum(split == other for other, _ in named) > 1]:
        raise InputError(f"{folder} holds both {' and '.join(twice)}. Give data.train, data.val and data.test each.")
    for path in inside:
        if path not in found.values() or not _holds_folders(path):
            note(f"{path} is not used, as it is not a split with class folders.")
    return {split: unwrapped(path) for split, path in found.items() if _holds_folders(path)}


def unwrapped(folder: Path) -> Path:
    """An unpacked archive often holds one folder, and the classes inside that."""
    inside = [entry for entry in entries(folder) if is_folder(entry) or has_image_suffix(entry.name)]
    if len(inside) == 1 and is_folder(inside[0]) and not inside[0].is_symlink():
        deeper = entries(inside[0].path)
        # A split may hold one class, with folders inside it. An archive's wrapper repeats its name, or is the top.
        is_wrapper = not split_named(folder.name) or split_named(inside[0].name)
        if is_wrapper and any(map(is_folder, deeper)) and not any(has_image_suffix(entry.name) for entry in deeper):
            return unwrapped(Path(inside[0].path))
    return folder


def class_folders(root: Path, key: str, nested: str) -> Listing:
    """With `nested` as path, an image's class is its whole folder path, and not only the top folder."""
    listing, has_nested = Listing(), False
    names = [entry.name for entry in entries(root) if is_folder(entry)]
    if len(names) > 1 and all(split_named(name.rstrip("0123456789")) or _PART.search(name) for name in names):
        raise InputError(
            f"{key}: {join_names(names)} in {root} look like splits or parts, and not like classes.\n"
            "Give the table that labels the images, or the folder that holds the class folders."
        )
    for entry in entries(root):
        if not is_folder(entry):
            listing.skip("no_label" if looks_like_image(entry.path) else "not_an_image", entry.path)
            continue
        before = len(listing.images)
        for path in files_under(entry.path, above=(os.path.realpath(root),)):
            if not looks_like_image(path):
                listing.skip("not_an_image", path)
                continue
            below = path[len(entry.path) : path.rfind(os.sep)].replace(os.sep, "/")
            has_nested = has_nested or bool(below)
            listing.add(path, entry.name + below if nested == "path" else entry.name)
        if len(listing.images) == before:
            listing.skip("empty_class_folder", entry.path)
    if not listing.images:
        found = "its images lie in no class folder" if "no_label" in listing.skipped else "it holds no images"
        raise InputError(
            f"{key}: cannot use {root}: {found}.\nGive a folder for each class, as in cats/001.jpg, or a table."
        )
    if has_nested and nested != "path":
        note(f"{key}: the top folders are the classes. With data.nested: path, each folder inside them would be one.")
    return listing


def _holds_folders(folder: Path) -> bool:
    return any(map(is_folder, entries(folder)))
