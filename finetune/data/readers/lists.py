"""Reads a split list with one image on each line, such as Food-101's apple_pie/1005649. The folder is the class."""

import os
import re
from pathlib import Path

from finetune.data.listing import Listing
from finetune.data.readers.base import ALL_ROWS, LabelFileReader, NoLabelsError, ReadRequest
from finetune.data.readers.file_names import label_by_pattern
from finetune.data.readers.label_values import build_listing
from finetune.data.readers.names import find_non_classes
from finetune.data.readers.tables.formats import reading_errors
from finetune.data.readers.tables.paths import NAMED_FILE_SETTINGS, PathResolver, resolve_names
from finetune.data.readers.text import check_lines, read_head, read_text
from finetune.errors import InputError, join_names
from finetune.utils.console import note

_SAMPLED_LINES = 100


class ListReader(LabelFileReader):
    """Reads a text file of paths or ids. A list with labels in further columns is a table."""

    name = "lists"
    description = "a list of images"
    suffixes = (".txt", ".lst", ".csv")
    uses = (*NAMED_FILE_SETTINGS, "label_pattern")

    def recognizes(self, path: Path) -> bool:
        if path.suffix.lower() == ".csv":
            return False  # It is read as a table, unless `data.format` asks for a list.
        lines = [line for _, line in _number_lines(read_head(path))][:_SAMPLED_LINES]
        single_column_lines = [line for line in lines if not re.search(r"[\t;,| ]", line)]
        if 2 * len(single_column_lines) > len(lines):
            return True
        # The spaces may be inside the names, as in apple pie/1.jpg. Then whole lines name files.
        location = PathResolver(path, None).locate(line for line in lines if "/" in line)
        return 2 * location.file_count > len(lines) and not location.kept_parts

    def load(self, source: Path, request: ReadRequest) -> dict[str, Listing]:
        with reading_errors():
            check_lines(source)
        lines = _number_lines(read_text(source, request.settings.table.encoding))
        found = resolve_names([line for _, line in lines], source, request.settings.table.images)
        skipped = Listing()
        paths = []
        for (number, line), candidates in zip(lines, found.paths, strict=True):
            if len(candidates) == 1:
                paths.append(candidates[0])
            else:
                skipped.skip_missing(line, candidates, f"line {number} of {source.name}")
        if not paths:
            raise InputError("each of its lines may mean several files. Write the names with their suffixes.")

        root = Path(os.path.commonpath({path.rpartition(os.sep)[0] for path in paths}))
        if request.settings.label_pattern:
            listing = label_by_pattern(paths, root, request)
            label_source = "data.label_pattern"
        else:
            labels = _label_by_folder(paths, root, request)
            listing = build_listing(list(paths), labels, key=request.key, task=request.task)
            label_source = "their folders"
        listing.skipped.update(skipped.skipped)
        listing.details = [f"Files {found.description}; labels from {label_source}."]
        return {ALL_ROWS: listing}


def _number_lines(text: str) -> list[tuple[int, str]]:
    """Return the lines that are not empty or comments, as pairs of a line number and the text."""
    lines = []
    for number, raw_line in enumerate(text.splitlines(), start=1):
        line = raw_line.strip()
        if line and not line.startswith("#"):
            lines.append((number, line))
    return lines


def _label_by_folder(paths: list[str], root: Path, request: ReadRequest) -> list[str]:
    """Return each image's class, as class folders under `root` would give it."""
    folders = _list_relative_folders(paths, root)
    known = set(request.known_classes)
    if known.isdisjoint(folders) and known.isdisjoint(folder.partition("/")[0] for folder in folders):
        # A list of only one class has that class's folder, or one inside it, as the common root.
        root = next((path.parent for path in (root, *root.parents) if path.name in known), root)
        folders = _list_relative_folders(paths, root)

    top_folders = [folder.partition("/")[0] for folder in folders]
    advice = "Add a column of labels, or for labels in file names, set data.label_pattern."
    if not any(folders):
        raise NoLabelsError(f"it has no labels, and all its images are in one folder, {root}.\n{advice}")
    non_classes = find_non_classes(sorted(set(top_folders) - known))
    if non_classes and request.settings.format != ListReader.name:
        raise NoLabelsError(
            f"it has no labels, and its folders are named like splits or parts: {join_names(non_classes)}.\n"
            f"{advice} If they are classes after all, set data.format: lists."
        )
    if request.settings.nested != "path" and top_folders != folders:
        note(f"{request.key}: the top folders are the classes. With data.nested: path, each inner one would be one.")
        folders = top_folders
    return [folder or root.name for folder in folders]


def _list_relative_folders(paths: list[str], root: Path) -> list[str]:
    """Return each file's folder relative to `root`, with forward slashes. It is "" for a file directly in `root`."""
    prefix = os.fspath(root) + os.sep
    return [path.removeprefix(prefix).rpartition(os.sep)[0].replace(os.sep, "/") for path in paths]
