"""Working out what `data.train`, `data.val` and `data.test` are, and listing each."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.config import instantiate
from finetune.config.data import TableSettings
from finetune.data.listing import Listing, shown_apart, spelt_alike
from finetune.data.readers import folders
from finetune.data.readers.shards import names_shards, read_shards
from finetune.data.readers.tables.grids import TABLE_SUFFIXES, is_frame
from finetune.data.readers.tables.reading import read_table
from finetune.data.readers.torch_datasets import from_values, read_dataset
from finetune.errors import InputError, did_you_mean
from finetune.tasks import MULTICLASS, MULTILABEL, TASKS, Classes, Task
from finetune.utils.console import note, warn

SPLITS = ("train", "val", "test")
DEFAULT_VAL = 0.15


class Sources:
    """The three sources. Splits that `train` holds take the place of a `val` or a `test` that is auto or None."""

    def __init__(self, given: Mapping[str, Any], task: str, table: TableSettings, nested: str) -> None:
        self.given, self.table, self.nested = dict(given), table, nested
        self.caches_indexes = True  # of tar shards
        self._task = TASKS.get(task)
        self._tables: dict[Any, dict[str, Listing]] = {}
        self._listings: dict[str, Listing] = {}
        for split, source in self._splits_within(self.given["train"]).items():
            own = self.given[split]
            if split == "train" or own is None or _is_auto(split, own):
                self.given[split] = source
                if isinstance(source, str) and source != own and (split != "train" or Path(source) != _absolute(own)):
                    note(f"data.{split}: {source}")
            elif not (isinstance(own, str) and own == source):
                note(f"The {split} split inside data.train is not used, as data.{split} is set.")
        if _is_auto("val", self.given["val"]):
            self.given["val"] = DEFAULT_VAL
        is_table = [_is_table(each) or isinstance(each, Listing) for each in self.given.values()]
        if table != TableSettings() and not any(is_table) and self.has("train"):
            raise InputError("data.table is set, but data.train is not a table. Give the table's file as data.train.")

    def has(self, split: str) -> bool:
        """Whether the split has a source of its own."""
        return not isinstance(self.given[split], int | float | None)

    @property
    def task(self) -> Task:
        return self._task or self.listing("train").task

    @cached_property
    def classes(self) -> Classes:
        """The names of the classes, or of the targets."""
        listing = self.listing("train")
        names = Classes(listing.columns or sorted(listing.class_counts))
        names.task = listing.task.name
        if len(names) < (2 if listing.task is MULTICLASS else 1):
            raise InputError(
                f"data.train has {f'only one class, {names[0]!r}' if names else 'no labels'}, and a classifier needs "
                "more.\nGive the folder that holds a folder for each class, or a table."
            )
        for spellings in spelt_alike(names):
            warn(f"{shown_apart(spellings)} are separate classes, but differ only in case, spaces or Unicode form.")
        if listing.task is MULTICLASS and len(names) > max(20, len(listing.labels) / 2):
            warn(f"There are {len(names):,} classes for {len(listing.labels):,} images. Is data.task regression?")
        return names

    def expect(self, task: Task) -> None:
        """Labels are read for a trained model's task, unless another was asked for."""
        self._task = self._task or (None if self.has("train") else task)

    def listing(self, split: str) -> Listing:
        if not self.has(split):
            raise InputError(
                f"data.{split} is not set. Give a folder with a folder of images for each class, or a table."
            )
        if split not in self._listings:
            task = self.task if split != "train" and self.has("train") else self._task
            listing = self._read(self.given[split], split, task)
            if not listing.images:
                reason, ((name, detail), *_) = next(iter(listing.skipped.items()), ("empty", [("", "")]))
                raise InputError(f"data.{split}: no row has both a file and a label ({reason}: {name}, {detail}).")
            self._listings[split] = listing
        return self._listings[split]

    def _read(self, source: Any, split: str, task: Task | None) -> Listing:
        key = f"data.{split}"
        if isinstance(source, Listing):
            return source
        if isinstance(source, Mapping):
            source = instantiate.instantiate(instantiate.to_spec(source, key), key)
        if names_shards(source):
            return read_shards(source, key, task, self.caches_indexes)
        if isinstance(source, str | os.PathLike):
            source = _existing(source, key)
            if source.is_dir() and split != "train":
                inside = self._splits_within(source)
                source = Path(inside.get(split) or (inside["train"] if len(inside) == 1 else source))
        if _is_table(source):
            sides = self._table(source, key, task)
            if len(sides) > 1 and split not in sides:
                raise InputError(f"{key}: the table's split column has no {split} rows.")
            return sides.get(split) or next(iter(sides.values()))
        if isinstance(source, Path):
            return _as_task(folders.class_folders(source, key, self.nested), key, task)
        if not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
            raise InputError(f"{key}: expected a path, a DataFrame or a Dataset, but got a {type(source).__name__}.")
        return read_dataset(source, key, task)

    def _table(self, source: Any, key: str, task: Task | None) -> dict[str, Listing]:
        known = source if isinstance(source, Path) else id(source)
        if known not in self._tables:
            settings = self.table
            if key != "data.train" and settings.label is None and self.has("train"):
                settings = replace(settings, label=self._label_columns())
            self._tables[known] = read_table(source, key, settings, task)
        return self._tables[known]

    def _label_columns(self) -> Any:
        """Those that train's labels came from, where each class or target has one."""
        columns = self.listing("train").columns
        return columns if columns and columns != [str(at) for at in range(len(columns))] else None

    def _splits_within(self, source: Any) -> dict[str, Any]:
        if names_shards(source):
            return {}
        if isinstance(source, str | os.PathLike):
            source = _existing(source, "data.train")
        if _is_table(source):
            sides = self._table(source, "data.train", self._task)
            source = os.fspath(source) if isinstance(source, Path) else source
            return {side: source for side in SPLITS if side in sides and len(sides) > 1}
        if not isinstance(source, Path):
            return {}
        found = _tables_within(source) or folders.split_folders(source)
        if not found and (inner := folders.unwrapped(source)) != source:
            found = folders.split_folders(inner) or {"train": inner}
        if list(found) == ["train"] and _is_table(found["train"]):
            return {"train": os.fspath(found["train"])} | self._splits_within(found["train"])
        return {split: os.fspath(found[split]) for split in SPLITS if split in found}


def _is_auto(split: str, source: Any) -> bool:
    return split == "val" and isinstance(source, str) and source == "auto"


def _is_table(source: Any) -> bool:
    return is_frame(source) or (
        isinstance(source, str | os.PathLike) and _absolute(source).is_file() and not names_shards(source)
    )


def _tables_within(folder: Path) -> dict[str, Path]:
    """The tables that label a folder's images, where its own folders cannot be classes."""
    inside = folders.entries(folder)
    tables = [Path(each.path) for each in inside if Path(each.name).suffix.lower() in set(TABLE_SUFFIXES) - {".txt"}]
    others = [each for each in inside if folders.is_folder(each) and not folders.split_named(each.name)]
    if not tables or len(others) > 1 or folders.split_folders(folder):
        return {}
    named = {split: path for path in tables if (split := folders.split_named(path.stem))}
    if "train" in named:
        if "test" in named:  # as often as not it has no labels
            note(f"{named.pop('test')} is not used. If it has labels, give it as data.test.")
        return named
    return {"train": tables[0]} if len(tables) == 1 and folders.unwrapped(folder) == folder else {}


def _as_task(listing: Listing, key: str, task: Task | None) -> Listing:
    """Folder names are classes, unless the task makes them one label of several, or a number."""
    if task in (None, MULTICLASS):
        return listing
    if task is MULTILABEL:
        return replace(listing, task=task, labels=[(name,) for name in listing.labels])
    return replace(from_values(listing.images, listing.labels, [], key, task), skipped=listing.skipped)


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()


def _existing(path: str | os.PathLike[str], key: str) -> Path:
    found = _absolute(path)
    if not found.exists():
        siblings = [entry.name for entry in folders.entries(found.parent)] if found.parent.is_dir() else []
        raise InputError(f"{key}: {path} does not exist. {did_you_mean(found.name, siblings)}".strip())
    if not found.is_dir() and found.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{key}: {path} is neither a folder nor a table (.csv, .tsv, .txt, .xlsx, .parquet or .jsonl)."
        )
    return found
