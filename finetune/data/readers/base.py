"""The interface that every reader implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from finetune.config.data import TableSettings
from finetune.data.listing import Listing
from finetune.tasks import Task


@dataclass(frozen=True)
class ReadRequest:
    """What a reader is asked to list, and the settings that it may use.

    Attributes:
        split: The split that the source is read for: train, val or test.
        task: The task to read the labels for. If it is None, the reader infers the task from the labels.
        table: The `data.table` settings.
        nested: The `data.nested` setting.
        cache_indexes: Whether the reader may store an index of the source in the cache.
        get_train_listing: A function that lists the training data, for a reader that must read val and test in the
            same way. It is None for the train split, and if there is no training data.
    """

    split: str
    task: Task | None
    table: TableSettings
    nested: str
    cache_indexes: bool
    get_train_listing: Callable[[], Listing] | None = None

    @property
    def key(self) -> str:
        """The name of the setting that gave the source, such as `data.train`. Messages start with it."""
        return f"data.{self.split}"


class Reader(ABC):
    """Lists the examples of one kind of data source.

    A source is whatever the user gave for a split: a path, a URL or a Python object. Every `Sources` object has its
    own instance of each reader, so a reader may keep what it has parsed.
    """

    name: ClassVar[str]  # a short identifier, such as "table"
    description: ClassVar[str]  # how an error message names this kind of source, such as "a torch Dataset"
    uses_table_settings: ClassVar[bool] = False  # `data.table` is refused unless some source's reader uses it

    @abstractmethod
    def matches(self, source: Any) -> bool:
        """Return whether the source looks like this reader's kind. This must be quick, and print nothing."""

    def find_splits(self, source: Any, request: ReadRequest) -> dict[str, Any]:
        """Return a source for every split that this source holds, or an empty dict if it is not divided into splits.

        A split's source may be a part of this one, such as a subfolder, which any reader may then read. It may also
        be this source itself, in which case `read` selects the examples of `request.split`.
        """
        return {}

    @abstractmethod
    def read(self, source: Any, request: ReadRequest) -> Listing:
        """List the source's images and labels. Raise an `InputError` if the source cannot be used."""
