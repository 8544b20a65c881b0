"""Finds the image that a path in a corrections table means."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from finetune.data import archives
from finetune.data.readers.stored_names import images_named
from finetune.data.refs import ImageRef
from finetune.errors import InputError, did_you_mean, join_names

_MOST_COMPARED = 20_000  # file names, for a suggestion


class ImageIndex:
    """The names of the listed images. A path may be whole, relative to its table, or the end of one image's path."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)

    def find(self, path: str, folder: Path) -> str | None:
        """Return the name of the listed image that `path` means, if there is one."""
        if path in self.names:
            return path
        parts = _split(path)
        candidates = self._list_candidates(path)
        file = _find_file(path, folder)
        if file:
            return next((name for name in candidates if _is_same_file(name, file)), None)
        matches = [name for name in candidates if _split(name)[-len(parts) :] == parts]
        if len(matches) > 1:
            raise InputError(f"{path} may mean {join_names(matches, 2)}. Give more of its path.")
        return next(iter(matches), None)

    def find_twin(self, path: str, file: str) -> str | None:
        """Return a listed image that may be meant by a `path` that leads to the unlisted `file`, as in a backup."""
        parts = _split(path)
        for name in self._list_candidates(path):
            if _split(name)[-len(parts) :] == parts:
                return name
            with suppress(OSError):
                if filecmp.cmp(name, file, shallow=False):
                    return name
        return None

    def suggest(self, path: str) -> str:
        """Return a sentence that suggests a listed image for a path that matches none."""
        same_name = self._list_candidates(path)
        if same_name:
            return did_you_mean(path, same_name[:_MOST_COMPARED]) or f"Did you mean {same_name[0]!r}? "
        file_names = (_name_file(names[0]) for names in islice(self._by_file_name.values(), _MOST_COMPARED))
        return did_you_mean(_name_file(path), file_names)

    def _list_candidates(self, path: str) -> list[str]:
        """List the images with the same file name as `path`, in any letter case."""
        return self._by_file_name.get(_name_file(path).casefold(), [])

    @cached_property
    def _by_file_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in sorted(self.names):
            names[_name_file(name).casefold()].append(name)
        return dict(names)


def find_unlisted_images(paths: list[str], folder: Path) -> list[ImageRef | None]:
    """Return the file, the member of a shard or the Parquet cell that each path names, or None if there is none."""
    images = images_named(paths)
    return [_find_file(image, folder) if isinstance(image, str) else image for image in images]


def _find_file(path: str, folder: Path) -> str | None:
    """Return the file at a path, which may be relative to the table's folder or else to the working folder."""
    for start in (folder, Path.cwd()):
        file = os.path.normpath(start / os.path.expanduser(path))  # noqa: PTH111 (Path's own raises on an unknown ~name)
        if archives.is_file(file):
            return file
    return None


def _is_same_file(path: str, other: str) -> bool:
    """Tell whether two paths lead to one file.

    Links are followed, and letter case counts only where it does on the disk. A zip's member has only a name.
    """
    try:
        is_same_inode = Path(path).samefile(other)
    except OSError:
        return os.path.realpath(path) == os.path.realpath(other)
    return is_same_inode and os.path.realpath(path).casefold() == os.path.realpath(other).casefold()


def _name_file(path: str) -> str:
    return next(reversed(_split(path)), "")


def _split(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".")]
