"""The config of a whole run, and the form in which `config.yaml` stores it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from finetune.config.data import DataConfig
from finetune.config.model import ModelConfig
from finetune.config.options import list_options, option, walk_options
from finetune.config.serialize import to_plain
from finetune.errors import InputError

FORMAT_VERSION = 1
SECTIONS = ("data", "model", "trainer")
# These say how one command was called, and not what the run is.
_NOT_STORED = ("out", "resume", "restart_epoch", "trust_code", "folds")


@dataclass(frozen=True)
class UserClass:
    """A class of the user's that `model.class_path` or `data.class_path` names."""

    cls: type
    class_path: str
    options: frozenset[str]  # those of the section's usual options that its constructor takes
    init_args: dict[str, Any] = field(default_factory=dict)  # the values of its other arguments
    stored_args: dict[str, Any] = field(default_factory=dict)  # the same, as a config can hold them


@dataclass
class RunConfig:
    """Everything that `fit`, `validate` or `test` was asked to do. From Python, values may be objects."""

    seed_everything: bool | int = option(0, help="The seed of everything random. true draws one, and false sets none.")
    out: str | None = option(None, help="The run folder. By default a new one under runs/.", training_only=True)
    time_budget: str | float | None = option(
        None, help="Fit the schedule into this time, such as 10m.", training_only=True
    )
    resume: str | None = option(None, help="A run folder to resume. It needs no other option.", training_only=True)
    restart_epoch: bool = option(
        False, help="When resuming, repeat the stopped epoch from its start.", training_only=True
    )
    report: bool = option(
        True,
        help="Write the report and its lists, and prepare `predict --unknown`.",
        may_change_on_resume=True,
        training_only=True,
    )
    keep: Literal["auto", "last"] = option(
        "auto",
        help="auto saves the model that validates best, which may be the linear probe. last saves the last epoch's.",
        may_change_on_resume=True,
        training_only=True,
    )
    folds: int | None = option(
        None,
        help="After the fit, cross-validate it with this many more fits. A linear probe is cross-validated without.",
        training_only=True,
    )
    ckpt_path: str | None = option(None, help="A Lightning checkpoint to resume from, or to score.", is_path=True)
    trust_code: bool = option(False, help="Import the custom classes that a stored run or checkpoint names.")
    format_version: int = option(FORMAT_VERSION, help="The version of this config's format.")
    data: DataConfig = option(DataConfig(), help="Where the images are, and how they are served.")
    model: ModelConfig = option(ModelConfig(), help="The backbone, the head, and how they are trained.")
    trainer: dict[str, Any] = option({}, help="The arguments of Lightning's Trainer.", may_change_on_resume=True)
    user_classes: dict[str, UserClass] = field(default_factory=dict)  # by section
    named_keys: frozenset[str] = frozenset()  # those that a flag or an argument of `finetune.fit` sets

    def to_stored(self) -> dict[str, Any]:
        """Return the plain values that start this run again from any working folder."""
        stored = {}
        for declared in list_options(RunConfig):
            if declared.name not in _NOT_STORED:
                stored[declared.name] = to_plain(getattr(self, declared.name))
        for key in PATH_KEYS:
            _make_absolute(stored, key)
        for section, user_class in self.user_classes.items():
            options = {name: value for name, value in stored[section].items() if name in user_class.options}
            named = {"class_path": user_class.class_path, "init_args": dict(user_class.stored_args)}
            stored[section] = named | options
        return stored


PATH_KEYS = [declared.key for declared in walk_options(RunConfig) if declared.info.is_path]


def _make_absolute(stored: dict[str, Any], key: str) -> None:
    *sections, name = key.split(".")
    for section in sections:
        stored = stored[section]
    value = stored[name]
    if isinstance(value, list):
        stored[name] = [_to_absolute(item, key) for item in value]
    else:
        stored[name] = _to_absolute(value, key)


def _to_absolute(value: Any, key: str) -> Any:
    if not isinstance(value, str) or "://" in value or (key, value) == ("data.val", "auto"):
        return value
    path = Path(value).expanduser()
    # A folder of images that is not in the working folder is relative to its table. It may be a zip, or inside one.
    is_here = path.exists() or any(parent.is_file() for parent in path.parents)
    if key == "data.table.images" and not is_here:
        return value
    return os.fspath(path.absolute())


def check_version(version: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"This config has format {version}, from a newer finetune. Upgrade.")


def may_change_on_resume(key: str) -> bool:
    """Tell whether an option, or a group that holds it, is declared as one that a resumed run may change."""
    if key == "model.optimizer.class_path":  # the checkpoint holds the state of one kind of optimizer
        return False
    allowed = [declared.key for declared in walk_options(RunConfig) if declared.info.may_change_on_resume]
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in allowed)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested dicts into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}.{name}" if prefix else name
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, key))
        else:
            flat[key] = value
    return flat
