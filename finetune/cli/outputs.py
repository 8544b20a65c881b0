"""Checking where a command is to write, before it does any work."""

import os
from collections.abc import Sequence
from pathlib import Path

from finetune.errors import InputError


def checked_output(given: str | None, suffixes: Sequence[str]) -> Path | None:
    if given is None:
        return None
    output = Path(given).expanduser()
    if output.suffix.lower() not in suffixes or output.is_dir():
        raise InputError(f"--output: {given} must be a file that ends in {' or '.join(suffixes)}.")
    nearest = next(folder for folder in output.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--output: cannot write in {nearest}. Choose another folder.")
    return output
