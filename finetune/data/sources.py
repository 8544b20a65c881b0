"""Resolves `data.train`, `data.val` and `data.test` to sources, and lists each with the reader that matches it."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from finetune.config import instantiate
from finetune.config.data import TableSettings
from finetune.data.listing import Listing, shown_apart, spelt_alike
from finetune.data.readers.base import Reader, ReadRequest
from finetune.data.readers.filesystem import is_path, list_folder, names_folder, to_absolute
from finetune.data.readers.registry import READERS
from finetune.errors import InputError, did_you_mean
from finetune.tasks import TASKS, Classes, Task
from finetune.utils.console import note, warn

SPLITS = ("train", "val", "test")
DEFAULT_VAL_FRACTION = 0.15


class Sources:
    """The data sources of the three splits. Each is listed once, when it is first needed.

    If the train source holds splits, they take the place of a `val` or a `test` that is auto or None.

    Args:
        given: The values of `data.train`, `data.val` and `data.test`, by split.
        task: The name of a task, or auto to infer it from the training labels.
        table: The `data.table` settings.
        nested: The `data.nested` setting.

    Attributes:
        given: The resolved source of every split. It is None if there is none, or a fraction of train to hold out.
        caches_indexes: Whether readers may store an index of a source in the cache.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        task: str,
        table: TableSettings,
        nested: str,
    ) -> None:
        if task not in ("auto", *TASKS):
            raise InputError(f"data.task: {task!r} is not known. Use auto, {', '.join(TASKS)}.")
        self.given = dict(given)
        self.table = table
        self.nested = nested
        self.caches_indexes = True
        self._task = TASKS.get(task)
        self._readers = [reader_class() for reader_class in READERS]
        self._listings: dict[str, Listing] = {}

        inner_splits = self._find_splits(self.given["train"])
        for split, source in inner_splits.items():
            self._adopt_split(split, source)
        if _is_auto("val", self.given["val"]):
            self.given["val"] = DEFAULT_VAL_FRACTION
        self._check_table_settings_are_used()

    def has(self, split: str) -> bool:
        """Return whether the split has a source of its own."""
        source = self.given[split]
        is_fraction = isinstance(source, int | float)
        return source is not None and not is_fraction

    @property
    def task(self) -> Task:
        """The task that was asked for, or else the one that the training labels imply."""
        return self._task or self.listing("train").task

    @cached_property
    def classes(self) -> Classes:
        """The names of the classes, or of the regression targets."""
        listing = self.listing("train")
        classes = Classes(listing.columns or sorted(listing.class_counts))
        classes.task = listing.task.name
        _check_classes(classes, listing)
        return classes

    def expect(self, task: Task) -> None:
        """Read labels for a trained model's task, unless another task was asked for or there is training data."""
        if self._task is None and not self.has("train"):
            self._task = task

    def listing(self, split: str) -> Listing:
        """Return the images and labels of a split."""
        if not self.has(split):
            raise InputError(
                f"data.{split} is not set. Give a folder with a folder of images for each class, or a table."
            )
        if split not in self._listings:
            listing = self._read(split)
            _check_not_empty(listing, split)
            self._listings[split] = listing
        return self._listings[split]

    def _find_reader(self, source: Any) -> Reader | None:
        """Return the first reader that matches a source, if any does."""
        for reader in self._readers:
            if reader.matches(source):
                return reader
        return None

    def _require_reader(self, source: Any, key: str) -> Reader:
        """Return the first reader that matches a source, or raise an error that says what is wrong with it."""
        reader = self._find_reader(source)
        if reader is not None:
            return reader
        if is_path(source):
            _check_exists(source, key)
            what = str(source)
        else:
            what = f"an object of type {type(source).__name__}"
        kinds = "; ".join(reader.description for reader in self._readers)
        raise InputError(f"{key}: {what} is not a known kind of data source.\nGive one of these: {kinds}.")

    def _make_request(self, split: str) -> ReadRequest:
        """Collect what a reader needs to read a split. Val and test are read for the same task as train."""
        task = self._task
        get_train_listing = None
        if split != "train" and self.has("train"):
            task = self.task
            get_train_listing = partial(self.listing, "train")
        return ReadRequest(
            split=split,
            task=task,
            table=self.table,
            nested=self.nested,
            cache_indexes=self.caches_indexes,
            get_train_listing=get_train_listing,
        )

    def _find_splits(self, source: Any) -> dict[str, Any]:
        """Return a source for every split inside `source`, which is read as training data."""
        request = self._make_request("train")
        # A wrong path is reported at once. An object may be a spec, which is instantiated only when it is read.
        if not is_path(source) and self._find_reader(source) is None:
            return {}
        reader = self._require_reader(source, request.key)
        splits = reader.find_splits(source, request)
        if list(splits) == ["train"]:
            # The source wraps one of another kind, which may hold splits in turn, as in a folder with one table.
            inner_source = splits["train"]
            inner_reader = self._require_reader(inner_source, request.key)
            if inner_reader is not reader:
                splits = splits | inner_reader.find_splits(inner_source, request)
        return {split: splits[split] for split in SPLITS if split in splits}

    def _adopt_split(self, split: str, source: Any) -> None:
        """Use a split that was found inside the train source, unless the user gave that split another source."""
        previous = self.given[split]
        is_same = isinstance(previous, str) and previous == source
        is_replaceable = split == "train" or previous is None or _is_auto(split, previous)
        if not is_replaceable:
            if not is_same:
                note(f"The {split} split inside data.train is not used, as data.{split} is set.")
            return

        self.given[split] = source
        if is_same or not isinstance(source, str):
            return
        if split == "train" and Path(source) == to_absolute(previous):
            return  # Only the path's spelling has changed.
        note(f"data.{split}: {source}")

    def _check_table_settings_are_used(self) -> None:
        """Refuse `data.table` settings that no reader would use."""
        has_table_settings = self.table != TableSettings()
        if not has_table_settings or not self.has("train"):
            return
        for source in self.given.values():
            if isinstance(source, Listing):
                return  # It was stored by a run, which may have read it from a table.
            reader = self._find_reader(source)
            if reader is not None and reader.uses_table_settings:
                return
        raise InputError("data.table is set, but data.train is not a table. Give the table's file as data.train.")

    def _read(self, split: str) -> Listing:
        """List a split's source with the reader that matches it."""
        request = self._make_request(split)
        source = self.given[split]
        if isinstance(source, Listing):
            return source
        if isinstance(source, Mapping):
            spec = instantiate.to_spec(source, request.key)
            source = instantiate.instantiate(spec, request.key)
        if split != "train" and names_folder(source):
            source = self._select_split(source, split)
        reader = self._require_reader(source, request.key)
        return reader.read(source, request)

    def _select_split(self, folder: Any, split: str) -> Any:
        """Return the part of a folder to read as val or test: that split of it, or else the only one that it holds."""
        splits = self._find_splits(folder)
        if split in splits:
            return splits[split]
        if list(splits) == ["train"]:
            return splits["train"]
        return folder


def _is_auto(split: str, source: Any) -> bool:
    """Return whether this is `data.val: auto`. For the other splits, auto is an ordinary path."""
    return split == "val" and isinstance(source, str) and source == "auto"


def _check_exists(source: Any, key: str) -> None:
    """Raise an error that suggests similar names if a path does not exist."""
    path = to_absolute(source)
    if path.exists():
        return
    siblings = []
    if path.parent.is_dir():
        siblings = [entry.name for entry in list_folder(path.parent)]
    suggestion = did_you_mean(path.name, siblings)
    raise InputError(f"{key}: {source} does not exist. {suggestion}".strip())


def _check_not_empty(listing: Listing, split: str) -> None:
    """Refuse a listing with no images, and name the first thing that it skipped."""
    if listing.images:
        return
    example = ""
    if listing.skipped:
        reason, entries = next(iter(listing.skipped.items()))
        name, detail = entries[0]
        example = f" ({reason}: {name}, {detail})"
    raise InputError(f"data.{split}: no row has both a file and a label{example}.")


def _check_classes(classes: list[str], listing: Listing) -> None:
    """Refuse too few classes, and warn of classes that look like a mistake."""
    is_single_label = listing.task.is_single_label
    min_classes = 2 if is_single_label else 1
    if len(classes) < min_classes:
        found = "no labels"
        if classes:
            found = f"only one class, {classes[0]!r}"
        raise InputError(
            f"data.train has {found}, and a classifier needs more.\n"
            "Give the folder that holds a folder for each class, or a table."
        )
    for spellings in spelt_alike(classes):
        warn(f"{shown_apart(spellings)} are separate classes, but differ only in case, spaces or Unicode form.")
    image_count = len(listing.labels)
    class_count = len(classes)
    max_plausible_classes = max(20, image_count / 2)
    if is_single_label and class_count > max_plausible_classes:
        warn(f"There are {class_count:,} classes for {image_count:,} images. Is data.task regression?")
