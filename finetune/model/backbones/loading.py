"""Loads a backbone from timm, torchvision, transformers or the user's own code, and rebuilds it offline."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from finetune.config import instantiate
from finetune.config.serialize import to_plain
from finetune.errors import InputError
from finetune.model.backbones import from_timm, from_torchvision, from_transformers, weights
from finetune.model.backbones.info import BackboneInfo
from finetune.model.backbones.weights_file import WeightsFile, read_weights_file
from finetune.utils.console import note

DEFAULT_BACKBONE = "hf/facebook/dinov2-small"
# Each key is the name that pip knows the library by, because its installed version is part of the cache key.
LIBRARIES: dict[str, ModuleType] = {
    "timm": from_timm,
    "torchvision": from_torchvision,
    "transformers": from_transformers,
}


def load_backbone(backbone: Any, pretrained: bool | str | os.PathLike[str]) -> tuple[nn.Module, BackboneInfo]:
    """Return the backbone without its classifier. It has exactly the requested weights, or this raises an error.

    Args:
        backbone: A model's name in a library, a class_path with optional init_args, or a module.
        pretrained: True for the published weights, False for random ones, or the path of a weights file.
    """
    is_name = isinstance(backbone, str)
    if isinstance(backbone, os.PathLike) or (is_name and Path(backbone).is_file()):
        raise InputError(
            f"model.backbone: {backbone} is a file, which does not say what network it is for.\n"
            f"Name the network in model.backbone, and set model.pretrained to {backbone}."
        )
    requested = _resolve_pretrained(pretrained)

    library = _find_library(backbone) if is_name else None
    if library:
        return LIBRARIES[library].load(backbone, requested)

    module, info = _build_custom_backbone(backbone)
    if isinstance(requested, WeightsFile):
        weights.load_weights(module, requested, info.name)
    elif requested and info.library == "class_path":
        _check_constructor_weights(info)
    return module, info


def rebuild_backbone(info: BackboneInfo, given: Any = None) -> nn.Module:
    """Build the same network with random weights. A backbone that was a Python object must be `given` again."""
    if isinstance(given, nn.Module):
        return given
    if info.library == "object":
        raise InputError(
            f"The backbone was a Python object ({info.name}), which a file cannot hold.\n"
            "Pass a new one as `backbone=`, or train with a class_path."
        )
    if info.library == "class_path":
        module, _ = _build_custom_backbone({"class_path": info.name, "init_args": info.arguments})
        return module
    return LIBRARIES[info.library].rebuild(info.name, info.arguments)


def _resolve_pretrained(pretrained: bool | str | os.PathLike[str]) -> weights.Pretrained:
    """Read the weights file that `model.pretrained` names, if it names one."""
    if isinstance(pretrained, bool):
        return pretrained
    return read_weights_file(Path(pretrained).expanduser())


def _find_library(name: str) -> str | None:
    """Return the library that a backbone's name refers to, or None if the name is a class_path."""
    for library, loader in LIBRARIES.items():
        if name.startswith(loader.PREFIX):
            return library
    # A name without a prefix is timm's or a class_path. Both can have a dot, as in resnet18.a1_in1k.
    module_name, dot, _ = name.partition(".")
    if dot and module_name.isidentifier() and not from_timm.is_model(name):
        instantiate.enable_class_paths()
        if module_name == "__main__" or importlib.util.find_spec(module_name):
            return None
    return "timm"


def _build_custom_backbone(backbone: Any) -> tuple[nn.Module, BackboneInfo]:
    """Build and describe a backbone that is given as a class_path, or only describe one that is a module."""
    if isinstance(backbone, nn.Module):
        module = backbone
        info = BackboneInfo(library="object", name=type(backbone).__name__)
    else:
        spec = instantiate.to_spec(backbone, "model.backbone")
        module = instantiate.instantiate(spec, "model.backbone")
        info = BackboneInfo(
            library="class_path",
            name=instantiate.path_of(spec["class_path"]),
            arguments=to_plain(spec["init_args"]),
        )
    if not isinstance(module, nn.Module):
        raise InputError(f"model.backbone: {info.name} gave a {type(module).__name__}, not an nn.Module.")

    # Any module can describe its preprocessing in the way that timm's models do.
    config: Mapping[str, Any] = getattr(module, "pretrained_cfg", {})
    info.mean = to_plain(config.get("mean", info.mean))
    info.std = to_plain(config.get("std", info.std))
    info.size = to_plain(config.get("input_size", info.size))[-2:]
    return module, info


def _check_constructor_weights(info: BackboneInfo) -> None:
    """Handle `pretrained: true` for a class_path, where only the constructor can supply weights."""
    is_library_model = info.name.startswith(("torchvision.models.", "timm.models."))
    asks_for_weights = "weights" in info.arguments or "pretrained" in info.arguments
    if is_library_model and not asks_for_weights:
        raise InputError(
            f"model.backbone: {info.name} would have random weights.\n"
            "Name it as in torchvision/resnet50 or resnet50.a1_in1k, or set model.pretrained to a file or to false."
        )
    note(f"{info.name} has the weights that its constructor gives it. To load a file, set model.pretrained.")
