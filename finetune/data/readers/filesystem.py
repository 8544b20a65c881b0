"""Helpers that the readers share, to list folders and to recognize images. A zip archive counts as a folder."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from finetune import limits
from finetune.data import archives
from finetune.data.decoding import DICOM_ADVICE, IMAGE_SUFFIXES, upright_size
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
_ARCHIVE_SUFFIXES = (".zip", ".rar", ".7z", ".gz", ".tgz", ".bz2", ".xz")
_DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_FILES_TO_EXPLAIN = 100

Entry = os.DirEntry[str] | archives.Entry


def is_path(source: Any) -> bool:
    """Return whether a source is a path or a URL, as opposed to an object in memory."""
    return isinstance(source, str | os.PathLike)


def to_absolute(path: str | os.PathLike[str]) -> Path:
    """Expand `~` and make a path absolute, without resolving links."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's own raises on an unknown ~name)


def is_folder_path(source: Any) -> bool:
    """Return whether a source is the path of a folder on this machine."""
    if not is_path(source):
        return False
    return archives.is_dir(to_absolute(source))


def scan_folder(folder: str | Path) -> Iterator[Entry]:
    """Yield a folder's entries in any order, without hidden files and what operating systems leave behind."""
    try:
        for entry in archives.scan(folder):
            is_hidden = entry.name.startswith(".")
            if not is_hidden and entry.name.lower() not in _IGNORED_NAMES:
                yield entry
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def list_folder(folder: str | Path) -> list[Entry]:
    """Return the entries of `scan_folder`, sorted by name."""
    return sorted(scan_folder(folder), key=lambda entry: entry.name)


def is_folder(entry: Entry) -> bool:
    """Return whether an entry is a folder, or a link to one."""
    try:
        return entry.is_dir()
    except OSError:  # It is a link to itself.
        return False


def list_subfolders(folder: str | Path) -> list[Path]:
    """Return a folder's subfolders, sorted by name."""
    paths = [entry.path for entry in scan_folder(folder) if is_folder(entry)]
    return [Path(path) for path in sorted(paths)]


def unwrap_single(paths: list[str]) -> str | list[str]:
    """Return paths as a split's source: the path itself if there is only one, and otherwise the list."""
    return paths[0] if len(paths) == 1 else paths


def walk_folders(folder: str | Path, ancestors: tuple[str, ...] = ()) -> Iterator[Entry]:
    """Yield the entry of every file in a folder, at any depth, sorted by name.

    Links are followed, unless they lead back to one of `ancestors`, the real paths of the folders being walked.
    """
    if len(ancestors) > limits.NESTING:
        raise InputError(f"{ancestors[0]} has folders nested more than {limits.NESTING} deep, which is the limit.")
    real_path = os.path.realpath(folder)
    prefix = real_path.rstrip(os.sep) + os.sep
    if any(ancestor == real_path or ancestor.startswith(prefix) for ancestor in ancestors):
        return
    for entry in list_folder(folder):
        if is_folder(entry):
            yield from walk_folders(entry.path, (*ancestors, real_path))
        else:
            yield entry


def files_under(folder: str | Path, *, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the path of every file that `walk_folders` finds."""
    return (entry.path for entry in walk_folders(folder, ancestors))


def has_image_suffix(name: str) -> bool:
    """Return whether a name ends in the suffix of an image format, in any letter case."""
    suffix = name[name.rfind(".") :]
    return suffix.lower() in IMAGE_SUFFIXES


def looks_like_image(path: str) -> bool:
    """Return whether a file is an image, judging by its suffix or else by its header."""
    return has_image_suffix(path) or upright_size(path) is not None


def explain_other_files(paths: Iterable[str]) -> str:
    """Say what to do about files that are not images, if they are of a kind that holds images. Otherwise return ""."""
    for path in islice(paths, _FILES_TO_EXPLAIN):
        if path.lower().endswith(_DICOM_SUFFIXES) or is_dicom(path):
            return f"{path} is a DICOM file. {DICOM_ADVICE}"
        if path.lower().endswith(".zip") and not archives.find_archive(Path(path).parent):
            return (
                f"{path} is a zip. Give the zip that holds the images as the data, or for a table as data.table.images."
            )
        if path.lower().endswith(_ARCHIVE_SUFFIXES):
            return f"{path} is an archive that cannot be read in place. Unpack it."
    return ""


def is_dicom(path: str) -> bool:
    """Return whether a file has the signature of DICOM, whose files often have no suffix."""
    if not archives.is_file(path):
        return False
    try:
        with archives.open_stream(path) as stream:
            return stream.read(132)[128:] == b"DICM"  # It follows a preamble of 128 bytes.
    except Exception:  # The result only improves an error message, so no failure matters.
        return False
