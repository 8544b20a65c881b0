"""Finds the label files in a download or an export, and decides whether they or the folders give the classes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from finetune.data.listing import Listing
from finetune.data.readers.base import NoImagesError, NoLabelsError, ReadRequest
from finetune.data.readers.filesystem import (
    files_under,
    has_image_suffix,
    is_folder,
    list_folder,
    list_subfolders,
    walk_folders,
)
from finetune.data.readers.names import (
    find_split_names,
    find_split_word,
    is_named_like_labels,
    is_sample_submission,
    parse_split_name,
)
from finetune.data.readers.tables.formats import TABLE_SUFFIXES
from finetune.data.readers.text import read_head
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

    def overrule(self, class_folders: list[Path], has_split_folders: bool) -> bool:
        """Decide whether the files give the labels, and not these folders. Raise an error if both are plausible."""
        files = self.by_split["train"]
        if self.request.settings.format != "auto":
            return True
        if self._labels_only_test_images(files[0]):
            note(f"{files[0]} names only test images, so it is not the training data.")
            return False
        is_only_table = len(files) == 1 and files[0].parent == self.folder and self._has_at_most_one_subfolder()
        if not class_folders:
            return is_only_table or self._names_images(files[0]) or not self._has_subfolders()
        if is_only_table and parse_split_name(files[0].stem) and files[0].suffix.lower() != ".txt":
            return self._names_images(files[0])
        listings = self._read_labelled(files, len(class_folders))
        if not listings:
            return False
        example = _find_contradiction(listings, class_folders)
        if example:
            self._settle_contradiction(listings, class_folders, example)
            return True
        if not has_split_folders and self._holds_out_images(listings):
            return True  # The folders alone would have the held-out images trained on.
        if self._find_split(files[0]) in ("train", None):
            note(f"The folders are the classes. They agree with {self._quote(files)}, which is not used.")
        return False

    def find_held_out_files(self, class_folders: list[Path], besides: Collection[str]) -> dict[str, str]:
        """Return the files that label val or test with the names of the training data's class folders."""
        classes = {path.name for path in class_folders}
        found = {}
        for path in self._found:
            split = self._find_split(path)
            if split in ("val", "test") and split not in besides:
                result = self._try(path)
                # A competition's test table may have one made-up label in every row.
                if isinstance(result, Listing) and len(result.class_counts) > 1 and classes >= set(result.class_counts):
                    found[split] = os.fspath(path)
        return found

    def find_splits(self) -> dict[str, str | list[str]]:
        """Return the file, or the files, of every split, and say which others are not used."""
        splits: dict[str, str | list[str]] = {}
        for split, files in sorted(self.by_split.items(), key=lambda item: item[0] != "train"):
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
        for path in unused:
            if self._find_split(path) in {"val", "test"} - splits.keys() and isinstance(self._try(path), NoLabelsError):
                warn(f"{path} lists held-out images without labels, so it is not used. Keep those out of the labels.")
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
            chosen = {"train": next(iter(chosen.values()))}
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
            rivals = [path for path in files if _is_named_for_labels(path) and self._names_images(path)]
            return list(dict.fromkeys(parts + rivals))
        plainly_named = [path for path in files if parse_split_name(path.stem)]
        for candidates in (plainly_named, files):
            is_sole_table = len(self._found) == 1 and candidates and candidates[0].suffix.lower() in (".csv", ".xlsx")
            if is_sole_table:
                return candidates  # If it cannot be read, the user will want to know why.
            usable = [path for path in candidates if self._names_images(path)]
            readable = [path for path in usable if isinstance(self._try(path), Listing)]
            if len(readable) == 1 and _is_named_for_labels(readable[0]):
                return readable
            if usable:
                return usable
        return [path for path in plainly_named if path.suffix.lower() != ".txt"]

    def _check_belong_together(self, files: list[Path], split: str) -> None:
        """Refuse several files for one split, unless they are its parts."""
        are_parts = all(map(_is_partial, files))
        # On the Hub, Parquet files in different folders are versions of the data, and those of different names splits.
        series = set()
        for path in files:
            if not path.name.startswith(("metadata", "_")):
                number = _SHARD_NUMBER.search(path.name)
                series.add((path.parent, path.name[: number.start()] if number else ""))
        if len(files) > 1 and (not are_parts or len(series) > 1):
            raise InputError(
                f"{self.request.key}: in {self.folder}, each of {self._quote(files)} could be the {split} data.\n"
                f"Give one of them as data.{split}, or a list of those to join."
            )

    def _is_competition_table(self, path: Path) -> bool:
        """Tell whether this may be a competition's test table, such as a test.csv beside a train.csv.

        That often has no labels, and its other columns could pass for them.
        """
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

    def _labels_only_test_images(self, path: Path) -> bool:
        """Return whether a file names only images in a test folder that has a train folder beside it."""
        split_by_name = find_split_names(subfolder.name for subfolder in list_subfolders(self.folder))
        if not {"train", "test"} <= set(split_by_name.values()) or self._find_split(path) == "train":
            return False
        result = self._try(path)
        prefixes = tuple(f"{self.folder / name}{os.sep}" for name, split in split_by_name.items() if split == "test")
        return isinstance(result, Listing) and all(str(image).startswith(prefixes) for image in result.images)

    def _read_labelled(self, files: list[Path], class_count: int) -> list[Listing]:
        """Return the listings of those files that are meant as labels, and say that the others are not used."""
        listings = []
        for path in files:
            result = self._try(path)
            if isinstance(result, NoImagesError) or _is_class_table(path, class_count):
                continue
            claims_labels = _has_telling_name(path.name) and not path.name.startswith("metadata")
            unused = f"The folders are the classes, and {path} is not used. To use it, give it as {self.request.key}."
            if isinstance(result, Listing):
                if claims_labels or result.has_named_labels:
                    listings.append(result)
                    continue
            elif _is_named_for_labels(path) or (claims_labels and _is_conventional(path)):
                raise InputError(f"{result}\nTo take the folders as classes instead, set data.format: folders.")
            elif claims_labels:
                warn(unused)
                continue
            if not parse_split_name(path.relative_to(self.folder).parts[0]):  # A split's folder is read in its turn.
                note(unused)
        return listings

    def _settle_contradiction(self, listings: list[Listing], class_folders: list[Path], example: str) -> None:
        """Raise an error, unless the files' names and content leave no doubt that they are the labels."""
        files = self.by_split["train"]
        named_count = sum(len(listing.images) for listing in listings)
        image_count = sum(has_image_suffix(path) for folder in class_folders for path in files_under(folder))
        are_meant_as_labels = all(listing.has_named_labels for listing in listings) or all(map(_is_partial, files))
        if not (all(map(_is_conventional, files)) and are_meant_as_labels and 2 * named_count > image_count):
            folder_names = join_names(path.name for path in class_folders)
            raise InputError(
                f"{self.request.key}: in {self.folder}, the classes could be the folders {folder_names}, or the labels "
                f"in {self._quote(files)}, and these differ: {example}.\n"
                f"Give the file as {self.request.key}, or set data.format: folders."
            )
        # Folders that far outnumber the classes are patients or the like, and nobody would take them for classes.
        say = note if len(class_folders) > 2 * len(listings[0].class_counts) else warn
        say(
            f"The labels are taken from {self._quote(files)}, and differ from the folders: {example}. "
            "To take the folders as classes, set data.format: folders."
        )

    def _holds_out_images(self, listings: list[Listing]) -> bool:
        """Return whether the files set some images aside for validation or testing."""
        held_out_files = [*self.by_split.get("val", ()), *self.by_split.get("test", ())]
        return any(listing.has_other_splits for listing in listings) or any(map(self._names_images, held_out_files))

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


def _is_class_table(path: Path, class_count: int) -> bool:
    """Return whether a table has a numbered row for each class. Its numbers may happen to be the names of images."""
    rows = read_head(path).splitlines()[1:]
    return len(rows) == class_count and all(re.match(r"\d+[,;\t]", row) for row in rows)


def _is_conventional(path: Path) -> bool:
    """Return whether a file has the name that some tool or site always gives to the labels."""
    if path.name in ("metadata.csv", "metadata.jsonl"):
        return "file_name" in read_head(path)
    return _is_partial(path) or parse_split_name(path.stem) is not None


def _is_named_for_labels(path: Path) -> bool:
    return bool(re.search(r"label|ground.?truth", path.stem.lower()))


def _has_telling_name(name: str) -> bool:
    stem = name.rpartition(".")[0]
    if _LOG_WORDS.search(stem.lower()):
        return False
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
    folder_names = {path.name for path in class_folders}
    label_by_folder: dict[str, object] = {}
    folder_by_label: dict[object, str] = {}
    for listing in listings:
        for image, label in zip(listing.images, listing.labels, strict=True):
            if not isinstance(image, str) or not image.startswith(prefix):
                continue
            folder = image.removeprefix(prefix).partition(os.sep)[0]
            if label in folder_names and label != folder and not folder.isdigit():
                return f"{folder} has images labelled {label!r}"
            other_label = label_by_folder.setdefault(folder, label)
            if other_label != label:
                return f"{folder} has images labelled {other_label!r} and {label!r}"
            other_folder = folder_by_label.setdefault(label, folder)
            if other_folder != folder:
                return f"{label!r} is the label of images in {other_folder} and in {folder}"
    return None
