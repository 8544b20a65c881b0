"""The failures that are shown as a short message instead of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A setting, a file or the data is wrong. The message names the cause and the fix. Exit status 2."""


class TrainingError(RuntimeError):
    """Training went wrong, or its result could not be written. Exit status 1."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the known names nearest to `name`, ending in a space; empty when none is near."""
    near = get_close_matches(name, sorted(set(known)), n=3, cutoff=0.6)
    return f"Did you mean {' or '.join(map(repr, near))}? " if near else ""


def first_line(error: BaseException) -> str:
    """What a library's exception says, cut to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__


def join_names(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more
