"""Resolves a table's cells to image files.

A cell may be a path from any operating system, in any letter case, or an id without a suffix.
"""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from finetune.data import archives
from finetune.data.readers.base import NoImagesError
from finetune.data.readers.filesystem import (
    Entry,
    explain_other_files,
    has_image_suffix,
    is_folder,
    scan_folder,
    to_absolute,
)
from finetune.data.readers.names import (
    find_split_word,
    is_named_like_images,
    is_named_like_labels,
    is_named_like_masks,
    parse_split_name,
)
from finetune.errors import InputError, join_names
from finetune.utils.console import warn

NAMED_FILE_SETTINGS = ("table.images", "table.encoding")  # what a reader uses that calls `resolve_names` on a text

_FOREIGN_PATH = re.compile(r"[/~]|[a-zA-Z]:/|\w+://")  # an absolute path or a URL
_SEARCH_DEPTH = 2
_MAX_FOLDERS_PER_LEVEL = 2000
_MAX_KEPT_PARTS = 4
_SAMPLED_NAMES = 400

Folders = tuple[str, ...]


@dataclass(frozen=True)
class ImageLocation:
    """Where the files are that one column names.

    Attributes:
        folders: The folders that the cells are relative to. A file may be under any of them.
        matches: The file of every sampled cell that has one.
        kept_parts: How many parts at the end of a cell's path are used. 0 means the whole path.
        alternatives: Other folders that hold different files of the same names, which make the location ambiguous.
        namesake: Another file, further away, that one of the cells could also mean.
    """

    folders: Folders
    matches: dict[str, str]
    kept_parts: int = 0
    alternatives: Folders = ()
    namesake: str | None = None

    @property
    def file_count(self) -> int:
        """The number of distinct files that the sampled cells name."""
        return len(set(self.matches.values()))


@dataclass
class _FolderIndex:
    """The contents of one or more folders."""

    # The keys come from `_make_file_key`. A single path is not wrapped in a list, which saves memory for every file.
    files: dict[str, str | list[str]] = field(default_factory=dict)
    # The keys come from `normalize_name`.
    subfolders: dict[str, list[str]] = field(default_factory=dict)

    def add(self, entry: Entry, key: str) -> None:
        """Add a file."""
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
        self._has_image_folder = image_folder is not None
        self._searches_parent = image_folder is None and table_path is not None
        self._indexes: dict[Folders, _FolderIndex] = {}
        self._resolved_parents: dict[tuple[Folders, str], Folders] = {}
        self._locations: dict[tuple[str, ...], ImageLocation] = {}

    @property
    def root(self) -> Path:
        """The folder in which the search starts."""
        return self._roots[0]

    def to_path(self, cell: str) -> str:
        """Return the path that a cell holds, with forward slashes."""
        return cell.replace("\\", "/").removeprefix("file://")

    def normalize_name(self, name: str) -> str:
        """Normalize a name for comparison. Windows and macOS ignore case, and macOS changes the Unicode form."""
        if not name.isascii():
            name = unicodedata.normalize("NFC", name)
        return name.lower()

    def locate(self, cells: Iterable[str]) -> ImageLocation:
        """Find the nearest location that holds the files of these cells. It has no matches if there is none.

        If the whole paths are not found, as when they come from another machine, ever fewer of their last parts are
        tried.
        """
        distinct = tuple(sorted(set(cells) - {""}))
        if distinct not in self._locations:
            self._locations[distinct] = self._search(list(distinct))
        return self._locations[distinct]

    def resolve(self, cell: str, folders: Folders, kept_parts: int = 0) -> list[str]:
        """Return the files under `folders` that a cell may mean. There is exactly one if all is well."""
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

    def confirm(self, location: ImageLocation) -> str:
        """Refuse a location that may hold other images than those meant, or warn of it. Return a phrase about it."""
        if location.alternatives:
            folders = join_names([*location.folders, *location.alternatives])
            raise InputError(f"{folders} all hold files of these names. Set data.table.images to one.")
        description = f"found from {location.folders[0]}"
        if len(location.folders) > 1:
            description = f"found from the folders of {os.path.commonpath(location.folders)}"
        if location.kept_parts:
            description += f" by the last {location.kept_parts} of their paths' parts"
        if not self._has_image_folder:
            self._check_dropped_folders(location)
            self._warn_of_doubtful_folders(location)
        return description

    def advise(self) -> str:
        """Say what to do when no file has been found."""
        for index in self._indexes.values():
            paths = (path for path in index.files.values() if isinstance(path, str) and not has_image_suffix(path))
            explanation = explain_other_files(path for path in paths if path.startswith(os.fspath(self.root)))
            if explanation:
                return explanation
        return "Set data.table.images to the folder that they are in."

    def _check_dropped_folders(self, location: ImageLocation) -> None:
        """Compare the folder that a shortened path has lost with the one that took its place."""
        if not location.kept_parts:
            return
        warning = None
        for cell, file in location.matches.items():
            path = self.to_path(cell)
            dropped = path.split("/")[: -location.kept_parts]
            folder = Path(file).parents[location.kept_parts - 1]
            if not any(dropped) or self.normalize_name(dropped[-1]) == self.normalize_name(folder.name):
                continue
            is_plain_place = folder in self._roots or is_named_like_images(folder.name)
            is_plain_move = is_plain_place or is_named_like_images(dropped[-1]) or bool(_FOREIGN_PATH.match(path))
            if _are_siblings(dropped[-1], folder.name) or not is_plain_move:
                raise InputError(
                    f"it names {cell}, but there is no folder {dropped[-1]} here. {folder} has a file of that name, "
                    "which may be another image.\nIf it is the same one, set data.table.images to that folder."
                )
            is_moved_root = folder in self._roots and location.kept_parts > 1
            if not is_moved_root:
                warning = f"There is no {cell}, so {file} is used, and likewise for the other rows."
        if warning:
            warn(f"{warning} If those are other images, set data.table.images.")

    def _warn_of_doubtful_folders(self, location: ImageLocation) -> None:
        """Warn if names without a folder were found among masks, or in another split's folder."""
        if any("/" in self.to_path(cell) for cell in location.matches):
            return
        advice = "If those are not the images, set data.table.images."
        folders = sorted({Path(file).parent for file in location.matches.values()})
        if self._holds_masks(location):
            warn(f"The names match files in {folders[0]}, which may be masks. {advice}")
        elif location.namesake:
            warn(f"The names match files in {folders[0]}, which are used, and also {location.namesake}. {advice}")
        own_split = find_split_word(self._table_stem)
        for folder in folders:
            splits = {own_split, parse_split_name(folder.name)}
            if None not in splits and len(splits) == 2 and "test" in splits:
                warn(f"The {own_split} data has names that match files in {folder}. {advice}")

    def _search(self, cells: list[str]) -> ImageLocation:
        depths = [self.to_path(cell).count("/") for cell in cells]
        most_kept_parts = min(max(depths, default=0), _MAX_KEPT_PARTS)
        shortened = range(most_kept_parts, 0, -1)
        for kept_parts in (0, *shortened):
            locations = self._find_locations(cells, kept_parts)
            most_files = max((location.file_count for location in locations), default=0)
            plausible = [location for location in locations if 2 * location.file_count > most_files]
            for is_unlikely in (self._holds_masks, self._is_in_another_split):
                plausible = [location for location in plausible if not is_unlikely(location)] or plausible
            if plausible:
                return replace(plausible[0], namesake=_find_namesake(plausible))
        return ImageLocation(folders=(), matches={})

    def _holds_masks(self, location: ImageLocation) -> bool:
        """Return whether ids without a suffix or a folder were all found in folders that are named for masks."""
        if any(has_image_suffix(cell) for cell in location.matches) and location.folders[0] == os.fspath(self.root):
            return False
        if any("/" in self.to_path(cell) for cell in location.matches):
            return False
        return all(is_named_like_masks(Path(file).parent.name) for file in location.matches.values())

    def _is_in_another_split(self, location: ImageLocation) -> bool:
        """Return whether the files all lie in the folder of a split that the table is not named for."""
        own_split = find_split_word(self._table_stem) or "train"
        for file in location.matches.values():
            top_folder, _, _ = file.removeprefix(f"{self.root}{os.sep}").partition(os.sep)
            if parse_split_name(top_folder) in (None, own_split):
                return False
        return True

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
            if len(locations) == 1 and location.folders == (os.fspath(self.root),) and _is_complete(location, cells):
                break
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
            image_folders = list(filter(_is_named_like_images, siblings))
            if is_named_like_labels(self.root.name):
                # This is the layout of a download, whose images may be in any of its other folders.
                image_folders = [folder for folder in siblings if folder != os.fspath(self.root)]
            yield image_folders
            if is_named_like_labels(self.root.name):
                subfolders = [child for folder in image_folders for child in self._list_subfolders(folder)]
                yield subfolders[:_MAX_FOLDERS_PER_LEVEL]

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
        for is_preferred in (_is_not_named_like_masks, self._is_named_like_table, _is_named_like_images):
            preferred = [folder for folder in folders if is_preferred(folder)]
            if preferred:
                folders = preferred
        return folders

    def _is_named_like_table(self, folder: str) -> bool:
        """Return whether a folder has the table's name, or names the same split, as in train/ and train_labels.csv."""
        name = Path(folder).name
        folder_name = parse_split_name(name) or name.lower()
        table_name = find_split_word(self._table_stem) or self._table_stem.lower()
        return folder_name == table_name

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
                        if is_folder(entry):
                            index.subfolders.setdefault(self.normalize_name(entry.name), []).append(entry.path)
                        else:
                            index.add(entry, self._make_file_key(entry.name))
            self._indexes[folders] = index
        return self._indexes[folders]

    def _make_file_key(self, name: str) -> str:
        """Return a file's normalized name without its image suffix, so that a bare id has the same key."""
        if has_image_suffix(name):
            name = name[: name.rfind(".")]
        return self.normalize_name(name)


class ResolvedNames(NamedTuple):
    """The files that every name may mean, and a phrase that says where they were found."""

    paths: list[list[str]]
    description: str


def resolve_names(names: list[str], label_file: Path, image_folder: str | None) -> ResolvedNames:
    """Find the images that a label file names, for a format in which it is known what the names are."""
    if not names:
        raise NoImagesError("it names no images.")
    resolver = PathResolver(label_file, image_folder)
    location = resolver.locate(names[:: len(names) // _SAMPLED_NAMES + 1])
    if not location.matches:
        raise NoImagesError(
            f"it names {names[0][:200]!r}, which is not in or near {resolver.root}.\n{resolver.advise()}"
        )
    description = resolver.confirm(location)
    return ResolvedNames([resolver.resolve(name, location.folders, location.kept_parts) for name in names], description)


def _is_complete(location: ImageLocation, cells: list[str]) -> bool:
    """Return whether the cells are file names, and have all been found, so that there is no need to look further."""
    file_names = [cell for cell in cells if has_image_suffix(cell)]
    return 2 * len(file_names) > len(cells) and all(name in location.matches for name in file_names)


def _find_namesake(locations: list[ImageLocation]) -> str | None:
    """Return a file in a later location that has the name of another one in the first."""
    for other in locations[1:]:
        for cell, file in other.matches.items():
            if os.path.realpath(locations[0].matches.get(cell, file)) != os.path.realpath(file):
                return file
    return None


def _are_siblings(name: str, other_name: str) -> bool:
    """Return whether two folders' names differ only in a number, as day1 and day2 do, or name different splits."""
    splits = {parse_split_name(name), parse_split_name(other_name)}
    if None not in splits:
        return len(splits) > 1
    return re.sub(r"\d+", "0", name.lower()) == re.sub(r"\d+", "0", other_name.lower())


def _resolve_image_folder(image_folder: str, table_folder: Path) -> Path:
    """Resolve `data.table.images` from the working directory, or else from the table's folder."""
    for candidate in (to_absolute(image_folder), table_folder / image_folder):
        if archives.is_dir(candidate):
            return candidate
    raise InputError(f"data.table.images: {image_folder} is not a folder, here or beside the table.")


def _is_named_like_images(folder: str) -> bool:
    return is_named_like_images(Path(folder).name)


def _is_not_named_like_masks(folder: str) -> bool:
    return not is_named_like_masks(Path(folder).name)
