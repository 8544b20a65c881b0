"""Turn a pretrained backbone and some labelled images into a classifier that you can trust."""

import sys
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finetune.analysis.comparison.api import compare
    from finetune.api import fit
    from finetune.config.data import SizeStep, TableSettings
    from finetune.config.model import (
        DistillSettings,
        FreezeSettings,
        HeadSettings,
        LoraSettings,
        LossTerm,
        RateSettings,
        Stage,
    )
    from finetune.errors import InputError, TrainingError
    from finetune.inference.classifier import Classifier, Embedding, load
    from finetune.inference.predictor import Prediction
    from finetune.model.freezing import freeze, frozen, unfreeze
    from finetune.run_folder import Run
    from finetune.training.datamodule import ImageDataModule
    from finetune.training.module import TransferLearningModel

__all__ = [
    "Classifier",
    "DistillSettings",
    "Embedding",
    "FreezeSettings",
    "HeadSettings",
    "ImageDataModule",
    "InputError",
    "LoraSettings",
    "LossTerm",
    "Prediction",
    "RateSettings",
    "Run",
    "SizeStep",
    "Stage",
    "TableSettings",
    "TrainingError",
    "TransferLearningModel",
    "compare",
    "fit",
    "freeze",
    "frozen",
    "load",
    "unfreeze",
]

# Names load on first use, so that `finetune --help` needs no torch and `finetune.load` no Lightning.
_HOMES = {
    "analysis.comparison.api": ["compare"],
    "api": ["fit"],
    "errors": ["InputError", "TrainingError"],
    "config.data": ["SizeStep", "TableSettings"],
    "inference.classifier": ["Classifier", "Embedding", "load"],
    "inference.predictor": ["Prediction"],
    "model.freezing": ["freeze", "frozen", "unfreeze"],
    "run_folder": ["Run"],
    "training.datamodule": ["ImageDataModule"],
    "training.module": ["TransferLearningModel"],
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("finetune-vision")
    if name not in __all__:
        raise AttributeError(f"module 'finetune' has no attribute {name!r}")
    if "ipykernel" in sys.modules:  # in a notebook, tqdm would ask for widgets that we do not use
        with warnings.catch_warnings(action="ignore"):
            import_module("tqdm.auto")
    home = next((module for module, names in _HOMES.items() if name in names), "config.model")
    return getattr(import_module(f"finetune.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
