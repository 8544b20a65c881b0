"""Resolves `data.train`, `data.val` and `data.test` to sources, and lists each with the reader that matches it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from finetune.config import instantiate
from finetune.config.data import DataConfig, list_sources
from finetune.data.classes import check_classes, describe_classes
from finetune.data.edits.classes import exclude_classes, rename_classes
from finetune.data.edits.editor import EditRecord, edit_labels
from finetune.data.joining import join_listings, unify_numbers
from finetune.data.listing import Listing, list_classes
from finetune.data.readers.base import NoImagesError, Reader, ReadRequest
from finetune.data.readers.choice import ReaderChoice, name_source
from finetune.data.readers.filesystem import is_path, to_absolute
from finetune.data.readers.folders import FolderReader
from finetune.errors import InputError, join_names
from finetune.tasks import MULTILABEL, TASKS, Classes, Task
from finetune.utils.console import note, quietly, warn

SPLITS = ("train", "val", "test")
DEFAULT_VAL_FRACTION = 0.15
_MOST_DESCRIBED_SOURCES = 3


class Sources:
    """The data sources of the three splits. Each is listed once, when it is first needed, and says what it found.

    If the train source holds splits, they take the place of a `val` or a `test` that is auto or None.

    Attributes:
        given: The resolved source of every split, or a list of them. It is None if there is none, or a fraction of
            train to hold out.
        caches_indexes: Whether readers may store an index of a source in the cache.
        inherited_edits: Which of exclude, rename and corrections are a trained run's, and so need not match anything.
        edit_record: What the label edits did, if there are any, once a split has been listed.
    """

    def __init__(self, settings: DataConfig) -> None:
        if settings.task not in ("auto", *TASKS):
            raise InputError(f"data.task: {settings.task!r} is not known. Use auto, {', '.join(TASKS)}.")
        self.settings = settings
        self.given = {split: getattr(settings, split) for split in SPLITS}
        self.caches_indexes = True
        self.inherited_edits: set[str] = set()
        self._task = TASKS.get(settings.task)
        self._model_classes: Sequence[str] = ()
        self._readers = ReaderChoice(settings)
        self._listings: dict[str, Listing] = {}
        self._edited: dict[str, Listing] = {}
        self.edit_record: EditRecord | None = None
        self._has_found_test = False

        if self.has("train"):
            for split, source in self._find_splits(self.given["train"], self._make_request("train")).items():
                self._adopt_split(split, source)
        if _is_auto("val", self.given["val"]):
            self.given["val"] = DEFAULT_VAL_FRACTION
        if self.has("train"):
            self._readers.check_settings_are_used([self.given[split] for split in SPLITS if self.has(split)])
        if self._has_found_test:
            self._drop_test_without_labels()

    def has(self, split: str) -> bool:
        """Return whether the split has a source of its own."""
        source = self.given[split]
        is_fraction = isinstance(source, int | float)
        return source is not None and not is_fraction

    @property
    def task(self) -> Task:
        """The task that was asked for, or else the one that the training labels imply."""
        return self._task or self.unedited("train").task

    @cached_property
    def classes(self) -> Classes:
        """The names of the classes, or of the regression targets."""
        listing = self.listing("train")
        classes = Classes(list_classes(listing))
        classes.task = listing.task.name
        check_classes(classes, listing)
        return classes

    def expect(self, task: Task, classes: Sequence[str]) -> None:
        """Read labels as a trained model has them, unless another task was asked for or there is training data."""
        self._model_classes = classes
        if self._task is None and not self.has("train"):
            self._task = task

    def listing(self, split: str) -> Listing:
        """Return the images and labels of a split, after `data.exclude`, `data.rename` and `data.corrections`."""
        listing = self.unedited(split)
        if not self.settings.edits_labels:
            return listing
        if not self._edited:  # a correction may be about an image of any split
            listings = {name: self.unedited(name) for name in SPLITS if self.has(name)}
            self._edited, self.edit_record = edit_labels(
                listings, self.settings, self._model_classes, self.inherited_edits
            )
            if self.has("train"):
                self._describe_training_data(self._edited["train"])
        return self._edited[split]

    def list_uncorrected(self) -> Listing:
        """Return the training data with its classes renamed and excluded, but without the corrections."""
        listing = rename_classes(self.unedited("train"), self.settings.renames)
        return exclude_classes(listing, self.settings.excluded_classes)

    def unedited(self, split: str) -> Listing:
        """Return a split as its source has it. What the cached features depend on is chosen from this."""
        if not self.has(split):
            raise InputError(
                f"data.{split} is not set. Give a folder with a folder of images for each class, or a table."
            )
        if split not in self._listings:
            self._listings[split] = self._read(split)
        return self._listings[split]

    # ---- Finding the splits

    def _make_request(self, split: str) -> ReadRequest:
        """Collect what a reader needs to read a split. Val and test are read for the same task as train."""
        task = self._task
        known_classes = self._model_classes
        train = None
        if split != "train" and self.has("train"):
            train = self.unedited("train")
            task = train.task
            known_classes = list_classes(train)

        def try_read(path: str) -> Listing:
            reader = self._readers.find(path)
            if reader is None or not self._readers.is_allowed(reader):
                raise NoImagesError(f"{path} is not in a known format.")
            trial = type(reader)()  # The reader itself would keep the result, and so never print its warnings.
            with quietly():
                splits = trial.find_splits(path, request)
                first_split = next((name for name in SPLITS if name in splits), split)
                return trial.read(path, replace(request, split=first_split))

        request = ReadRequest(split, task, self.settings, self.caches_indexes, known_classes, train, try_read)
        return request

    def _find_splits(self, source: Any, request: ReadRequest) -> dict[str, Any]:
        """Return a source for every split inside `source`. If it is not divided, it is all under train."""
        parts = list_sources(source)
        if len(parts) != 1 or parts[0] is not source:
            by_split: dict[str, list[Any]] = {}
            for part in parts:
                for split, found in self._find_splits(part, request).items():
                    by_split.setdefault(split, []).extend(list_sources(found))
            return {split: by_split[split] for split in SPLITS if split in by_split}

        # A wrong path is reported at once. An object may be a spec, which is instantiated only when it is read.
        if not is_path(source) and self._readers.find(source) is None:
            return {"train": source}
        splits = self._readers.require(source, request.key).find_splits(source, request) or {"train": source}
        inner = splits.get("train", source)
        if not _is_same(inner, source):
            # The training part may be a folder with a label file, or a table that is divided into splits in turn.
            splits = self._find_splits(inner, request) | {name: splits[name] for name in splits if name != "train"}
        return {split: splits[split] for split in SPLITS if split in splits}

    def _adopt_split(self, split: str, source: Any) -> None:
        """Use a split that was found inside the train source, unless the user gave that split another source."""
        previous = self.given[split]
        if split == "train" or previous is None or _is_auto(split, previous):
            self.given[split] = source
            self._has_found_test |= split == "test"
        elif not _is_same(previous, source):
            note(f"The {split} split inside data.train is not used, as data.{split} is set.")

    def _drop_test_without_labels(self) -> None:
        """Leave out a test split that came with the download and cannot be scored. Its labels are often withheld."""
        self.unedited("train")
        if self.has("val"):
            self.unedited("val")
        try:
            self.unedited("test")
        except InputError as error:
            self.given["test"] = None
            warn(f"The test split inside data.train is not used. {error}")

    # ---- Reading

    def _read(self, split: str) -> Listing:
        """List a split's sources with the readers that match them, join the results, and say what was read."""
        source = self.given[split]
        if isinstance(source, Listing):
            return source
        request = self._make_request(split)
        parts = []
        for part in list_sources(source):
            parts += self._select_split(part, request)
        readers = [self._readers.require(part, request.key) for part in parts]
        listings = [reader.read(part, request) for reader, part in zip(readers, parts, strict=True)]
        if len({listing.task for listing in listings}) > 1:
            request = replace(request, task=MULTILABEL)
            listings = [reader.read(part, request) for reader, part in zip(readers, parts, strict=True)]

        names = [name_source(part) for part in parts]
        listing = join_listings(listings, names, request.key)
        if not all(isinstance(reader, FolderReader) for reader in readers):
            listing = unify_numbers(listing, request.known_classes, request.key)
        _check_not_empty(listing, split)
        is_part_of_train = split != "train" and _is_same(source, self.given["train"])
        note(_describe_reading(request.key, names, readers, listings, shows_details=not is_part_of_train))
        if split == "train" and not self.settings.edits_labels:
            self._describe_training_data(listing)
        return listing

    def _select_split(self, source: Any, request: ReadRequest) -> list[Any]:
        """Return the parts of a source to read for a split: that split of it, or else the only one that it holds."""
        is_spec = isinstance(source, Mapping) and self._readers.find(source) is None
        if is_spec:
            source = instantiate.instantiate(instantiate.to_spec(source, request.key), request.key)
        if request.split == "train" and not is_spec:
            return [source]  # It was resolved at the start.
        splits = self._find_splits(source, request)
        if request.split in splits:
            return list_sources(splits[request.split])
        return list_sources(splits["train"] if list(splits) == ["train"] else source)

    def _describe_training_data(self, listing: Listing) -> None:
        note(describe_classes(list_classes(listing), listing))
        fraction = self.given["val"]
        if fraction and not self.has("val"):
            note(f"data.val: {fraction:.0%} of data.train, held out.")


def _is_auto(split: str, source: Any) -> bool:
    """Return whether this is `data.val: auto`. For the other splits, auto is an ordinary path."""
    return split == "val" and isinstance(source, str) and source == "auto"


def _is_same(source: Any, other: Any) -> bool:
    """Return whether two values name the same sources."""
    parts = list_sources(source)
    other_parts = list_sources(other)
    if len(parts) != len(other_parts):
        return False
    for part, other_part in zip(parts, other_parts, strict=True):
        is_same_path = is_path(part) and is_path(other_part) and to_absolute(part) == to_absolute(other_part)
        if not is_same_path and part is not other_part:
            return False
    return True


def _describe_reading(
    key: str, names: list[str], readers: list[Reader], listings: list[Listing], shows_details: bool
) -> str:
    """Say how many images each source gave, which reader read it, and what that reader detected."""
    if len(names) > _MOST_DESCRIBED_SOURCES and len(set(readers)) == 1:
        total = sum(len(listing.images) for listing in listings)
        heading = f"{key}: {total:,} images from {len(names):,} sources, each read as {readers[0].description}: "
        details = [f"The first: {' '.join(listings[0].details)}"] if listings[0].details else []
        return "\n  ".join([f"{heading}{join_names(names, 2)}.", *details])
    lines = []
    for name, reader, listing in zip(names, readers, listings, strict=True):
        lines.append(f"{key}: {len(listing.images):,} images from {name}, read as {reader.description}.")
        if shows_details:
            lines += [f"  {detail}" for detail in listing.details]
    return "\n".join(lines)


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
