"""The interface that every reader implements."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from finetune.config.data import DataConfig
from finetune.data import archives
from finetune.data.listing import Listing
from finetune.data.readers.filesystem import is_path, to_absolute
from finetune.errors import InputError
from finetune.tasks import Task

ALL_ROWS = "all"  # takes the place of a split's name in a source that is not divided into splits


class NoImagesError(InputError):
    """Raised when a file names no images. A search for label files then passes over the file."""


class NoLabelsError(NoImagesError):
    """Raised when a file lists images, but gives no labels for them."""


@dataclass(frozen=True)
class ReadRequest:
    """What a reader is asked to list, and the settings that it may use.

    Attributes:
        split: The split that the source is read for: train, val or test.
        task: The task to read the labels for. If it is None, the reader infers the task from the labels.
        settings: The `data` section.
        cache_indexes: Whether the reader may store an index of the source in the cache.
        known_classes: The classes of the training data or of a trained model, when val or test is read.
        train_listing: The listing of the training data, when val or test is read.
        try_read: Lists a label file with whichever reader matches it, and prints nothing.
    """

    split: str
    task: Task | None
    settings: DataConfig
    cache_indexes: bool
    known_classes: Sequence[str]
    train_listing: Listing | None
    try_read: Callable[[str], Listing]

    @property
    def key(self) -> str:
        """The name of the setting that gave the source, such as `data.train`. Messages start with it."""
        return f"data.{self.split}"

    def with_label_columns(self, label: int | str | list[int | str]) -> Self:
        """Return a copy of the request in which `data.table.label` has this value."""
        table = replace(self.settings.table, label=label)
        return replace(self, settings=replace(self.settings, table=table))


class Reader(ABC):
    """Lists the examples of one kind of data source.

    A source is whatever the user gave for a split: a path, a URL or a Python object. Every `Sources` object has its
    own instance of each reader, so a reader may keep what it has parsed.
    """

    name: ClassVar[str]  # its value of `data.format`, such as "table"
    description: ClassVar[str]  # how a message names this kind of source, such as "a torch Dataset"
    # The settings that it uses, among `label_pattern` and those of `table`. One that no reader uses is refused.
    uses: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def matches(self, source: Any) -> bool:
        """Return whether the source looks like this reader's kind. This must be quick, and print nothing."""

    def accepts(self, source: Any) -> bool:
        """Return whether this reader can try a source, when `data.format` asks for this reader."""
        return self.matches(source)

    def find_splits(self, source: Any, request: ReadRequest) -> dict[str, Any]:
        """Return a source for every split that this source holds, or an empty dict if it is not divided into splits.

        A split's source may be a part of this one, or a list of parts, which any reader may then read. It may also be
        this source itself, in which case `read` selects the examples of `request.split`.
        """
        return {}

    @abstractmethod
    def read(self, source: Any, request: ReadRequest) -> Listing:
        """List the source's images and labels. Raise an `InputError` if the source cannot be used."""


class LabelFileReader(Reader):
    """The base of the readers whose source is one file, which may hold several splits and is parsed only once."""

    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        # Maps a path or an object's id, with a task, to the source and its listings. Holding on to the source keeps
        # Python from giving its id to another object.
        self._loaded: dict[tuple[Any, Task | None], tuple[Any, dict[str, Listing]]] = {}

    def recognizes(self, path: Path) -> bool:
        """Return whether a file with one of the suffixes is in this format, judging by its name or its start."""
        return True

    @abstractmethod
    def load(self, source: Any, request: ReadRequest) -> dict[str, Listing]:
        """Return a listing for every split, or one under `ALL_ROWS`. The source is a `Path` unless it is an object."""

    def accepts(self, source: Any) -> bool:
        if not is_path(source):
            return False
        path = to_absolute(source)
        return path.suffix.lower() in self.suffixes and archives.is_file(path)

    def matches(self, source: Any) -> bool:
        if not self.accepts(source):
            return False
        return not is_path(source) or self.recognizes(to_absolute(source))

    def find_splits(self, source: Any, request: ReadRequest) -> dict[str, Any]:
        listings = self._load_once(source, request)
        if len(listings) < 2:
            return {}
        if is_path(source):
            source = os.fspath(to_absolute(source))
        return dict.fromkeys(listings, source)

    def read(self, source: Any, request: ReadRequest) -> Listing:
        listings = self._load_once(source, request)
        if request.split in listings:
            listings[request.split].has_other_splits = len(listings) > 1
            return listings[request.split]
        if len(listings) > 1:
            raise InputError(
                f"{request.key}: the file is divided into splits, and has no {request.split} rows. "
                f"Add some, or give another source as {request.key}."
            )
        return next(iter(listings.values()))

    def _load_once(self, source: Any, request: ReadRequest) -> dict[str, Listing]:
        """Return the listings of all of a source's splits, and read it only the first time."""
        identity: Any = id(source)
        name = f"the {type(source).__name__}"
        if is_path(source):
            source = to_absolute(source)
            identity = source
            name = source.name
        if (identity, request.task) not in self._loaded:
            try:
                listings = self.load(source, request)
            except InputError as error:
                raise type(error)(f"{request.key}: {name}: {error}") from error
            # The task may have been inferred, and the other splits are then asked for by that task.
            inferred_task = next(iter(listings.values())).task
            for task in (request.task, inferred_task):
                self._loaded[identity, task] = (source, listings)
        return self._loaded[identity, request.task][1]
