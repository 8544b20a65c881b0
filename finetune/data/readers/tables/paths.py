"""Resolves a table's cells to image files.

A cell may be a path from any operating system, in any letter case, or an id without a suffix.
"""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from finetune.data.readers.filesystem import has_image_suffix, is_folder, parse_split_name, scan_folder
from finetune.errors import InputError

_IMAGE_FOLDER_NAME = re.compile(r"(jpeg)?(images?|imgs?|photos?|pictures?)", re.IGNORECASE)
_SEARCH_DEPTH = 2
_MAX_FOLDERS_PER_LEVEL = 2000
_MAX_KEPT_PARTS = 4

Folders = tuple[str, ...]


@dataclass(frozen=True)
class ImageLocation:
    """Where the files are that one column names.

    Attributes:
        folders: The folders that the cells are relative to. A file may be under any of them.
        matches: The file of every sampled cell that has one.
        kept_parts: How many parts at the end of a cell's path are used. 0 means the whole path.
        alternatives: Other folders that hold different files of the same names, which make the location ambiguous.
    """

    folders: Folders
    matches: dict[str, str]
    kept_parts: int = 0
    alternatives: Folders = ()

    @property
    def file_count(self) -> int:
        """The number of distinct files that the sampled cells name."""
        return len(set(self.matches.values()))


@dataclass
class _FolderIndex:
    """The contents of one or more folders."""

    # The keys come from `_make_file_key`. A single path is not wrapped in a list, which saves memory for every file.
    files: dict[str, str | list[str]] = field(default_factory=dict)
    # The keys come from `_normalize_name`.
    subfolders: dict[str, list[str]] = field(default_factory=dict)

    def add(self, entry: os.DirEntry[str]) -> None:
        """Add a file or a subfolder."""
        if is_folder(entry):
            name = _normalize_name(entry.name)
            self.subfolders.setdefault(name, []).append(entry.path)
            return
        key = _make_file_key(entry.name)
        existing = self.files.setdefault(key, entry.path)
        if isinstance(existing, list):
            existing.append(entry.path)
        elif existing != entry.path:
            self.files[key] = [existing, entry.path]


class PathResolver:
    """Finds the files that cells name. A folder is listed once, so a million rows cost no million system calls.

    Args:
        table_path: The table's file, or None for a DataFrame.
        image_folder: The `data.table.images` setting. Without it, the search starts beside the table and in the
            working directory.
    """

    def __init__(self, table_path: Path | None, image_folder: str | None) -> None:
        table_folder = table_path.parent if table_path else Path.cwd()
        if image_folder is None:
            self._roots = [table_folder, Path.cwd()]
        else:
            self._roots = [_resolve_image_folder(image_folder, table_folder)]
        self._table_stem = table_path.stem if table_path else ""
        self._searches_parent = image_folder is None and table_path is not None
        self._indexes: dict[Folders, _FolderIndex] = {}
        self._resolved_parents: dict[tuple[Folders, str], Folders] = {}

    @property
    def root(self) -> Path:
        """The folder in which the search starts."""
        return self._roots[0]

    def locate(self, cells: Iterable[str]) -> ImageLocation:
        """Find the nearest location that holds the files of these cells. It has no matches if there is none.

        If the whole paths are not found, as when they come from another machine, ever fewer of their last parts are
        tried.
        """
        cells = sorted(set(cells) - {""})
        depths = [cell.replace("\\", "/").count("/") for cell in cells]
        most_kept_parts = min(max(depths, default=0), _MAX_KEPT_PARTS)
        shortened = range(most_kept_parts, 0, -1)
        for kept_parts in (0, *shortened):
            locations = self._find_locations(cells, kept_parts)
            most_files = max((location.file_count for location in locations), default=0)
            for location in locations:
                if 2 * location.file_count > most_files:
                    return location
        return ImageLocation(folders=(), matches={})

    def resolve(self, cell: str, folders: Folders, kept_parts: int = 0) -> list[str]:
        """Return the files under `folders` that a cell may mean. There is exactly one if all is well."""
        path = cell.replace("\\", "/").removeprefix("file://")
        if kept_parts:
            last_parts = path.split("/")[-kept_parts:]
            path = "/".join(last_parts).lstrip("/")
        parent, slash, name = path.rpartition("/")
        if slash:
            cache_key = (folders, parent)
            if cache_key not in self._resolved_parents:
                self._resolved_parents[cache_key] = self._resolve_parent(folders, parent + slash)
            folders = self._resolved_parents[cache_key]

        index = self._index_folders(folders)
        indexed = index.files.get(_make_file_key(name), [])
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
        normalized_name = _normalize_name(name)
        return [path for path in candidates if _normalize_name(path).endswith(normalized_name)]

    def _find_locations(self, cells: list[str], kept_parts: int) -> list[ImageLocation]:
        """Return every location that holds a file of some of the cells, nearest first."""
        locations = []
        for folders in self._iterate_search_folders():
            location = self._match_in_folders(folders, cells, kept_parts)
            if location is None:
                continue
            # Cutting paths short must not make two different cells name one file.
            if not kept_parts or location.file_count == len(location.matches):
                locations.append(location)
        return locations

    def _iterate_search_folders(self) -> Iterator[list[str]]:
        """Yield the sets of folders that the images may be in, nearest first."""
        for root in dict.fromkeys(self._roots):
            yield [str(root)]

        level = [str(self.root)]
        for _ in range(_SEARCH_DEPTH):
            subfolders = []
            for folder in level:
                subfolders += self._list_subfolders(folder)
            level = subfolders[:_MAX_FOLDERS_PER_LEVEL]
            yield level

        if self._searches_parent:
            parent = str(self.root.parent)
            yield [parent]
            siblings = self._list_subfolders(parent)
            yield list(filter(_is_named_like_images, siblings))

    def _match_in_folders(
        self,
        folders: list[str],
        cells: list[str],
        kept_parts: int,
    ) -> ImageLocation | None:
        """Look for the cells' files in a set of folders. Return None if none of them is there."""
        matches_by_folder = {}
        all_matches: dict[str, str] = {}
        for folder in folders:
            matches = self._match_cells(folder, cells, kept_parts)
            if matches:
                matches_by_folder[folder] = matches
                all_matches.update(matches)
        if not all_matches:
            return None

        matching_folders = tuple(matches_by_folder)
        if len(matching_folders) == 1:
            return ImageLocation(matching_folders, all_matches, kept_parts)
        match_count = sum(len(matches) for matches in matches_by_folder.values())
        if match_count == len(all_matches):
            # The files are spread over folders. Those that the sample missed may hold some of them too.
            return ImageLocation(tuple(folders), all_matches, kept_parts)
        all_pairs = all_matches.items()
        if all(matches.items() <= all_pairs for matches in matches_by_folder.values()):
            # Every folder leads to the same files, as it does with absolute paths.
            return ImageLocation(matching_folders[:1], all_matches, kept_parts)

        best, *alternatives = self._rank_folders(matches_by_folder)
        return ImageLocation(
            folders=(best,),
            matches=matches_by_folder[best],
            kept_parts=kept_parts,
            alternatives=tuple(alternatives),
        )

    def _match_cells(self, folder: str, cells: list[str], kept_parts: int) -> dict[str, str]:
        """Return a file for every cell that names one under `folder`."""
        matches = {}
        for cell in cells:
            paths = self.resolve(cell, (folder,), kept_parts)
            if paths:
                matches[cell] = paths[0]
        return matches

    def _rank_folders(self, matches_by_folder: dict[str, dict[str, str]]) -> list[str]:
        """Narrow down folders that hold files of the same names by their own names, and sort them by their matches."""
        folders = sorted(matches_by_folder, key=lambda folder: -len(matches_by_folder[folder]))
        for is_preferred in (self._is_named_like_table, _is_named_like_images):
            preferred = [folder for folder in folders if is_preferred(folder)]
            if preferred:
                folders = preferred
        return folders

    def _is_named_like_table(self, folder: str) -> bool:
        """Return whether a folder has the table's name, or names the same split, as in train/ and train_labels.csv."""
        name = Path(folder).name
        folder_name = parse_split_name(name) or name.lower()
        table_name = parse_split_name(self._table_stem) or self._table_stem.lower()
        return folder_name == table_name

    def _resolve_parent(self, folders: Folders, parent: str) -> Folders:
        """Follow the folder part of a cell from `folders`. Letter case is ignored if there is no exact match."""
        path = Path(parent)
        if parent.startswith(("/", "~/")) or path.is_absolute():
            return (str(path.expanduser()),)
        for part in parent.split("/"):
            if part in ("", "."):
                continue
            children = [str(Path(folder, part)) for folder in folders]
            if part == "..":
                folders = tuple(map(os.path.realpath, children))
                continue
            # `Path.is_dir` would raise on a very long cell.
            existing = tuple(filter(os.path.isdir, children))
            if existing:
                folders = existing
            else:
                subfolders = self._index_folders(folders).subfolders
                name = _normalize_name(part)
                folders = tuple(subfolders.get(name, ()))
        return folders

    def _list_subfolders(self, folder: str) -> list[str]:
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
                # An InputError, which is a ValueError, means that the folder is missing. The system's own ValueError
                # means that no folder can have this name.
                with suppress(ValueError):
                    for entry in scan_folder(folder):
                        index.add(entry)
            self._indexes[folders] = index
        return self._indexes[folders]


def _resolve_image_folder(image_folder: str, table_folder: Path) -> Path:
    """Resolve `data.table.images` from the working directory, or else from the table's folder."""
    path = Path(image_folder).expanduser()
    for candidate in (path, table_folder / path):
        if candidate.is_dir():
            return candidate.absolute()
    raise InputError(f"data.table.images: {image_folder} is not a folder, here or beside the table.")


def _is_named_like_images(folder: str) -> bool:
    return bool(_IMAGE_FOLDER_NAME.fullmatch(Path(folder).name))


def _normalize_name(name: str) -> str:
    """Normalize a name for comparison. Windows and macOS ignore letter case, and macOS changes the Unicode form."""
    if not name.isascii():
        name = unicodedata.normalize("NFC", name)
    return name.lower()


def _make_file_key(name: str) -> str:
    """Return a file's normalized name without its image suffix, so that a bare id has the same key."""
    if has_image_suffix(name):
        name = name[: name.rfind(".")]
    return _normalize_name(name)
