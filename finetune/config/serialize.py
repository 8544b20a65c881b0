"""Reading and writing settings as YAML, without the two ways in which YAML misreads a config in silence.

A repeated key would replace the earlier one, and is refused. `010` would be an octal 8 and `1:30` would be 90. Those
stay text instead, which the parser then reads as a decimal number if the setting is one.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader

from finetune.errors import InputError, first_line

PARSER_MODE = "finetune"  # makes an ArgumentParser read configs and flags with `from_yaml`
_NOT_DECIMAL = re.compile(r"[-+]?(0\d+|\d+(:\d+)+(\.\d*)?)")
_NOT_UTF_8 = re.compile("[\\ud800-\\udfff]")  # how Python holds the bytes of a file name in another encoding
# Stands in a checkpoint or a config for a Python object, which neither can hold.
OBJECT_KEY = "python_object"


class RepeatedKeyError(yaml.YAMLError):
    """A key stands twice, and the second would replace the first."""


def from_yaml(text: str) -> Any:
    """Read YAML as jsonargparse does, but for repeated keys and numbers that are not decimal."""
    if _NOT_UTF_8.search(text):  # a file name from the command line
        return text
    spaced = text.replace("\t", " ")  # JSON may be indented with tabs, which only libyaml takes
    try:
        root = yaml.compose(spaced, yaml.SafeLoader)
        scalars = [token for token in yaml.scan(spaced, yaml.SafeLoader) if isinstance(token, yaml.ScalarToken)]
    except yaml.YAMLError:
        return get_loader("yaml")(text)
    _refuse_repeated_keys(root)
    for token in reversed(scalars):
        if token.plain and _NOT_DECIMAL.fullmatch(token.value):
            text = f'{text[: token.start_mark.index]}"{token.value}"{text[token.end_mark.index :]}'
    return get_loader("yaml")(text)


def to_yaml(config: Mapping[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def to_plain(value: Any) -> Any:
    """A setting as the plain values that YAML, JSON and `torch.load(weights_only=True)` all accept."""
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's scalars and arrays, and tensors
        return to_plain(value.tolist())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: to_plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(name): to_plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(each) for each in value]
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    return {OBJECT_KEY: f"{type(value).__module__}.{type(value).__qualname__}"}


def find_values(value: Any, key: str) -> list[Any]:
    """What stands under `key` at any depth of a plain value."""
    if isinstance(value, dict):
        here = [value[key]] if value.get(key) else []
        return here + find_values(list(value.values()), key)
    return [found for each in value for found in find_values(each, key)] if isinstance(value, list) else []


def require_utf_8(text: str) -> None:
    """Refuse a name that a YAML file cannot hold."""
    if _NOT_UTF_8.search(text):
        raise InputError(
            f"{text} is not UTF-8, so a run's config cannot record it.\n"
            "Rename the file or folder, or give a symbolic link to it that has a UTF-8 name."
        )


def describe_error(error: Exception) -> str:
    """What went wrong in reading a YAML file, with its line where that is known."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return first_line(error)


def _refuse_repeated_keys(root: yaml.Node | None) -> None:
    first_lines: dict[str, int] = {}
    for name, key, value in _entries(root, "", set()):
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


def _entries(node: yaml.Node | None, prefix: str, visited: set[int]) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Each key and its value, with a dotted name, so that `data.train` is the same as `train` inside `data`."""
    if id(node) in visited:  # an alias
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _entries(item, f"{prefix}{index}.", visited)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if key.value != "<<":  # what a merge brings in is meant to be overridden
                yield f"{prefix}{key.value}", key, value
                yield from _entries(value, f"{prefix}{key.value}.", visited)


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
