"""Looks up the file that a cell names, in folders that are already known.

A cell may be a path from any operating system, in any letter case, or an id without a suffix.
"""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from finetune.data import archives
from finetune.data.readers.filesystem import has_image_suffix, is_folder, scan_folder, to_absolute

Folders = tuple[str, ...]


@dataclass
class _FolderIndex:
    """The contents of one or more folders."""

    # The keys come from `_make_file_key`. A single path is not wrapped in a list, which saves memory for every file.
    files: dict[str, str | list[str]] = field(default_factory=dict)
    # The keys come from `normalize_name`.
    subfolders: dict[str, list[str]] = field(default_factory=dict)

    def add_file(self, key: str, path: str) -> None:
        """Add a file under its key, beside any others that have the same key."""
        existing = self.files.setdefault(key, path)
        if isinstance(existing, list):
            existing.append(path)
        elif existing != path:
            self.files[key] = [existing, path]

    def add_subfolder(self, key: str, path: str) -> None:
        """Add a subfolder under its key."""
        self.subfolders.setdefault(key, []).append(path)


class FileLookup:
    """Finds the files that cells name. A folder is listed once, so a million rows cost no million system calls."""

    def __init__(self) -> None:
        self._indexes: dict[Folders, _FolderIndex] = {}
        self._resolved_parents: dict[tuple[Folders, str], Folders] = {}

    def to_path(self, cell: str) -> str:
        """Return the path that a cell holds, with forward slashes."""
        return cell.replace("\\", "/").removeprefix("file://")

    def normalize_name(self, name: str) -> str:
        """Normalize a name for comparison. Windows and macOS ignore case, and macOS changes the Unicode form."""
        if not name.isascii():
            name = unicodedata.normalize("NFC", name)
        return name.lower()

    def resolve(self, cell: str, folders: Folders, kept_parts: int = 0) -> list[str]:
        """Return the files under `folders` that a cell may mean. There is exactly one if all is well.

        If `kept_parts` is not 0, only that many parts at the end of the cell's path are used.
        """
        path = self.to_path(cell)
        if kept_parts:
            last_parts = path.split("/")[-kept_parts:]
            path = "/".join(last_parts).lstrip("/")
        parent, slash, name = path.rpartition("/")
        if slash:
            cache_key = (folders, parent)
            if cache_key not in self._resolved_parents:
                self._resolved_parents[cache_key] = self._resolve_parent(folders, parent + slash)
            folders = self._resolved_parents[cache_key]
        return self.find_in_folders(name, folders)

    def find_in_folders(self, name: str, folders: Folders) -> list[str]:
        """Return the files directly in `folders` that a name, or an id without a suffix, may mean."""
        indexed = self._index_folders(folders).files.get(self._make_file_key(name), [])
        if isinstance(indexed, str):
            indexed = [indexed]
        candidates = sorted(indexed)
        ending = os.sep + name
        exact_matches = [path for path in candidates if path.endswith(ending)]
        if exact_matches:
            return exact_matches
        if not has_image_suffix(name):
            return candidates
        # The cell has a suffix, so the file must have the same one.
        suffix = name[name.rfind(".") :].lower()
        return [path for path in candidates if path.lower().endswith(suffix)]

    def _iterate_non_images(self) -> Iterator[list[str]]:
        """Yield the files that are not images, for each set of folders that has been listed."""
        for index in self._indexes.values():
            yield [path for path in index.files.values() if isinstance(path, str) and not has_image_suffix(path)]

    def _resolve_parent(self, folders: Folders, parent: str) -> Folders:
        """Follow the folder part of a cell from `folders`. Letter case is ignored if there is no exact match."""
        if "\0" in parent:
            return ()
        if parent.startswith(("/", "~/")) or Path(parent).is_absolute():
            return (str(to_absolute(parent)),)
        for part in parent.split("/"):
            if part in ("", "."):
                continue
            children = [str(Path(folder, part)) for folder in folders]
            if part == "..":
                folders = tuple(map(os.path.realpath, children))
                continue
            existing = tuple(filter(archives.is_dir, children))
            if existing:
                folders = existing
            else:
                subfolders = self._index_folders(folders).subfolders
                name = self.normalize_name(part)
                folders = tuple(subfolders.get(name, ()))
        return folders

    def _list_subfolders(self, folder: str) -> list[str]:
        """Return the sorted paths of a folder's subfolders."""
        subfolders = []
        index = self._index_folders((folder,))
        for paths in index.subfolders.values():
            subfolders += paths
        return sorted(subfolders)

    def _index_folders(self, folders: Folders) -> _FolderIndex:
        """Return the combined contents of some folders, which are listed on the first call."""
        if folders not in self._indexes:
            index = _FolderIndex()
            for folder in folders:
                self._add_folder_contents(index, folder)
            self._indexes[folders] = index
        return self._indexes[folders]

    def _add_folder_contents(self, index: _FolderIndex, folder: str) -> None:
        """Add a folder's files and subfolders to an index. A folder that does not exist adds nothing."""
        # An InputError, which is a ValueError, means that the folder is missing. The system's own ValueError means
        # that no folder can have this name.
        with suppress(ValueError):
            for entry in scan_folder(folder):
                if is_folder(entry):
                    index.add_subfolder(self.normalize_name(entry.name), entry.path)
                else:
                    index.add_file(self._make_file_key(entry.name), entry.path)

    def _make_file_key(self, name: str) -> str:
        """Return a file's normalized name without its image suffix, so that a bare id has the same key."""
        if has_image_suffix(name):
            name = name[: name.rfind(".")]
        return self.normalize_name(name)
