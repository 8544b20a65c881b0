"""Making subclasses work: which methods they override, and hooks that skip `super()`."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar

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
