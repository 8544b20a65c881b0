"""Finding image files in folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from finetune.data.decoding import SUFFIXES, upright_size
from finetune.errors import InputError

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, in order of name, without hidden files and what operating systems leave behind."""
    try:
        with os.scandir(folder) as found:
            kept = [each for each in found if not each.name.startswith(".") and each.name.lower() not in _CLUTTER]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda each: each.name)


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


def looks_like_image(path: str) -> bool:
    """By its suffix, or else by its first bytes."""
    return Path(path).suffix.lower() in SUFFIXES or (Path(path).is_file() and upright_size(path) is not None)


def split_folders(folder: Path) -> dict[str, Path]:
    """The train, val and test folders inside `folder`, if that is how it is laid out; else nothing."""
    inside = {entry.name.lower(): Path(entry.path) for entry in entries(folder) if is_folder(entry)}
    found = {split: inside[name] for split, names in _SPLIT_NAMES.items() for name in names if name in inside}
    # Among photos of vehicles, `train` is a class: it holds no class folders, or stands only beside other classes.
    is_a_split = "train" in found and any(map(is_folder, entries(found["train"])))
    return found if is_a_split and (len(found) > 1 or len(inside) == 1) else {}
