"""Chooses the reader for a source."""

import os
from typing import Any

from finetune.config.data import DataConfig, list_sources
from finetune.data import archives
from finetune.data.listing import Listing
from finetune.data.readers.base import Reader
from finetune.data.readers.file_names import FileNameReader
from finetune.data.readers.filesystem import explain_other_files, is_path, list_folder, to_absolute
from finetune.data.readers.registry import READERS
from finetune.errors import InputError, did_you_mean


class ReaderChoice:
    """Chooses each source's reader, by what the source looks like and by `data.format`.

    Attributes:
        preferred: The reader that `data.format` or `data.label_pattern` asks for, if there is one.
    """

    def __init__(self, settings: DataConfig) -> None:
        self.settings = settings
        self.readers = [reader_class() for reader_class in READERS]
        names = [reader.name for reader in self.readers]
        if settings.format not in ("auto", *names):
            raise InputError(
                f"data.format: {settings.format!r} is not known. {did_you_mean(settings.format, names)}"
                f"Use auto, {', '.join(names)}."
            )
        name = settings.format
        if name == "auto" and settings.label_pattern:
            name = FileNameReader.name
        self.preferred = next((reader for reader in self.readers if reader.name == name), None)
        if name == FileNameReader.name and not settings.label_pattern:
            raise InputError(f"data.format: {name} needs data.label_pattern. Set that too, or use data.format: auto.")
        self._by_path: dict[str, Reader | None] = {}

    def find(self, source: Any) -> Reader | None:
        """Return the reader that the settings ask for if it can take the source, and else the first that matches."""
        if not is_path(source):
            return self._find(source)
        path = os.fspath(source)
        if path not in self._by_path:
            self._by_path[path] = self._find(source)
        return self._by_path[path]

    def require(self, source: Any, key: str) -> Reader:
        """Return the reader for a source, or raise an error that says what is wrong with it."""
        reader = self.find(source)
        if reader is not None:
            return reader
        advice = f"Give one of these: {'; '.join(reader.description for reader in self.readers)}."
        if is_path(source):
            _check_exists(source, key)
            advice = explain_other_files([os.fspath(source)]) or advice
        raise InputError(f"{key}: {name_source(source)} is not a known kind of data source.\n{advice}")

    def is_allowed(self, reader: Reader) -> bool:
        """Return whether `data.format` lets this reader read a label file that was found in a folder."""
        return self.settings.format in ("auto", reader.name)

    def check_settings_are_used(self, sources: list[Any]) -> None:
        """Refuse a format, a pattern or a table setting that no source's reader would use."""
        parts = [part for source in sources for part in list_sources(source)]
        if any(isinstance(part, Listing) for part in parts):
            return  # It was stored by a run, which may have read it from a table.
        readers = [reader for reader in map(self.find, parts) if reader]
        subject = f"{name_source(parts[0])} is read as {readers[0].description}" if readers else "there is no file"
        if self.settings.format != "auto" and self.preferred not in readers:
            raise InputError(
                f"data.format is {self.settings.format}, but no such data was found: {subject}. "
                "Give data in that format, or use data.format: auto."
            )
        for name in self.settings.list_reading_settings():
            if not any(name in reader.uses for reader in readers):
                kind = "not a table that uses it" if name.startswith("table") else "not a folder or a list of images"
                raise InputError(f"data.{name} is set, but data.train is {kind}: {subject}. Remove that setting.")

    def _find(self, source: Any) -> Reader | None:
        if self.preferred and self.preferred.accepts(source):
            return self.preferred
        return next((reader for reader in self.readers if reader.matches(source)), None)


def name_source(source: Any) -> str:
    """Return what a message calls a source: its absolute path, its URL, or its type."""
    if not is_path(source):
        return f"an object of type {type(source).__name__}"
    if "://" in str(source):
        return os.fspath(source)
    return os.fspath(to_absolute(source))


def _check_exists(source: Any, key: str) -> None:
    """If a path does not exist, raise an error that suggests similar names."""
    path = to_absolute(source)
    if os.path.exists(path) or archives.is_file(path):  # noqa: PTH110 (Path's own raises on a long name)
        return
    siblings = []
    if archives.is_dir(path.parent):
        siblings = [entry.name for entry in list_folder(path.parent)]
    raise InputError(f"{key}: {source} does not exist. {did_you_mean(path.name, siblings)}".strip())
