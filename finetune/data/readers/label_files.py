"""Finds the label files in a download or an export, and assigns them to the splits.

Whether they or the class folders give the labels is decided in `label_precedence.py`.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from finetune.data.listing import Listing
from finetune.data.readers.base import NoImagesError, NoLabelsError, ReadRequest
from finetune.data.readers.filesystem import (
    is_folder,
    list_folder,
    list_subfolders,
    unwrap_single,
    walk_folders,
)
from finetune.data.readers.names import (
    find_split_word,
    is_named_like_labels,
    is_sample_submission,
    parse_split_name,
)
from finetune.data.readers.tables.formats import TABLE_SUFFIXES
from finetune.errors import InputError, join_names
from finetune.utils.console import note, warn

_SUFFIXES = (*TABLE_SUFFIXES, ".xml")
# Each of these labels only a part of a split, such as its own folder. So they are looked for at any depth, and joined.
_PARTIAL_FILE = re.compile(
    r"metadata\.(csv|jsonl|parquet)|_classes\.csv|_annotations\.coco\.json|.*\d(-[0-9a-f]{16})?\.parquet"
)
_SHARD_NUMBER = re.compile(r"\d+-of-\d+")  # as the Hub writes it after a split's name
_LABEL_WORDS = re.compile(r"label|annot|attr|ground.?truth|instances|export|^project-\d|^result$|^default$|^list$")
_LOG_WORDS = re.compile(r"[ _-](history|logs?|metrics|results|predictions)$")  # as in training_history.csv
# With more files of one kind than this, they describe an image each, and are not looked at.
_MAX_FILES_OF_A_KIND = 20


class LabelFiles:
    """The files in a folder that may label its images. The object is falsy if there are none.

    Attributes:
        by_split: The files for train, val and test. Files with no split's name are for train, if none is named so.
    """

    def __init__(self, folder: Path, request: ReadRequest) -> None:
        self.folder = folder
        self.request = request
        self._read_results: dict[Path, Listing | InputError] = {}
        self._found = list(dict.fromkeys([*_find_nearby_files(folder), *_find_partial_files(folder)]))
        self.by_split = self._assign_splits()

    def __bool__(self) -> bool:
        return "train" in self.by_split

    def find_held_out_files(self, class_folders: list[Path], besides: Collection[str]) -> dict[str, str]:
        """Return the files that label val or test with the names of the training data's class folders.

        No file is returned for the splits in `besides`.
        """
        classes = {path.name for path in class_folders}
        found = {}
        for path in self._found:
            split = self.find_split(path)
            if split not in ("val", "test") or split in besides:
                continue
            result = self.try_read(path)
            if not isinstance(result, Listing):
                continue
            file_classes = set(result.class_counts)
            # A competition's test table may have one made-up label in every row.
            if len(file_classes) > 1 and file_classes <= classes:
                found[split] = os.fspath(path)
        return found

    def find_splits(self) -> dict[str, str | list[str]]:
        """Return the file, or the files, of every split, and say which others are not used."""
        splits: dict[str, str | list[str]] = {}
        train_first = sorted(self.by_split, key=lambda split: split != "train")
        for split in train_first:
            files = self.by_split[split]
            self._check_belong_together(files, split)
            if split == "test" and self._is_competition_table(files[0]):
                note(f"{files[0]} is not used. If it has labels, give it as data.test.")
                continue
            splits[split] = unwrap_single([os.fspath(path) for path in files])
        self._report_unused_files(missing_splits={"val", "test"} - splits.keys())
        return splits

    def _report_unused_files(self, missing_splits: set[str]) -> None:
        """Name the files that no split uses, and warn of one that lists the images of a missing split."""
        used = {path for files in self.by_split.values() for path in files}
        unused = [path for path in self._found if path not in used]
        if unused:
            note(f"In {self.folder}, these files are not used: {self.quote(unused)}.")
        for path in unused:
            if self.find_split(path) in missing_splits and isinstance(self.try_read(path), NoLabelsError):
                warn(f"{path} lists held-out images without labels, so it is not used. Keep those out of the labels.")

    # ---- Which file is for which split

    def _assign_splits(self) -> dict[str, list[Path]]:
        """Choose the files of each split, and leave out a split that has none."""
        by_split: dict[str | None, list[Path]] = defaultdict(list)
        for path in self._found:
            by_split[self.find_split(path)].append(path)
        unnamed = by_split.pop(None, [])
        chosen = {split: self._choose_files(files) for split, files in by_split.items() if split}
        if not chosen.get("train"):
            chosen["train"] = self._choose_files(unnamed)
        chosen = {split: files for split, files in chosen.items() if files}
        if len(chosen) == 1:
            # The only file is what the folder was given for, whatever its name.
            chosen = {"train": next(iter(chosen.values()))}
        return chosen

    def find_split(self, path: Path) -> str | None:
        """Return the split that a file's name gives, or else the innermost of its folders that gives one."""
        folder_names = path.relative_to(self.folder).parts[:-1]
        splits = [find_split_word(path.stem), *map(parse_split_name, reversed(folder_names))]
        return next(filter(None, splits), None)

    def _choose_files(self, files: list[Path]) -> list[Path]:
        """Choose among the candidates for one split. More than one remains if they are parts, or it is not clear."""
        parts = [path for path in files if is_partial(path)]
        if len(parts) > 1:
            alternatives = [path for path in files if name_states_labels(path) and self.lists_images(path)]
            return list(dict.fromkeys(parts + alternatives))
        named_as_split = [path for path in files if parse_split_name(path.stem)]
        for candidates in (named_as_split, files):
            is_sole_table = len(self._found) == 1 and candidates and candidates[0].suffix.lower() in (".csv", ".xlsx")
            if is_sole_table:
                return candidates  # If it cannot be read, the user will want to know why.
            usable = [path for path in candidates if self.lists_images(path)]
            readable = [path for path in usable if isinstance(self.try_read(path), Listing)]
            if len(readable) == 1 and name_states_labels(readable[0]):
                return readable
            if usable:
                return usable
        return [path for path in named_as_split if path.suffix.lower() != ".txt"]

    def _check_belong_together(self, files: list[Path], split: str) -> None:
        """Refuse several files for one split, unless they are its parts."""
        are_parts = all(map(is_partial, files)) and _count_series(files) <= 1
        if len(files) > 1 and not are_parts:
            raise InputError(
                f"{self.request.key}: in {self.folder}, each of {self.quote(files)} could be the {split} data.\n"
                f"Give one of them as data.{split}, or a list of those to join."
            )

    def _is_competition_table(self, path: Path) -> bool:
        """Return whether this may be a competition's test table, such as a test.csv beside a train.csv.

        That often has no labels, and its other columns could pass for them.
        """
        is_table = path.suffix.lower() not in (".txt", ".json", ".xml")
        return is_table and path.parent == self.folder and not is_partial(path)

    # ---- What the files say

    def try_read(self, path: Path) -> Listing | InputError:
        """Read a file once, without printing anything, and return its listing or the error that it gave."""
        if path not in self._read_results:
            try:
                self._read_results[path] = self.request.try_read(os.fspath(path))
            except InputError as error:
                self._read_results[path] = error
        return self._read_results[path]

    def lists_images(self, path: Path) -> bool:
        """Return whether a file names images, even if it cannot be read for some other reason."""
        return not isinstance(self.try_read(path), NoImagesError)

    def quote(self, files: list[Path]) -> str:
        """Name files for a message, by their paths inside the folder."""
        return join_names(path.relative_to(self.folder) for path in files)


def may_be_label_file(name: str) -> bool:
    """Return whether a file may be a label file. A text file is more often a README, unless its name says so."""
    stem, suffix = os.path.splitext(name.lower())  # noqa: PTH122 (this runs for every image)
    is_excel_lock_file = stem.startswith("~$")
    if suffix not in _SUFFIXES or is_sample_submission(stem) or is_excel_lock_file:
        return False
    return suffix != ".txt" or name_suggests_labels(name)


def is_named_like_label_file(name: str) -> bool:
    """Return whether a file has the suffix of a label file, and a name that suggests one."""
    return may_be_label_file(name) and name_suggests_labels(name)


def name_suggests_labels(name: str) -> bool:
    """Return whether a file's name hints at labels: it has a split's name, or a word such as annotations or export."""
    stem = name.rpartition(".")[0]
    if _LOG_WORDS.search(stem.lower()):
        return False
    return bool(_PARTIAL_FILE.fullmatch(name) or find_split_word(stem) or _LABEL_WORDS.search(stem.lower()))


def name_states_labels(path: Path) -> bool:
    """Return whether a file's name says outright that it holds labels, as labels.csv and ground_truth.csv do."""
    return bool(re.search(r"label|ground.?truth", path.stem.lower()))


def is_partial(path: Path) -> bool:
    """Return whether a file is of a kind that may label only a part of a split, such as its own folder."""
    return bool(_PARTIAL_FILE.fullmatch(path.name))


def _count_series(files: list[Path]) -> int:
    """Count the series of numbered Parquet files. The metadata files of different folders belong to none.

    On the Hub, Parquet files in different folders are versions of the data, and those of different names are splits.
    """
    series = set()
    for path in files:
        if not path.name.startswith(("metadata", "_")):
            number = _SHARD_NUMBER.search(path.name)
            prefix = path.name[: number.start()] if number else ""
            series.add((path.parent, prefix))
    return len(series)


def _find_nearby_files(folder: Path) -> Iterator[Path]:
    """Yield the possible label files in a folder, and in those of its subfolders that are named for them."""
    label_folders = [path for path in list_subfolders(folder) if is_named_like_labels(path.name)]
    for parent in (folder, *label_folders):
        files = []
        for entry in list_folder(parent):
            if may_be_label_file(entry.name) and not is_folder(entry):
                files.append(Path(entry.path))
        counts = Counter(path.suffix for path in files)
        for path in files:
            if counts[path.suffix] <= _MAX_FILES_OF_A_KIND or parse_split_name(path.stem):
                yield path


def _find_partial_files(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth that may label a part of a split, and the Parquet files named for a split."""
    for entry in walk_folders(folder):
        name = entry.name
        if _PARTIAL_FILE.fullmatch(name) or (name.endswith(".parquet") and find_split_word(name)):
            yield Path(entry.path)
