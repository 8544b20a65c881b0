"""Finds the label files in a download or an export, and decides whether they or the folders give the classes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from finetune.data.listing import Listing
from finetune.data.readers.base import NoImagesError, ReadRequest
from finetune.data.readers.filesystem import is_folder, list_folder, list_subfolders, walk_folders
from finetune.data.readers.names import find_split_word, is_named_like_labels, is_sample_submission, parse_split_name
from finetune.data.readers.tables.formats import TABLE_SUFFIXES
from finetune.errors import InputError, join_names
from finetune.utils.console import note, warn

_SUFFIXES = (*TABLE_SUFFIXES, ".xml")
# Each of these labels only a part of a split, such as its own folder. So they are looked for at any depth, and joined.
_PARTIAL_FILE = re.compile(r"metadata\.(csv|jsonl|parquet)|_classes\.csv|_annotations\.coco\.json|.*\d+\.parquet")
_LABEL_WORDS = re.compile(r"label|annot|ground.?truth|instances|export|^project-\d|^result$|^default$|^list$")
# With more files of one kind than this, they describe an image each, and are not looked at.
_MAX_FILES_OF_A_KIND = 20


class LabelFiles:
    """The files in a folder that may label its images. It is false if there are none.

    Attributes:
        by_split: The files for train, val and test. If no file is named for training, those with no split's name are.
    """

    def __init__(self, folder: Path, request: ReadRequest) -> None:
        self.folder = folder
        self.request = request
        self._trials: dict[Path, Listing | InputError] = {}
        self._found = list(dict.fromkeys([*_find_nearby_files(folder), *_find_partial_files(folder)]))
        self.by_split = self._assign_splits()

    def __bool__(self) -> bool:
        return "train" in self.by_split

    @staticmethod
    def may_be_one(name: str) -> bool:
        """Return whether a file may be a label file. A text file is more often a README, unless its name says so."""
        stem, suffix = os.path.splitext(name.lower())  # noqa: PTH122 (this runs for every image)
        if suffix not in _SUFFIXES or is_sample_submission(stem) or stem.startswith("~$"):
            return False
        return suffix != ".txt" or _has_telling_name(name)

    @classmethod
    def is_named_like_one(cls, name: str) -> bool:
        """Return whether a file's name says that it holds labels."""
        return cls.may_be_one(name) and _has_telling_name(name)

    def overrule(self, class_folders: list[Path]) -> bool:
        """Decide whether the files give the labels, and not these folders. Raise an error if both are plausible."""
        files = self.by_split["train"]
        if self.request.settings.format != "auto":
            return True
        is_only_table = len(files) == 1 and files[0].parent == self.folder and self._has_at_most_one_subfolder()
        if not class_folders:
            return is_only_table or self._names_images(files[0]) or not self._has_subfolders()
        if is_only_table and parse_split_name(files[0].stem) and files[0].suffix.lower() != ".txt":
            return self._names_images(files[0])
        return self._contradict(files, class_folders)

    def find_splits(self) -> dict[str, str | list[str]]:
        """Return the file, or the files, of every split, and say which others are not used."""
        splits: dict[str, str | list[str]] = {}
        for split, files in self.by_split.items():
            self._check_belong_together(files, split)
            if split == "test" and self._is_competition_table(files[0]):
                note(f"{files[0]} is not used. If it has labels, give it as data.test.")
                continue
            paths = [os.fspath(path) for path in files]
            splits[split] = paths[0] if len(paths) == 1 else paths
        used = {path for files in self.by_split.values() for path in files}
        unused = [path for path in self._found if path not in used]
        if unused:
            note(f"In {self.folder}, these files are not used: {self._quote(unused)}.")
        return splits

    # ---- Which file is for which split

    def _assign_splits(self) -> dict[str, list[Path]]:
        by_split: dict[str | None, list[Path]] = defaultdict(list)
        for path in self._found:
            by_split[self._find_split(path)].append(path)
        unnamed = by_split.pop(None, [])
        chosen = {split: self._narrow_down(files) for split, files in by_split.items() if split}
        if not chosen.get("train"):
            chosen["train"] = self._narrow_down(unnamed)
        chosen = {split: files for split, files in chosen.items() if files}
        if len(chosen) == 1:
            # The only file is what the folder was given for, whatever its name.
            return {"train": next(iter(chosen.values()))}
        return chosen

    def _find_split(self, path: Path) -> str | None:
        """Return the split that a file's name gives, or else the innermost of its folders that gives one."""
        folder_names = path.relative_to(self.folder).parts[:-1]
        splits = [find_split_word(path.stem), *map(parse_split_name, reversed(folder_names))]
        return next(filter(None, splits), None)

    def _narrow_down(self, files: list[Path]) -> list[Path]:
        """Choose among the candidates for one split. More than one remains if they are parts, or it is not clear."""
        parts = [path for path in files if _is_partial(path)]
        if len(parts) > 1:
            return parts
        plainly_named = [path for path in files if parse_split_name(path.stem)]
        for candidates in (plainly_named, files):
            is_sole_table = len(self._found) == 1 and candidates and candidates[0].suffix.lower() in (".csv", ".xlsx")
            if is_sole_table:
                return candidates  # If it cannot be read, the user will want to know why.
            usable = [path for path in candidates if self._names_images(path)]
            if usable:
                return usable
        return [path for path in plainly_named if path.suffix.lower() != ".txt"]

    def _check_belong_together(self, files: list[Path], split: str) -> None:
        """Refuse several files for one split, unless they are its parts."""
        are_parts = all(map(_is_partial, files))
        # On the Hub, Parquet files in different folders are different versions of the data.
        parquet_folders = {path.parent for path in files if not path.name.startswith(("metadata", "_"))}
        if len(files) > 1 and (not are_parts or len(parquet_folders) > 1):
            raise InputError(
                f"{self.request.key}: in {self.folder}, each of {self._quote(files)} could be the {split} data.\n"
                f"Give one of them as data.{split}, or a list of those to join."
            )

    def _is_competition_table(self, path: Path) -> bool:
        """A test.csv beside a train.csv has no labels as often as not, and its other columns could pass for them."""
        is_table = path.suffix.lower() not in (".txt", ".json", ".xml")
        return is_table and path.parent == self.folder and not _is_partial(path)

    # ---- What the files say

    def _try(self, path: Path) -> Listing | InputError:
        if path not in self._trials:
            try:
                self._trials[path] = self.request.try_read(os.fspath(path))
            except InputError as error:
                self._trials[path] = error
        return self._trials[path]

    def _names_images(self, path: Path) -> bool:
        return not isinstance(self._try(path), NoImagesError)

    def _contradict(self, files: list[Path], class_folders: list[Path]) -> bool:
        """Return whether the files label the images differently from the folders that they are in."""
        listings = []
        for path in files:
            result = self._try(path)
            if isinstance(result, NoImagesError):
                continue
            claims_labels = _has_telling_name(path.name) and not path.name.startswith("metadata")
            if isinstance(result, InputError):
                if claims_labels:
                    raise InputError(f"{result}\nTo take the folders as classes instead, set data.format: folders.")
            elif claims_labels or result.has_named_labels:
                listings.append(result)
                continue
            note(f"The folders are the classes, and {path} is not used. To use it, give it as {self.request.key}.")

        example = _find_contradiction(listings, class_folders)
        if example is None:
            if listings:
                note(f"The folders are the classes. {self._quote(files)} agrees with them, and is not used.")
            return False
        # These names are a convention of the tools that write them, so there is no doubt about what they are for.
        if all(_is_partial(path) or parse_split_name(path.stem) for path in files):
            warn(
                f"The labels are taken from {self._quote(files)}, which differ from the folders: {example}. "
                "To take the folders as classes, set data.format: folders."
            )
            return True
        folder_names = join_names(path.name for path in class_folders)
        raise InputError(
            f"{self.request.key}: in {self.folder}, the classes could be the folders {folder_names}, or the labels in "
            f"{self._quote(files)}, and these differ: {example}.\n"
            f"Give the file as {self.request.key}, or set data.format: folders."
        )

    def _has_subfolders(self) -> bool:
        return bool(list_subfolders(self.folder))

    def _has_at_most_one_subfolder(self) -> bool:
        """Return whether the folder is only a table and its images, with no splits that hold class folders."""
        subfolders = list_subfolders(self.folder)
        splits = [path for path in subfolders if parse_split_name(path.name)]
        return len(subfolders) - len(splits) <= 1 and not any(map(list_subfolders, splits))

    def _quote(self, files: list[Path]) -> str:
        return join_names(path.relative_to(self.folder) for path in files)


def _is_partial(path: Path) -> bool:
    return bool(_PARTIAL_FILE.fullmatch(path.name))


def _has_telling_name(name: str) -> bool:
    stem = name.rpartition(".")[0]
    return bool(_PARTIAL_FILE.fullmatch(name) or find_split_word(stem) or _LABEL_WORDS.search(stem.lower()))


def _find_nearby_files(folder: Path) -> Iterator[Path]:
    """Yield the possible label files in a folder, and in those of its subfolders that are named for them."""
    label_folders = [path for path in list_subfolders(folder) if is_named_like_labels(path.name)]
    for place in (folder, *label_folders):
        files = []
        for entry in list_folder(place):
            if LabelFiles.may_be_one(entry.name) and not is_folder(entry):
                files.append(Path(entry.path))
        counts = Counter(path.suffix for path in files)
        for path in files:
            if counts[path.suffix] <= _MAX_FILES_OF_A_KIND or parse_split_name(path.stem):
                yield path


def _find_partial_files(folder: Path) -> Iterator[Path]:
    for entry in walk_folders(folder):
        name = entry.name
        if _PARTIAL_FILE.fullmatch(name) or (name.endswith(".parquet") and find_split_word(name)):
            yield Path(entry.path)


def _find_contradiction(listings: list[Listing], class_folders: list[Path]) -> str | None:
    """Describe a difference between the labels and the folders. Return None if they divide the images alike."""
    prefix = os.fspath(class_folders[0].parent) + os.sep
    label_by_folder: dict[str, object] = {}
    folder_by_label: dict[object, str] = {}
    for listing in listings:
        for image, label in zip(listing.images, listing.labels, strict=True):
            if not isinstance(image, str) or not image.startswith(prefix):
                continue
            folder = image.removeprefix(prefix).partition(os.sep)[0]
            other_label = label_by_folder.setdefault(folder, label)
            if other_label != label:
                return f"{folder} has images labelled {other_label!r} and {label!r}"
            other_folder = folder_by_label.setdefault(label, folder)
            if other_folder != folder:
                return f"{label!r} is the label of images in {other_folder} and in {folder}"
    return None
