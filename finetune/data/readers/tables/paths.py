"""Searches for the folders that hold a table's images, and checks that they are the ones that were meant."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from finetune.data import archives
from finetune.data.readers.base import NoImagesError
from finetune.data.readers.filesystem import explain_other_files, has_image_suffix, to_absolute
from finetune.data.readers.names import (
    find_split_word,
    is_named_like_images,
    is_named_like_labels,
    is_named_like_masks,
    parse_split_name,
)
from finetune.data.readers.tables.file_lookup import FileLookup, Folders
from finetune.errors import InputError, join_names
from finetune.utils.console import warn

# The settings of every reader whose source is a text file that names images.
NAMED_FILE_SETTINGS = ("table.images", "table.encoding")

_FOREIGN_PATH = re.compile(r"[/~]|[a-zA-Z]:/|\w+://")  # an absolute path or a URL
_SEARCH_DEPTH = 2
_MAX_FOLDERS_PER_LEVEL = 2000
_MAX_KEPT_PARTS = 4
_SAMPLED_NAMES = 400


@dataclass(frozen=True)
class ImageLocation:
    """Where the files are that one column names.

    Attributes:
        folders: The folders that the cells are relative to. A file may be under any of them.
        matches: The file of every sampled cell that has one.
        kept_parts: How many parts at the end of a cell's path are used. 0 means the whole path.
        alternatives: Other folders that hold different files of the same names, which make the location ambiguous.
        same_named_file: Another file, further away, that one of the cells could also mean.
    """

    folders: Folders
    matches: dict[str, str]
    kept_parts: int = 0
    alternatives: Folders = ()
    same_named_file: str | None = None

    @property
    def file_count(self) -> int:
        """The number of distinct files that the sampled cells name."""
        return len(set(self.matches.values()))


class PathResolver(FileLookup):
    """Finds the files that cells name, when it is not known which folder the cells are relative to.

    `locate` searches for the folder with a sample of the cells, and `confirm` checks the result. The inherited
    `resolve` then finds the file of each cell.

    Args:
        table_path: The table's file, or None for a DataFrame.
        image_folder: The `data.table.images` setting. Without it, the search starts beside the table and in the
            working directory.
    """

    def __init__(self, table_path: Path | None, image_folder: str | None) -> None:
        super().__init__()
        table_folder = table_path.parent if table_path else Path.cwd()
        if image_folder is None:
            self._roots = [table_folder, Path.cwd()]
        else:
            self._roots = [_resolve_image_folder(image_folder, table_folder)]
        self._table_stem = table_path.stem if table_path else ""
        self._has_image_folder = image_folder is not None
        self._searches_parent = image_folder is None and table_path is not None
        self._locations: dict[tuple[str, ...], ImageLocation] = {}

    @property
    def root(self) -> Path:
        """The folder in which the search starts."""
        return self._roots[0]

    def locate(self, cells: Iterable[str]) -> ImageLocation:
        """Find the nearest location that holds the files of these cells. It has no matches if there is none.

        If the whole paths are not found, as when they come from another machine, ever fewer of their last parts are
        tried.
        """
        distinct = tuple(sorted(set(cells) - {""}))
        if distinct not in self._locations:
            self._locations[distinct] = self._search(list(distinct))
        return self._locations[distinct]

    def confirm(self, location: ImageLocation) -> str:
        """Refuse or warn of a location that may hold the wrong images. Return a phrase that says where it is."""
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

    def suggest_fix(self) -> str:
        """Say what to do when no file has been found."""
        root = os.fspath(self.root)
        for paths in self._iterate_non_images():
            explanation = explain_other_files(path for path in paths if path.startswith(root))
            if explanation:
                return explanation
        return "Set data.table.images to the folder that they are in."

    def _check_dropped_folders(self, location: ImageLocation) -> None:
        """Refuse or warn of shortened paths that were found in a folder of another name than the one they give."""
        if not location.kept_parts:
            return
        warning = None
        for cell, file in location.matches.items():
            path = self.to_path(cell)
            dropped_parts = path.split("/")[: -location.kept_parts]
            if not any(dropped_parts):
                continue
            written_name = dropped_parts[-1]
            found_folder = Path(file).parents[location.kept_parts - 1]
            if self.normalize_name(written_name) == self.normalize_name(found_folder.name):
                continue
            if not self._may_have_moved(path, written_name, found_folder):
                raise InputError(
                    f"it names {cell}, but there is no folder {written_name} here. {found_folder} has a file of that "
                    "name, which may be another image.\nIf it is the same one, set data.table.images to that folder."
                )
            # A data set's top folder is often renamed, and the subfolders that still match show that it is the same.
            is_renamed_root = found_folder in self._roots and location.kept_parts > 1
            if not is_renamed_root:
                warning = f"There is no {cell}, so {file} is used, and likewise for the other rows."
        if warning:
            warn(f"{warning} If those are other images, set data.table.images.")

    def _may_have_moved(self, path: str, written_name: str, found_folder: Path) -> bool:
        """Return whether `found_folder` may be the folder that `path` calls `written_name`, after a move."""
        if _are_siblings(written_name, found_folder.name):
            return False
        if found_folder in self._roots or _FOREIGN_PATH.match(path):
            return True
        return is_named_like_images(written_name) or is_named_like_images(found_folder.name)

    def _warn_of_doubtful_folders(self, location: ImageLocation) -> None:
        """Warn if names without a folder were found among masks, in two places, or in another split's folder."""
        if self._cells_name_folders(location):
            return
        advice = "If those are not the images, set data.table.images."
        folders = sorted({Path(file).parent for file in location.matches.values()})
        if self._holds_masks(location):
            warn(f"The names match files in {folders[0]}, which may be masks. {advice}")
        elif location.same_named_file:
            other_file = location.same_named_file
            warn(f"The names match files in {folders[0]}, which are used, and also {other_file}. {advice}")
        own_split = find_split_word(self._table_stem)
        for folder in folders:
            # Validation images often lie in the training folder, so only a mix-up with test is worth a warning.
            splits = {own_split, parse_split_name(folder.name)}
            if splits in ({"train", "test"}, {"val", "test"}):
                warn(f"The {own_split} data has names that match files in {folder}. {advice}")

    def _search(self, cells: list[str]) -> ImageLocation:
        """Try the whole paths, and then ever shorter ends of them, until some location holds their files."""
        depths = [self.to_path(cell).count("/") for cell in cells]
        most_kept_parts = min(max(depths, default=0), _MAX_KEPT_PARTS)
        shortened = range(most_kept_parts, 0, -1)
        for kept_parts in (0, *shortened):
            locations = self._find_locations(cells, kept_parts)
            if locations:
                return self._choose_location(locations)
        return ImageLocation(folders=(), matches={})

    def _choose_location(self, locations: list[ImageLocation]) -> ImageLocation:
        """Choose the nearest location that holds most of the files, avoiding masks and other splits if possible."""
        most_files = max(location.file_count for location in locations)
        plausible = [location for location in locations if 2 * location.file_count > most_files]
        for is_unlikely in (self._holds_masks, self._is_in_another_split):
            likely = [location for location in plausible if not is_unlikely(location)]
            plausible = likely or plausible
        return replace(plausible[0], same_named_file=_find_same_named_file(plausible))

    def _cells_name_folders(self, location: ImageLocation) -> bool:
        """Return whether any of the matched cells has a folder in its path."""
        return any("/" in self.to_path(cell) for cell in location.matches)

    def _is_root(self, location: ImageLocation) -> bool:
        """Return whether a location is the folder in which the search starts."""
        return location.folders == (os.fspath(self.root),)

    def _holds_masks(self, location: ImageLocation) -> bool:
        """Return whether the search led to folders that are named for masks, and the cells did not ask for them."""
        has_file_names = any(has_image_suffix(cell) for cell in location.matches)
        if has_file_names and self._is_root(location):
            return False
        if self._cells_name_folders(location):
            return False
        return all(is_named_like_masks(Path(file).parent.name) for file in location.matches.values())

    def _is_in_another_split(self, location: ImageLocation) -> bool:
        """Return whether the files all lie in the folder of a split that the table is not named for."""
        own_split = find_split_word(self._table_stem) or "train"
        for file in location.matches.values():
            relative_path = file.removeprefix(f"{self.root}{os.sep}")
            top_folder, _, _ = relative_path.partition(os.sep)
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
            if len(locations) == 1 and self._is_root(location) and _is_complete(location, cells):
                break
        return locations

    def _iterate_search_folders(self) -> Iterator[list[str]]:
        """Yield the sets of folders that the images may be in, nearest first."""
        for root in dict.fromkeys(self._roots):
            yield [str(root)]

        level = [str(self.root)]
        for _ in range(_SEARCH_DEPTH):
            level = self._list_next_level(level)
            yield level

        if not self._searches_parent:
            return
        parent = str(self.root.parent)
        yield [parent]
        siblings = self._list_subfolders(parent)
        if is_named_like_labels(self.root.name):
            # This is the layout of a download, whose images may be in any of its other folders.
            other_folders = [folder for folder in siblings if folder != os.fspath(self.root)]
            yield other_folders
            yield self._list_next_level(other_folders)
        else:
            yield [folder for folder in siblings if _is_image_folder(folder)]

    def _list_next_level(self, folders: list[str]) -> list[str]:
        """Return the subfolders of all these folders, up to the limit for one level of the search."""
        subfolders = []
        for folder in folders:
            subfolders += self._list_subfolders(folder)
        return subfolders[:_MAX_FOLDERS_PER_LEVEL]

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
        """Keep the folders whose names make them the likeliest to hold the images, with the most matches first."""
        folders = sorted(matches_by_folder, key=lambda folder: -len(matches_by_folder[folder]))
        for is_preferred in (_is_not_mask_folder, self._is_named_like_table, _is_image_folder):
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


class ResolvedNames(NamedTuple):
    """The files that every name may mean, and a phrase that says where they were found."""

    paths: list[list[str]]
    description: str


def resolve_names(names: list[str], label_file: Path, image_folder: str | None) -> ResolvedNames:
    """Find the images that a label file names, in a format that needs no search for the column of paths."""
    if not names:
        raise NoImagesError("it names no images.")
    resolver = PathResolver(label_file, image_folder)
    step = len(names) // _SAMPLED_NAMES + 1
    location = resolver.locate(names[::step])
    if not location.matches:
        raise NoImagesError(
            f"it names {names[0][:200]!r}, which is not in or near {resolver.root}.\n{resolver.suggest_fix()}"
        )
    description = resolver.confirm(location)
    paths = [resolver.resolve(name, location.folders, location.kept_parts) for name in names]
    return ResolvedNames(paths, description)


def _is_complete(location: ImageLocation, cells: list[str]) -> bool:
    """Return whether the cells are file names, and have all been found, so that there is no need to look further."""
    file_names = [cell for cell in cells if has_image_suffix(cell)]
    return 2 * len(file_names) > len(cells) and all(name in location.matches for name in file_names)


def _find_same_named_file(locations: list[ImageLocation]) -> str | None:
    """Return a file in a later location whose cell names a different file in the first location."""
    chosen, *others = locations
    for other in others:
        for cell, file in other.matches.items():
            chosen_file = chosen.matches.get(cell, file)
            if os.path.realpath(chosen_file) != os.path.realpath(file):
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
    raise InputError(
        f"data.table.images: {image_folder} is not a folder, here or beside the table. "
        "Set it to the folder that the table's paths start from."
    )


def _is_image_folder(folder: str) -> bool:
    """Return whether a path ends in a name such as `images`."""
    return is_named_like_images(Path(folder).name)


def _is_not_mask_folder(folder: str) -> bool:
    """Return whether a path does not end in a name such as `masks`."""
    return not is_named_like_masks(Path(folder).name)
