"""Helpers that the readers share, to list folders and to recognize images and splits by their names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune.data.decoding import IMAGE_SUFFIXES, upright_size
from finetune.errors import InputError

# What operating systems and tools leave behind in folders, in lower case.
_IGNORED_NAMES = {
    "__macosx",
    "__pycache__",
    "thumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "lost+found",
    "icon\r",
}
_SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "validate": "val",
    "dev": "val",
    "eval": "val",
    "test": "test",
    "testing": "test",
}
# What often surrounds a split's name, as in seg_train, test_set or val2017.
_SPLIT_AFFIXES = re.compile(r"^seg[_-]|[ _-]?(set|data|images|imgs|labels|split|\d{4}|1)$")


def is_path(source: Any) -> bool:
    """Return whether a source is a path or a URL, as opposed to an object in memory."""
    return isinstance(source, str | os.PathLike)


def to_absolute(path: str | os.PathLike[str]) -> Path:
    """Expand `~` and make a path absolute, without resolving links."""
    return Path(path).expanduser().absolute()


def names_folder(source: Any) -> bool:
    """Return whether a source is the path of a folder on this machine."""
    if not is_path(source):
        return False
    return os.path.isdir(to_absolute(source))  # noqa: PTH112 (Path.is_dir raises on a long URL)


def scan_folder(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """Yield a folder's entries in any order, without hidden files and what operating systems leave behind."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                is_hidden = entry.name.startswith(".")
                if not is_hidden and entry.name.lower() not in _IGNORED_NAMES:
                    yield entry
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def list_folder(folder: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries of `scan_folder`, sorted by name."""
    return sorted(scan_folder(folder), key=lambda entry: entry.name)


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Return whether an entry is a folder, or a link to one."""
    try:
        return entry.is_dir()
    except OSError:  # It is a link to itself.
        return False


def files_under(folder: str | Path, *, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield every file in a folder, at any depth, sorted by name.

    Links are followed, unless they lead back to one of `ancestors`, the real paths of the folders being walked.
    """
    real_path = os.path.realpath(folder)
    if any(Path(ancestor).is_relative_to(real_path) for ancestor in ancestors):
        return
    for entry in list_folder(folder):
        if is_folder(entry):
            yield from files_under(entry.path, ancestors=(*ancestors, real_path))
        else:
            yield entry.path


def has_image_suffix(name: str) -> bool:
    """Return whether a name ends in the suffix of an image format, in any letter case."""
    suffix = name[name.rfind(".") :]
    return suffix.lower() in IMAGE_SUFFIXES


def looks_like_image(path: str) -> bool:
    """Return whether a file is an image, judging by its suffix or else by its header."""
    return has_image_suffix(path) or upright_size(path) is not None


def parse_split_name(name: str) -> str | None:
    """Return train, val or test if `name` is a common spelling of one of them, and None otherwise."""
    bare_name = _SPLIT_AFFIXES.sub("", name.lower())
    return _SPLIT_ALIASES.get(bare_name)
