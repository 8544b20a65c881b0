"""`finetune.fit`: the `fit` command as a function."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from finetune.errors import InputError
from finetune.run_folder import Run
from finetune.runs.launch import launch_fit

_Config = str | os.PathLike[str]


def fit(
    train: Any = None,
    *,
    backbone: Any = None,
    config: _Config | Sequence[_Config] | None = None,
    data: Mapping[str, Any] | None = None,
    model: Mapping[str, Any] | None = None,
    trainer: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Run:
    """Train a classifier and write its run folder, with the command's defaults. Arguments win over `config`.

    Args:
        train: Short for `data={"train": ...}`.
        backbone: Short for `model={"backbone": ...}`.
        config: A YAML file, the name of a shipped recipe, or several.
        data: The `data` section, as for `ImageDataModule`.
        model: The `model` section, as for `TransferLearningModel`. Either section may name a class of your own
            in `class_path`, with its `init_args`.
        trainer: The `trainer` section, as for Lightning's Trainer.
        settings: The top-level keys: `out`, `seed_everything`, `time_budget`, `resume`, `ckpt_path` and the others.
    """
    sections = {"data": dict(data or {}), "model": dict(model or {}), "trainer": dict(trainer or {})}
    for section, name, value in (("data", "train", train), ("model", "backbone", backbone)):
        if value is not None and sections[section].setdefault(name, value) is not value:
            raise InputError(f"{section}.{name} is given twice: as `{name}`, and in `{section}`.")
    configs = [config] if isinstance(config, str | os.PathLike) else config or []
    overrides = settings | {name: section for name, section in sections.items() if section}
    return launch_fit([f"--config={os.fspath(path)}" for path in configs], overrides)
