"""Building what a `class_path` names."""

import inspect
import pkgutil
import sys
import typing
from collections.abc import Callable, Mapping
from enum import EnumType
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import ArgumentError, ArgumentParser
from jsonargparse.typing import get_registered_type, register_type

from finetune.errors import InputError, did_you_mean, first_line


def enable_class_paths() -> None:
    """Let a `class_path` find modules in the working folder, and a list stand for a tensor argument."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # last, so that a stray file cannot take a library's place
    if get_registered_type(torch.Tensor) is None:
        register_type(torch.Tensor, torch.Tensor.tolist, lambda values: torch.tensor(values, dtype=torch.float32))


def to_spec(value: Any, key: str, default_class: str | None = None) -> dict[str, Any]:
    """`{class_path, init_args}` from any way of writing it: a path, a class, or only the default's arguments."""
    if not isinstance(value, Mapping):
        value = {"class_path": value}
    rest = dict(value)
    class_path = rest.pop("class_path", default_class)
    if class_path is None:
        raise InputError(f"{key}: say which class, as in {{class_path: my_module.MyClass, init_args: {{...}}}}.")
    init_args = {**(rest.pop("init_args", None) or {}), **(rest.pop("dict_kwargs", None) or {})}
    init_args |= {name.removeprefix("init_args."): each for name, each in rest.items()}
    return {"class_path": class_path, "init_args": init_args}


def is_spec(value: Any) -> bool:
    """Whether `value` describes something to build, and is not that thing itself."""
    return isinstance(value, str | Mapping | type)


def path_of(class_path: Any) -> str:
    return class_path if isinstance(class_path, str) else f"{class_path.__module__}.{class_path.__qualname__}"


def import_class(class_path: str | type, key: str) -> Callable[..., Any]:
    if not isinstance(class_path, str):
        return class_path
    enable_class_paths()
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        module, _, name = class_path.rpartition(".")
        near = did_you_mean(name, dir(sys.modules[module])) if module in sys.modules else ""
        raise InputError(
            f"{key}: cannot import {class_path!r} ({first_line(error)}).\n"
            f"{near}A class_path is module.Class, for a module that is installed or in the working folder."
        ) from error
    return found


def instantiate(spec: Mapping[str, Any], key: str, *leading: Any) -> Any:
    """Call a spec's class with `leading`, then its `init_args`, which are checked against the signature."""
    maker = import_class(spec["class_path"], key)
    try:
        return maker(*leading, **_typed(maker, dict(spec["init_args"]), key))
    except InputError:
        raise
    except (TypeError, ValueError, ArgumentError, AssertionError) as error:
        raise InputError(f"{key}: cannot build {spec['class_path']}: {first_line(error)}.") from error


def arguments_of(maker: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(maker).parameters


def _typed(maker: Callable[..., Any], given: dict[str, Any], key: str) -> dict[str, Any]:
    """Turn what YAML can say into what the signature asks for: enums, tensors and nested plug-ins."""
    known = arguments_of(maker)
    open_ended = any(each.kind is each.VAR_KEYWORD for each in known.values())
    for name, value in given.items():
        if name not in known and not open_ended:
            raise InputError(f"{key}: {maker.__name__} takes no argument {name!r}. {did_you_mean(name, known)}".strip())
        given[name] = _converted(value, known[name].annotation if name in known else Any, f"{key}.{name}")
    return given


def _converted(value: Any, annotation: Any, key: str) -> Any:
    if isinstance(value, Mapping) and "class_path" in value:
        return instantiate(to_spec(value, key), key)
    if isinstance(value, list) and any(isinstance(each, Mapping) for each in value):
        return [_converted(each, Any, key) for each in value]
    if isinstance(value, np.generic):  # it would end up in a checkpoint, which then would not load
        return value.item()
    for kind in (annotation, *typing.get_args(annotation)):
        if isinstance(kind, EnumType) and isinstance(value, str) and value in kind.__members__:
            return kind[value]
    if not isinstance(value, str | list) or annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    parser = ArgumentParser(exit_on_error=False)
    try:
        parser.add_argument("--value", type=annotation)
        return parser.instantiate(parser.parse_object({"value": value})).value
    except (ValueError, ArgumentError):
        return value  # annotations are often narrower than what a class accepts; the class has the last word
