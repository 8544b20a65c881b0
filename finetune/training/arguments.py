"""A model's constructor arguments: turning them into plain values for a checkpoint, and choosing which to restore."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from finetune.config.instantiate import to_storable
from finetune.config.model import MODEL_OPTIONS
from finetune.config.serialize import holds_object, to_plain
from finetune.inference.checkpoint import without_untrusted_code
from finetune.model.network import Architecture, require_trust, untrusted_class_paths
from finetune.utils.console import warn


class RecordsArguments:
    """Remembers what the outermost constructor was called with.

    A subclass passes on only some of its arguments, and may change or add others, so the base class's `__init__` cannot
    tell from its own how to build the subclass again.
    """

    _constructor_call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance._constructor_call = (args, kwargs)
        return instance


def take_constructor_arguments(model: RecordsArguments) -> dict[str, Any]:
    """Return the arguments by name, as plain values, and let go of the originals.

    Defaults that can be stored are included, so that a stored model outlasts a change to them.
    """
    cls = type(model)
    args, kwargs = vars(model).pop("_constructor_call")
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    positional = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if len(args) > len(positional):  # what goes through *args is for the base class
        positional += [name for name in ("backbone", "classes") if name not in positional]

    arguments = {}
    for parameter in parameters:
        if parameter.default is not parameter.empty:
            default = _store(cls, parameter.name, parameter.default)
            if not holds_object(default):
                arguments[parameter.name] = default
    given = dict(zip(positional, args, strict=False)) | kwargs
    for name, value in given.items():
        arguments[name] = _store(cls, name, value)
        if holds_object(arguments[name]) and not holds_object(value):
            warn(
                f"{cls.__name__}'s argument {name} would come back from a file as another type, so it is "
                "not saved. Annotate its type, or pass it to load_from_checkpoint again."
            )
    return arguments


def update_subclass_arguments(cls: type, architecture: Architecture, hyperparameters: Mapping[str, Any]) -> None:
    """Follow changes to `hparams`, such as the one that `Tuner.lr_find` makes."""
    if not architecture.subclass:
        return
    init_args = architecture.subclass["init_args"]
    for name in (init_args.keys() & hyperparameters.keys()) - MODEL_OPTIONS:
        stored = _store(cls, name, hyperparameters[name])
        if not holds_object(stored):
            init_args[name] = stored


def choose_stored_arguments(cls: type, architecture: Architecture, hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """Choose those of a checkpoint's arguments with which to build `cls` again."""
    subclass = architecture.subclass
    if subclass and subclass["class_path"].rpartition(".")[2] == cls.__name__:
        return dict(subclass["init_args"])
    parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return hyperparameters
    return {name: value for name, value in hyperparameters.items() if name in parameters}


def keep_trusted_arguments(
    stored: dict[str, Any], architecture: Architecture, replacements: dict[str, Any], source: Any
) -> dict[str, Any]:
    """Leave out the user's code that only training needs, and refuse a checkpoint whose model needs such code."""
    trusted = without_untrusted_code(stored)
    used = {name: value for name, value in trusted.items() if name not in replacements}
    class_paths = replace(architecture, subclass=None).untrusted_class_paths + untrusted_class_paths(used)
    require_trust(list(dict.fromkeys(class_paths)), source)
    return trusted


def _store(cls: type, name: str, value: Any) -> Any:
    if name in MODEL_OPTIONS:
        return to_plain(value)
    return to_storable(cls, name, value)
