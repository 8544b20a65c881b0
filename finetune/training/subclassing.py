"""Finding out what a user's subclass was given, and which methods it overrides."""

import inspect
from collections.abc import Iterable
from typing import Any, Self

from finetune.config.serialize import holds_object, to_plain

# These are given a batch before the step is.
BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def describe_override(cls: type, base: type, names: Iterable[str]) -> str | None:
    """Name the first of these methods that `cls` does not take from `base`, as in "Mine.forward"."""
    for name in names:
        if getattr(cls, name) is not getattr(base, name):
            return f"{cls.__name__}.{name}"
    return None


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

    def _take_constructor_arguments(self) -> dict[str, Any]:
        """Return the arguments by name, as plain values, and let go of the originals.

        Defaults are included, so that a stored model outlasts a change to them.
        """
        args, kwargs = vars(self).pop("_constructor_call")
        parameters = list(inspect.signature(type(self).__init__).parameters.values())[1:]
        positional = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        if len(args) > len(positional):  # what goes through *args is for the base class
            positional += [name for name in ("backbone", "classes") if name not in positional]

        arguments = {}
        for parameter in parameters:
            if parameter.default is not parameter.empty and not holds_object(parameter.default):
                arguments[parameter.name] = parameter.default
        arguments.update(zip(positional, args, strict=False))
        arguments.update(kwargs)
        plain: dict[str, Any] = to_plain(arguments)
        return plain
