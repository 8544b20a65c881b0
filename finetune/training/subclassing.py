"""Making subclasses work: what they were given, which methods they override, and hooks that skip `super()`."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, Self, TypeVar

from finetune.config.instantiate import to_storable
from finetune.config.model import MODEL_OPTIONS
from finetune.config.serialize import holds_object, to_plain
from finetune.utils.console import warn

Hook = TypeVar("Hook", bound=Callable[..., None])

# These are given a batch before the step is.
BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def describe_override(cls: type, base: type, names: Iterable[str]) -> str | None:
    """Name the first of these methods that `cls` does not take from `base`, as in "Mine.forward"."""
    for name in names:
        if getattr(cls, name) is not getattr(base, name):
            return f"{cls.__name__}.{name}"
    return None


def essential(hook: Hook) -> Hook:
    """Mark a hook that must run even if a subclass overrides it and does not call `super()`.

    Lightning's own hooks are empty, so overrides are usually written without that call.
    """

    @wraps(hook)
    def run_and_record(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(self).setdefault("_hooks_reached", set()).add(hook.__name__)
        hook(self, *args, **kwargs)

    run_and_record.is_essential = True  # type: ignore[attr-defined]
    return run_and_record  # type: ignore[return-value]


def keep_essential_hooks(cls: type, base: type) -> None:
    """Make each override of an essential hook run the base class's afterwards, unless it has called that itself."""
    for name, hook in vars(base).items():
        override = getattr(cls, name, hook)
        if hasattr(hook, "is_essential") and not hasattr(override, "is_essential"):
            setattr(cls, name, _followed_by(override, hook))


def _followed_by(override: Callable[..., None], hook: Callable[..., None]) -> Callable[..., None]:
    @wraps(override)
    def run_both(self: Any, *args: Any, **kwargs: Any) -> None:
        reached = vars(self).setdefault("_hooks_reached", set())
        reached.discard(hook.__name__)
        override(self, *args, **kwargs)
        if hook.__name__ not in reached:
            hook(self, *args, **kwargs)

    run_both.is_essential = True  # type: ignore[attr-defined]
    return run_both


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

        Defaults that can be stored are included, so that a stored model outlasts a change to them.
        """
        args, kwargs = vars(self).pop("_constructor_call")
        parameters = list(inspect.signature(type(self).__init__).parameters.values())[1:]
        positional = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        if len(args) > len(positional):  # what goes through *args is for the base class
            positional += [name for name in ("backbone", "classes") if name not in positional]

        arguments = {}
        for parameter in parameters:
            if parameter.default is not parameter.empty:
                default = self._store_argument(parameter.name, parameter.default)
                if not holds_object(default):
                    arguments[parameter.name] = default
        given = dict(zip(positional, args, strict=False)) | kwargs
        for name, value in given.items():
            arguments[name] = self._store_argument(name, value)
            if holds_object(arguments[name]) and not holds_object(value):
                warn(
                    f"{type(self).__name__}'s argument {name} would come back from a file as another type, so it is "
                    "not saved. Annotate its type, or pass it to load_from_checkpoint again."
                )
        return arguments

    def _store_argument(self, name: str, value: Any) -> Any:
        if name in MODEL_OPTIONS:
            return to_plain(value)
        return to_storable(type(self), name, value)
