"""Checking that a command's `--output` is safe to write, before the command does any work."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from finetune import run_folder
from finetune.errors import InputError
from finetune.utils.files import nearest_existing_parent

# How our own outputs begin. A file that begins otherwise is the user's, and a table may be their labels.
_OWN_OUTPUT_PATTERNS = {
    ".csv": rb"path,label,confidence,status,(.*,)?error\r?\n",
    ".jsonl": rb'\{"path": .*, "label": .*, "confidence": .*, "status": .*, "error": ',
    ".json": rb'\{\s+("format_version": \d+,\s+"task": "\w+",\s+"images"|"metric": "\w+",\s+"backbones")',
    ".html": rb'(?s)\s*<!doctype html>.{,1000}<meta name="generator" content="finetune compare">',
}
_BYTES_TO_RECOGNISE = 2**22  # the first line has a column for every class of a multi-label model


def checked_output(given: str | None, suffixes: Sequence[str], run: Path | None = None) -> Path | None:
    """Return the path of `--output`, after checking that writing there works and destroys nothing.

    Args:
        given: The option's value, or None if it was left out.
        suffixes: The file types that the command can write.
        run: The run that the command uses. Its label tables, and those of the runs beside it, are protected.
    """
    if given is None:
        return None
    output = Path(given).expanduser()
    if output.suffix.lower() not in suffixes or output.is_dir():
        choices = " or ".join(suffixes)
        raise InputError(f"--output: {given} must be a file that ends in {choices}.")
    folder = nearest_existing_parent(output)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"--output: cannot write in {folder}. Choose another folder.")
    if run_folder.is_run_file(output):
        raise InputError(f"--output: {given} is one of a run's own files. Choose another name.")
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


def _may_replace(path: Path) -> bool:
    """Return whether a file is empty, an earlier output of ours, or of a type that holds no labels, such as ONNX."""
    pattern = _OWN_OUTPUT_PATTERNS.get(path.suffix.lower())
    if pattern is None:
        return True
    try:
        with path.open("rb") as file:
            start = file.read(_BYTES_TO_RECOGNISE)
    except OSError as error:
        raise InputError(f"--output: {path} exists, and cannot be read: {error.strerror}. Choose another.") from error
    return not start or re.match(pattern, start) is not None
