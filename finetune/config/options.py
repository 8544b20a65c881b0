"""Declaring an option, and checking the values that it is given."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from jsonargparse import ArgumentError, ArgumentParser

from finetune.config.serialize import to_plain
from finetune.errors import InputError, did_you_mean

Group = TypeVar("Group")


def to_dataclass(kind: type[Group], value: Group | Mapping[str, Any] | None, key: str) -> Group:
    """A group of settings from its dataclass or a dict, checked as the command line checks it."""
    given = {} if value is None else to_plain(value)
    if not isinstance(given, dict):
        raise InputError(f"{key}: expected a dict or a {kind.__name__}, but got {value!r}.")
    known = [each.name for each in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in given:
        if name not in known:
            raise InputError(f"{key}.{name} is not a setting. {did_you_mean(name, known)}Known: {', '.join(known)}.")
    if not given and kind.__name__ not in ("Stage", "LossTerm", "SizeStep"):
        return kind()
    # Plug-ins pass through untouched: the parser would build them, and cannot copy a Python object.
    source = value if isinstance(value, Mapping) else vars(value)
    untouched = {name: source[name] for name in ("loss", "init_args") if name in given}
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, "group")
    try:
        parsed = parser.parse_object({"group": given | {name: {} for name in untouched}})
    except ArgumentError as error:
        raise InputError(format_parser_error(error).replace("group.", f"{key}.")) from error
    return dataclasses.replace(parser.instantiate(parsed).group, **untouched)


def add_trust_option(parser: ArgumentParser) -> None:
    parser.add_argument("--trust_code", action="store_true", help="Import a custom backbone or head that it names.")


def format_parser_error(error: Exception) -> str:
    """The parser's message as `key: what is wrong`, without the lists of types that bury its point."""
    text = re.sub(r"<class '(\w+)'>", r"\1", str(error)).replace("typing.Literal", "choice of ")
    lines = (line.strip(" -") for line in text.splitlines())
    noise = ("Does not validate", "Subtypes:", "Errors:", "Given value type", "Expected a NoneType", "Problem with")
    kept = list(dict.fromkeys(line[:240] for line in lines if line and not line.startswith(noise)))
    return re.sub(r'^Parser key "(.*?)":\s*', r"\1: ", "\n".join(kept[:6]))
