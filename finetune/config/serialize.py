"""Turning options into plain values, and reading and writing those as YAML.

YAML misreads a config in silence in two ways, and both are closed here. A repeated key would replace the earlier one,
so it is refused. `010` would be an octal 8 and `1:30` would be 90, so they stay text, which the parser then reads as a
decimal number if the option is one.

A short text can stand for a huge value through aliases, so its size and nesting are checked before any value is built.
"""

import dataclasses
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader

from finetune import limits
from finetune.errors import InputError, first_line

PARSER_MODE = "finetune"  # makes an ArgumentParser read configs and flags with `from_yaml`
OBJECT_KEY = "python_object"  # marks a Python object in a checkpoint or a config, as neither can hold one

_NOT_DECIMAL = re.compile(r"[-+]?(0\d+|\d+(:\d+)+(\.\d*)?)")
_NOT_UTF_8 = re.compile("[\\ud800-\\udfff]")  # how Python holds the bytes of a file name in another encoding
_PARSING_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # the one whose parser jsonargparse uses
_CHARACTERS_IN_A_VALUE = 100  # a longer text counts as several values, or its aliases could fill the memory


class RepeatedKeyError(yaml.YAMLError):
    """A key stands twice, and the second would replace the first."""


class LimitError(yaml.YAMLError):
    """A text is nested too deeply, or holds too many values."""


@dataclasses.dataclass
class _Extent:
    """The size of a YAML value with its aliases expanded."""

    values: int = 1
    levels: int = 0  # of the lists and mappings that it consists of


def to_plain(value: Any) -> Any:
    """Convert a value to the types that YAML, JSON and `torch.load(weights_only=True)` all accept."""
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays, and tensors
        return to_plain(value.tolist())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(name): to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return {OBJECT_KEY: to_plain(type(value))}


def find_values(value: Any, key: str) -> list[Any]:
    """Collect what stands under `key` at any depth of a plain value."""
    found = []
    if isinstance(value, dict):
        if value.get(key):
            found.append(value[key])
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            found += find_values(item, key)
    return found


def holds_object(value: Any) -> bool:
    """Tell whether a value is, or contains, a Python object that no file can store."""
    return bool(find_values(to_plain(value), OBJECT_KEY))


def is_same(one: Any, other: Any) -> bool:
    """Compare values with their types, at any depth. A list counts as the same as a tuple, and 1 as 1.0."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return list(one) == list(other) and all(map(is_same, one.values(), other.values()))
    if isinstance(one, numbers.Real) and isinstance(other, numbers.Real):
        return bool(one == other)
    has_same_dtype = getattr(one, "dtype", None) == getattr(other, "dtype", None)
    return type(one) is type(other) and has_same_dtype and bool(to_plain(one) == to_plain(other))


def is_plain(value: Any) -> bool:
    """Tell whether a value comes back from a file as it is, without the help of a type annotation."""
    return is_same(to_plain(value), value)


def from_yaml(text: str) -> Any:
    """Read YAML as jsonargparse does, except for repeated keys and numbers that are not decimal.

    Raises:
        yaml.YAMLError: The text cannot be read, for whatever reason.
    """
    if _NOT_UTF_8.search(text):  # a file name from the command line
        return text
    _check_limits(text)
    spaced = text.replace("\t", " ")  # JSON may be indented with tabs, which only libyaml takes
    try:
        root = yaml.compose(spaced, yaml.SafeLoader)
        tokens = list(yaml.scan(spaced, yaml.SafeLoader))
    except yaml.YAMLError:
        return _load(text)
    _refuse_repeated_keys(root)
    return _load(_quote_non_decimals(text, tokens))


def to_yaml(config: Mapping[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def require_utf_8(text: str) -> None:
    """Refuse a name that a YAML file cannot hold."""
    if _NOT_UTF_8.search(text):
        raise InputError(
            f"{text} is not UTF-8, so a run's config cannot record it.\n"
            "Rename the file or folder, or give a symbolic link to it that has a UTF-8 name."
        )


def describe_error(error: Exception) -> str:
    """Say what went wrong in reading a YAML file, with its line where that is known."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return first_line(error)


def _check_limits(text: str) -> None:
    """Raise a `LimitError` at the first place where YAML passes a limit, or another `YAMLError` if it is not YAML."""
    anchors: dict[str, _Extent | None] = {}  # None marks a value that has not ended yet
    parents: list[tuple[str, _Extent]] = []  # the lists and mappings around the present place, with their anchors
    total = 0
    for event in _parse_events(text):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, extent = parents.pop()
        elif isinstance(event, yaml.NodeEvent):
            anchor = event.anchor or ""
            extent = _measure_event(event, anchors)
            total += extent.values
            _refuse_excess(event, values=total, levels=len(parents) + extent.levels)
        else:
            continue

        if isinstance(event, yaml.CollectionStartEvent):
            anchors[anchor] = None
            parents.append((anchor, extent))
            continue
        anchors[anchor] = extent
        if parents:
            _, parent = parents[-1]
            parent.values += extent.values
            parent.levels = max(parent.levels, extent.levels + 1)


def _parse_events(text: str) -> Iterator[yaml.Event]:
    """Yield the events of a YAML text, which takes no recursion and expands no alias."""
    try:
        yield from yaml.parse(text, _PARSING_LOADER)
    except yaml.MarkedYAMLError as error:
        # The scanner reads ahead, so in a run of brackets it reaches its own, higher limit before we see an event.
        if "nesting depth" in str(error.problem):
            raise LimitError(f"it is nested beyond the limit of {limits.NESTING} levels") from error
        raise


def _measure_event(event: Any, anchors: dict[str, _Extent | None]) -> _Extent:
    """Return the extent of a scalar, of what an alias stands for, or of a list or mapping that has only begun."""
    if isinstance(event, yaml.ScalarEvent):
        return _Extent(values=1 + len(event.value) // _CHARACTERS_IN_A_VALUE)
    if not isinstance(event, yaml.AliasEvent):
        return _Extent(levels=1)
    extent = anchors.get(event.anchor or "", _Extent())  # an unknown alias is reported when the text is loaded
    if extent is None:
        raise LimitError(
            f"line {_find_line(event)}: the alias *{event.anchor} is inside its own value, so it is nested beyond the "
            f"limit of {limits.NESTING} levels"
        )
    return extent


def _refuse_excess(event: yaml.Event, values: int, levels: int) -> None:
    """Refuse a count of values or a depth that is past its limit."""
    if levels > limits.NESTING:
        raise LimitError(f"line {_find_line(event)}: it is nested beyond the limit of {limits.NESTING} levels")
    if values > limits.YAML_VALUES:
        raise LimitError(
            f"line {_find_line(event)}: with any aliases expanded, it is past the limit of "
            f"{limits.YAML_VALUES:,} values"
        )


def _find_line(event: Any) -> int:
    """Return the number of the line on which an event starts."""
    return int(event.start_mark.line) + 1


def _find_span(token: Any) -> tuple[int, int]:
    """Return the indices in the text at which a token starts and ends."""
    return token.start_mark.index, token.end_mark.index


def _quote_non_decimals(text: str, tokens: list[Any]) -> str:
    """Put quotes around the numbers that YAML would read as octal or sexagesimal."""
    pieces = []
    position = 0
    for token in tokens:
        if isinstance(token, yaml.ScalarToken) and token.plain and _NOT_DECIMAL.fullmatch(token.value):
            start, end = _find_span(token)
            pieces.append(text[position:start])
            pieces.append(f'"{token.value}"')
            position = end
    pieces.append(text[position:])
    return "".join(pieces)


def _load(text: str) -> Any:
    """Build the values with jsonargparse's loader."""
    try:
        return get_loader("yaml")(text)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        # PyYAML lets these through for a value that does not suit its type, such as `!!int a` or `0x_`.
        raise yaml.YAMLError(f"a value cannot be read ({first_line(error)})") from error


def _refuse_repeated_keys(root: yaml.Node | None) -> None:
    """Refuse a key that would replace an earlier one."""
    first_lines: dict[str, int] = {}
    first_members: dict[str, str] = {}  # by the name of a section, the first key inside it
    for name, key, value in _walk_entries(root, "", set()):
        line = key.start_mark.line + 1
        replaced = name if name in first_lines else None
        if replaced is None and isinstance(value, yaml.MappingNode):
            replaced = first_members.get(name)  # a section also replaces its own dotted keys that stand above it
        if replaced is not None:
            raise RepeatedKeyError(
                f"line {line}: {name} repeats {replaced} from line {first_lines[replaced]}. Put the two together"
            )
        first_lines[name] = line
        if name.count(".") > limits.NESTING:
            raise LimitError(f"line {line}: a dotted key is nested beyond the limit of {limits.NESTING} levels")
        section, dot, _ = name.rpartition(".")
        while dot and section not in first_members:
            first_members[section] = name
            section, dot, _ = section.rpartition(".")


def _walk_entries(node: yaml.Node | None, prefix: str, visited: set[int]) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Yield each key and its value under a dotted name, so that `data.train` is the same as `train` inside `data`."""
    if id(node) in visited:  # an alias
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _walk_entries(item, f"{prefix}{index}.", visited)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if key.value == "<<":  # what a merge brings in is meant to be overridden
                continue
            name = f"{prefix}{key.value}"
            yield name, key, value
            yield from _walk_entries(value, f"{name}.", visited)


@lru_cache(maxsize=1024)  # a run writes its config several times, and most of the text is the keys
def _reads_as_itself(text: str) -> bool:
    try:
        return bool(from_yaml(text) == text)
    except yaml.YAMLError:
        return False


class _Dumper(yaml.SafeDumper):
    """Quotes any text that the command line's parser would read as something else, such as `1e3`."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        require_utf_8(data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if _reads_as_itself(data) else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)
set_loader(PARSER_MODE, from_yaml, exceptions=(yaml.YAMLError,))
