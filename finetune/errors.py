"""The errors that are shown as a short message instead of a traceback, and helpers for wording them."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_QUOTED_CHARACTERS = 200


class InputError(ValueError):
    """A setting, a file or the data is wrong. The message names the cause and the fix. The exit status is 2."""


class TrainingError(RuntimeError):
    """Training went wrong, or its result could not be written. The exit status is 1."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known names closest to `name`, or "" if none is close.

    The sentence ends in a space, so that it can be put directly before the next one.
    """
    candidates = sorted(set(known))
    matches = get_close_matches(name, candidates, n=3, cutoff=0.6)
    if not matches:
        return ""
    suggestions = " or ".join(map(repr, matches))
    return f"Did you mean {suggestions}? "


def first_line(error: BaseException) -> str:
    """Return the first line of a library's exception, shortened to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:_MAX_QUOTED_CHARACTERS].rstrip(". ")


def join_names(names: Iterable[object], most: int = 5) -> str:
    """Join the first `most` names with commas, and say how many more there are."""
    all_names = [str(name) for name in names]
    text = ", ".join(all_names[:most])
    omitted = len(all_names) - most
    if omitted > 0:
        text += f" and {omitted:,} more"
    return text
