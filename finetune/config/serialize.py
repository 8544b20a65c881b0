"""Turning options into plain values, and reading and writing those as YAML.

YAML misreads a config in silence in two ways, and both are closed here. A repeated key would replace the earlier one,
so it is refused. `010` would be an octal 8 and `1:30` would be 90, so they stay text, which the parser then reads as a
decimal number if the option is one.
"""

import dataclasses
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader

from finetune.errors import InputError, first_line

PARSER_MODE = "finetune"  # makes an ArgumentParser read configs and flags with `from_yaml`
OBJECT_KEY = "python_object"  # marks a Python object in a checkpoint or a config, as neither can hold one

_NOT_DECIMAL = re.compile(r"[-+]?(0\d+|\d+(:\d+)+(\.\d*)?)")
_NOT_UTF_8 = re.compile("[\\ud800-\\udfff]")  # how Python holds the bytes of a file name in another encoding


class RepeatedKeyError(yaml.YAMLError):
    """A key stands twice, and the second would replace the first."""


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
    """Read YAML as jsonargparse does, except for repeated keys and numbers that are not decimal."""
    load = get_loader("yaml")
    if _NOT_UTF_8.search(text):  # a file name from the command line
        return text
    spaced = text.replace("\t", " ")  # JSON may be indented with tabs, which only libyaml takes
    try:
        root = yaml.compose(spaced, yaml.SafeLoader)
        tokens = list(yaml.scan(spaced, yaml.SafeLoader))
    except yaml.YAMLError:
        return load(text)
    _refuse_repeated_keys(root)
    for token in reversed(tokens):
        if isinstance(token, yaml.ScalarToken) and token.plain and _NOT_DECIMAL.fullmatch(token.value):
            before = text[: token.start_mark.index]
            after = text[token.end_mark.index :]
            text = f'{before}"{token.value}"{after}'
    return load(text)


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


def _refuse_repeated_keys(root: yaml.Node | None) -> None:
    first_lines: dict[str, int] = {}
    for name, key, value in _walk_entries(root, "", set()):
        line = key.start_mark.line + 1
        replaced = [name] if name in first_lines else []
        if isinstance(value, yaml.MappingNode):  # a section also replaces its own dotted keys that stand above it
            replaced += [earlier for earlier in first_lines if earlier.startswith(f"{name}.")]
        if replaced:
            first = replaced[0]
            raise RepeatedKeyError(
                f"line {line}: {name} repeats {first} from line {first_lines[first]}. Put the two together"
            )
        first_lines[name] = line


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


class _Dumper(yaml.SafeDumper):
    """Quotes any text that the command line's parser would read as something else, such as `1e3`."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        require_utf_8(data)
        try:
            survives = from_yaml(data) == data
        except yaml.YAMLError:
            survives = False
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if survives else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)
set_loader(PARSER_MODE, from_yaml, exceptions=(yaml.YAMLError,))
