"""Checking that a command's `--output` is safe to write, before the command does any work."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path

from finetune import run_folder
from finetune.errors import InputError
from finetune.utils.files import nearest_existing_parent, read_csv

# How our own outputs begin. A file that begins otherwise is the user's, and a table may be their labels.
_OWN_OUTPUT_PATTERNS = {
    ".csv": rb"path,label,confidence,status,(.*,)?error\r?\n",
    ".jsonl": rb'\{"path": .*, "label": .*, "confidence": .*, "status": .*, "error": ',
    ".json": rb'\{\s+("format_version": \d+,\s+"task": "\w+",\s+"images"|"metric": "\w+",\s+"backbones")',
    ".html": rb'(?s)\s*<!doctype html>.{,1000}<meta name="generator" content="finetune compare">',
}
_BYTES_TO_RECOGNISE = 2**22  # the first line has a column for every class of a multi-label model

EMBEDDING_COLUMNS = ("path", "embedding")
EMBEDDING_METADATA = {b"generator": b"finetune embed"}  # in the Parquet file's schema
SUGGESTION_COLUMNS = ("path", "label", "score")


def checked_output(given: str | None, suffixes: Sequence[str], run: Path | None = None) -> Path | None:
    """Return the path of `--output`, after checking that writing there works and destroys nothing.

    Args:
        given: The option's value, or None if it was left out.
        suffixes: The file types that the command can write.
        run: The run that the command uses. Its label tables, and those of the runs beside it, are protected.
    """
    if given is None:
        return None
    output = _check_writable(given, suffixes)
    if not output.is_file():
        return output
    if not _may_replace(output):
        raise InputError(f"--output: {given} exists, and is not an earlier output of finetune. Choose another name.")
    if run:
        # Predictions that were corrected and then trained on still look like our output.
        trained_run = run_folder.find_run_that_read(output, run)
        if trained_run:
            raise InputError(f"--output: {given} holds the labels of the run {trained_run}. Choose another name.")
    return output


def checked_suggestions_output(given: str) -> Path:
    """Return the path of the `--output` of `finetune suggest`, which replaces only its own lists without any label.

    A label that a person has checked and found right looks the same as one that nobody has read, so both are kept.
    """
    output = _check_writable(given, (".csv",))
    if output.is_file() and not _is_unlabelled_list(output):
        raise InputError(f"--output: {given} exists, and may hold your labels. Choose another name, or delete it.")
    return output


def _check_writable(given: str, suffixes: Sequence[str]) -> Path:
    output = Path(given).expanduser()
    if output.suffix.lower() not in suffixes or output.is_dir():
        choices = " or ".join(suffixes)
        raise InputError(f"--output: {given} must be a file that ends in {choices}.")
    folder = nearest_existing_parent(output)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"--output: cannot write in {folder}. Choose another folder.")
    if run_folder.is_run_file(output):
        raise InputError(f"--output: {given} is one of a run's own files. Choose another name.")
    return output


def _may_replace(path: Path) -> bool:
    """Return whether a file is empty, an earlier output of ours, or of a type that holds no labels, such as ONNX."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return not _read_start(path) or _holds_only_our_embeddings(path)
    pattern = _OWN_OUTPUT_PATTERNS.get(suffix)
    if pattern is None:
        return True
    start = _read_start(path)
    return not start or re.match(pattern, start) is not None


def _holds_only_our_embeddings(path: Path) -> bool:
    """Check the columns as well as the metadata, which pyarrow keeps when a user adds a column of labels."""
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            schema = pyarrow.parquet.read_schema(file)
    except (OSError, pyarrow.ArrowException):
        return False
    return tuple(schema.names) == EMBEDDING_COLUMNS and schema.metadata == EMBEDDING_METADATA


def _is_unlabelled_list(path: Path) -> bool:
    """Return whether a file is empty, or has the columns of `finetune suggest` and nothing in the label column."""
    start = _read_start(path)
    if not start:
        return True
    if start.splitlines()[0] != ",".join(SUGGESTION_COLUMNS).encode():
        return False
    try:
        return not any(row["label"] for row in read_csv(path))
    except csv.Error:
        return False


def _read_start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_BYTES_TO_RECOGNISE)
    except OSError as error:
        raise InputError(f"--output: {path} exists, and cannot be read: {error.strerror}. Choose another.") from error
