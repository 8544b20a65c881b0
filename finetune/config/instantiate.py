"""Building the object that a spec, `{class_path: ..., init_args: {...}}`, describes.

jsonargparse converts the arguments, one at a time, to the types that the signature names. It is not given the whole
spec, because it rejects a spec outright if one annotation is missing or narrower than what the class accepts, as many
of torchvision's are. Here such an argument is passed on unchanged, and the class has the last word.
"""

import inspect
import pkgutil
import sys
import typing
from collections.abc import Callable, Mapping
from enum import EnumType
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from jsonargparse import ArgumentError, ArgumentParser
from jsonargparse.typing import get_registered_type, register_type

from finetune.config.serialize import OBJECT_KEY, holds_object, is_plain, is_same, to_plain
from finetune.errors import InputError, did_you_mean, first_line


def enable_class_paths() -> None:
    """Let a `class_path` find modules in the working folder, and let a list stand for a tensor argument."""
    working_folder = str(Path.cwd())
    if working_folder not in sys.path:
        sys.path.append(working_folder)  # last, so that a stray file cannot shadow a library
    _register_tensor_type()


def _register_tensor_type() -> None:
    def to_tensor(values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32)

    if get_registered_type(torch.Tensor) is None:
        register_type(torch.Tensor, serializer=torch.Tensor.tolist, deserializer=to_tensor)


def to_spec(value: Any, key: str, default_class: str | None = None) -> dict[str, Any]:
    """Normalise an import path, a class, a spec, or only the arguments of `default_class` into a spec.

    Here and below, `key` is the name of the setting, for error messages.
    """
    if not isinstance(value, Mapping):
        value = {"class_path": value}
    fields = dict(value)
    class_path = fields.pop("class_path", default_class)
    if class_path is None:
        raise InputError(f"{key}: say which class, as in {{class_path: my_module.MyClass, init_args: {{...}}}}.")
    init_args: dict[str, Any] = {}
    for section in ("init_args", "dict_kwargs"):
        init_args.update(fields.pop(section, None) or {})
    for name, argument in fields.items():
        init_args[name.removeprefix("init_args.")] = argument
    return {"class_path": class_path, "init_args": init_args}


def is_spec(value: Any) -> bool:
    """Return whether `value` describes an object to build, as opposed to being that object."""
    return isinstance(value, str | Mapping | type)


def path_of(class_path: Any) -> str:
    """Return the import path of a class or function. A string is returned as it is."""
    if isinstance(class_path, str):
        return class_path
    return f"{class_path.__module__}.{class_path.__qualname__}"


def import_class(class_path: str | type, key: str) -> Callable[..., Any]:
    """Import the class or function that `class_path` names. One that is given as an object is returned as it is."""
    if not isinstance(class_path, str):
        return class_path
    enable_class_paths()
    try:
        factory: Callable[..., Any] = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        module_name, _, name = class_path.rpartition(".")
        suggestion = ""
        if module_name in sys.modules:
            suggestion = did_you_mean(name, dir(sys.modules[module_name]))
        raise InputError(
            f"{key}: cannot import {class_path!r} ({first_line(error)}).\n"
            f"{suggestion}A class_path is module.Class, for a module that is installed or in the working folder."
        ) from error
    return factory


def instantiate(spec: Mapping[str, Any], key: str, *leading: Any) -> Any:
    """Call a spec's class or function with the positional arguments `leading` and its converted `init_args`."""
    factory = import_class(spec["class_path"], key)
    try:
        arguments = {name: _build_nested(value, f"{key}.{name}") for name, value in spec["init_args"].items()}
        return factory(*leading, **convert_arguments(factory, arguments, key))
    except InputError:
        raise
    except (TypeError, ValueError, ArgumentError, AssertionError) as error:
        raise InputError(f"{key}: cannot build {spec['class_path']}: {first_line(error)}.") from error


def _build_nested(value: Any, key: str) -> Any:
    """Build an argument that is itself a spec or a list of specs, whatever its annotation says."""
    if isinstance(value, Mapping) and "class_path" in value:
        return instantiate(to_spec(value, key), key)
    if isinstance(value, list):
        return [_build_nested(item, key) if isinstance(item, Mapping) else item for item in value]
    return value


def arguments_of(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a class or function, by name."""
    return inspect.signature(factory).parameters


def convert_arguments(factory: Callable[..., Any], arguments: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Convert plain values, as YAML holds them, to the types that `factory` is annotated with, without calling it.

    A list may become a tuple or a tensor, a string a path or an enum member, and a dict a dataclass. A value that
    does not fit its annotation, or has none, is returned unchanged.

    Raises:
        InputError: If `factory` does not take one of the arguments.
    """
    parameters = arguments_of(factory)
    takes_any_name = _has_var_keyword(parameters)
    converted = {}
    for name, value in arguments.items():
        if name not in parameters and not takes_any_name:
            message = f"{key}: {factory.__name__} takes no argument {name!r}. {did_you_mean(name, parameters)}"
            raise InputError(message.strip())
        converted[name] = _convert_value(value, _find_annotation(factory, name))
    return converted


def to_storable(factory: Callable[..., Any], name: str, value: Any) -> Any:
    """Return an argument as a plain value, or marked as an object if `convert_arguments` would not bring it back."""
    plain = to_plain(value)
    if holds_object(plain) or is_plain(value):
        return plain
    restored = _convert_value(plain, _find_annotation(factory, name))
    if is_same(restored, value):
        return plain
    return {OBJECT_KEY: to_plain(type(value))}


def _has_var_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _find_annotation(factory: Callable[..., Any], name: str) -> Any:
    """Return the type of a parameter, or `Any`. A class's `**kwargs` are followed into its base classes."""
    candidates = [factory]
    if isinstance(factory, type):
        for base in factory.__mro__[1:]:
            own_constructor = vars(base).get("__init__")
            if inspect.isfunction(own_constructor):
                candidates.append(base)
    for candidate in candidates:
        parameters = arguments_of(candidate)
        if name in parameters:
            return _evaluate_annotation(parameters[name].annotation, candidate)
        if not _has_var_keyword(parameters):
            break
    return Any


def _evaluate_annotation(annotation: Any, factory: Any) -> Any:
    """Evaluate an annotation that is a string, as with `from __future__ import annotations`."""
    if annotation is inspect.Parameter.empty:
        return Any
    if not isinstance(annotation, str):
        return annotation
    function = factory.__init__ if inspect.isclass(factory) else factory
    module_globals = getattr(inspect.unwrap(function), "__globals__", {})
    # It is evaluated on its own, because another parameter's type may be imported only for type checkers.
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, module_globals)["value"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any


def _convert_value(value: Any, annotation: Any) -> Any:
    """Convert one argument. jsonargparse does the work, but for the cases that it would get wrong."""
    if isinstance(value, np.generic):
        return value.item()  # a NumPy scalar would end up in the checkpoint, which then would not load
    if annotation is Any or not isinstance(value, str | list | dict):
        return value

    # jsonargparse takes the first member of a union that fits, so `str | InterpolationMode` would stay a string.
    for member in (annotation, *typing.get_args(annotation)):
        if isinstance(member, EnumType) and isinstance(value, str) and value in member.__members__:
            return member[value]

    # In a `dict[str, Any]`, jsonargparse would read strings as YAML, and turn "off" into False.
    if not isinstance(value, str) and _has_dict_of_any(annotation):
        return value

    _register_tensor_type()
    parser = ArgumentParser(exit_on_error=False)
    try:
        parser.add_argument("--value", type=annotation)
        parsed = parser.parse_object({"value": value})
        return parser.instantiate(parsed).value
    except (ValueError, ArgumentError):
        return value  # annotations are often narrower than what a class accepts


def _has_dict_of_any(annotation: Any) -> bool:
    type_arguments = typing.get_args(annotation)
    return type_arguments == (str, Any) or any(map(_has_dict_of_any, type_arguments))
