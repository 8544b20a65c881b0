"""From a table's cells to files: paths from any system, in any letter case, and bare ids."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from finetune.data.readers.folders import has_image_suffix, is_folder, split_named, unsorted_entries
from finetune.errors import InputError

_USUAL_FOLDERS = re.compile(r"(jpeg)?(images?|imgs?|photos?|pictures?)", re.IGNORECASE)
_MOST_FOLDERS = 2000
_LONGEST_TAIL = 4

Folders = tuple[str, ...]


@dataclass(frozen=True)
class Place:
    """Where a column's files are: under any of `folders`, by their whole path or by its last `tail` parts.

    `found` maps sample cells to files. `rivals` are folders that hold other files under the same names.
    """

    folders: Folders
    found: dict[str, str]
    tail: int = 0
    rivals: Folders = ()

    @property
    def files(self) -> int:
        return len(set(self.found.values()))


class Locator:
    """Each folder is listed once, so that a million rows cost no million system calls."""

    def __init__(self, table: Path | None, images: str | None) -> None:
        self._table, beside = table, table.parent if table else Path.cwd()
        self._starts = [beside, Path.cwd()]
        if images is not None:
            given = Path(images).expanduser()
            self._starts = [each.absolute() for each in (given, beside / given) if each.is_dir()][:1]
            if not self._starts:
                raise InputError(f"data.table.images: {images} is not a folder, here or beside the table.")
        self._searches_around = images is None and table is not None
        self._listed: dict[Folders, tuple[dict[str, str | list[str]], dict[str, list[str]]]] = {}
        self._descended: dict[tuple[Folders, str], Folders] = {}

    @property
    def start(self) -> Path:
        return self._starts[0]

    def place_of(self, cells: Iterable[str]) -> Place:
        """The nearest place that holds these cells' files. Paths from another machine are tried by their last parts."""
        cells = sorted(set(filter(None, cells)))
        deepest = max((cell.replace("\\", "/").count("/") for cell in cells), default=0)
        for tail in (0, *range(min(deepest, _LONGEST_TAIL), 0, -1)):
            places = [place for folders in self._candidates() if (place := self._among(folders, cells, tail))]
            # Cutting paths short must not make two files one.
            places = [place for place in places if not tail or place.files == len(place.found)]
            if places:
                most = max(place.files for place in places)
                return next(place for place in places if 2 * place.files > most)
        return Place((), {})

    def find(self, cell: str, folders: Folders, tail: int = 0) -> list[str]:
        """The files that a cell may mean: one, if all is well."""
        path = cell.replace("\\", "/").removeprefix("file://")
        if tail:
            path = "/".join(path.split("/")[-tail:]).lstrip("/")
        above, slash, name = path.rpartition("/")
        if slash:
            if (folders, above) not in self._descended:
                self._descended[folders, above] = self._descend(folders, above + slash)
            folders = self._descended[folders, above]
        found = self._listing(folders)[0].get(_key(name), [])
        paths = [found] if isinstance(found, str) else sorted(found)
        if exact := [each for each in paths if each.endswith(os.sep + name)]:
            return exact
        return [each for each in paths if _plain(each).endswith(_plain(name))] if has_image_suffix(name) else paths

    def _candidates(self) -> Iterator[list[str]]:
        """Sets of folders, the nearest first."""
        yield from ([str(each)] for each in dict.fromkeys(self._starts))
        level = [str(self.start)]
        for _ in range(2):
            level = [path for folder in level for path in self._subfolders(folder)][:_MOST_FOLDERS]
            yield level
        if self._searches_around:
            above = str(self.start.parent)
            yield [above]
            yield [path for path in self._subfolders(above) if _USUAL_FOLDERS.fullmatch(Path(path).name)]

    def _among(self, folders: list[str], cells: list[str], tail: int) -> Place | None:
        found = {
            folder: files
            for folder in folders
            if (files := {cell: paths[0] for cell in cells if (paths := self.find(cell, (folder,), tail))})
        }
        if not found:
            return None
        merged = {cell: path for files in found.values() for cell, path in files.items()}
        if len(merged) == sum(map(len, found.values())):  # the files may be spread over folders, each in one
            return Place(tuple(folders if len(found) > 1 else found), merged, tail)
        if all(path == merged[cell] for files in found.values() for cell, path in files.items()):  # absolute paths
            return Place(tuple(found)[:1], merged, tail)
        rivals = sorted(found, key=lambda folder: -len(found[folder]))
        for fits in (self._is_named_like_the_table, _USUAL_FOLDERS.fullmatch):
            rivals = [folder for folder in rivals if fits(Path(folder).name)] or rivals
        return Place((rivals[0],), found[rivals[0]], tail, tuple(rivals[1:]))

    def _is_named_like_the_table(self, name: str) -> bool:
        stem = self._table.stem if self._table else ""
        return (split_named(name) or name.lower()) == (split_named(stem) or stem.lower())

    def _descend(self, folders: Folders, path: str) -> Folders:
        if path.startswith(("/", "~/")) or Path(path).is_absolute():
            return (str(Path(path).expanduser()),)
        for part in path.split("/"):
            if part == "..":
                folders = tuple(os.path.realpath(Path(folder, part)) for folder in folders)
            elif part not in ("", "."):
                exact = [str(Path(folder, part)) for folder in folders if os.path.isdir(Path(folder, part))]  # noqa: PTH112 (Path's own raises on a long cell)
                folders = tuple(exact or self._listing(folders)[1].get(_plain(part), ()))
        return folders

    def _subfolders(self, folder: str) -> list[str]:
        return sorted(path for paths in self._listing((folder,))[1].values() for path in paths)

    def _listing(self, folders: Folders) -> tuple[dict[str, str | list[str]], dict[str, list[str]]]:
        """The files by `_key`, and the folders by their plain name."""
        if folders not in self._listed:
            files: dict[str, str | list[str]] = {}
            inside: dict[str, list[str]] = {}
            for entry in (entry for folder in folders for entry in _entries_if_any(folder)):
                if is_folder(entry):
                    inside.setdefault(_plain(entry.name), []).append(entry.path)
                elif (other := files.setdefault(key := _key(entry.name), entry.path)) != entry.path:
                    files[key] = [*([other] if isinstance(other, str) else other), entry.path]
            self._listed[folders] = files, inside
        return self._listed[folders]


def _entries_if_any(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(ValueError):  # ours for a folder that is not there, and the system's for a name that cannot be one
        yield from unsorted_entries(folder)


def _plain(name: str) -> str:
    """Windows and macOS ignore letter case, and macOS changes the Unicode form."""
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).lower()


def _key(name: str) -> str:
    return _plain(name[: name.rfind(".")] if has_image_suffix(name) else name)
