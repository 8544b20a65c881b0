"""Loading a backbone from timm, torchvision, transformers or the user's own code, and building it again offline."""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from finetune.config import instantiate
from finetune.config.serialize import to_plain
from finetune.errors import InputError
from finetune.model.backbones import from_timm, from_torchvision, from_transformers, weights
from finetune.utils.console import note

DEFAULT_BACKBONE = "hf/facebook/dinov2-small"
LIBRARIES: dict[str, ModuleType] = {
    "timm": from_timm,
    "torchvision": from_torchvision,
    "transformers": from_transformers,
}


def library_of(name: str) -> str | None:
    """The library that a backbone's name points to, or None for a class_path."""
    if name.startswith(from_torchvision.PREFIX):
        return "torchvision"
    if name.startswith(from_transformers.PREFIX):
        return "transformers"
    module, dot, _ = name.partition(".")
    if dot and module.isidentifier() and not from_timm.knows(name):
        instantiate.enable_class_paths()
        if module == "__main__" or importlib.util.find_spec(module):
            return None
    return "timm"


@dataclass
class BackboneInfo:
    """All that is needed to build a backbone again and to feed it. Plain values only.

    `library` is timm, torchvision, transformers, class_path, or object for a module handed over in Python.
    """

    library: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])
    size: list[int] = field(default_factory=lambda: [224, 224])
    licence: str | None = None

    @property
    def is_own_code(self) -> bool:
        return self.library in ("class_path", "object")


def load_backbone(backbone: Any, pretrained: bool | str | os.PathLike[str]) -> tuple[nn.Module, BackboneInfo]:
    """The backbone without its classifier. Its weights are what was asked for, or this raises."""
    if isinstance(backbone, os.PathLike) or (isinstance(backbone, str) and Path(backbone).is_file()):
        raise InputError(
            f"model.backbone: {backbone} is a file, which does not say what network it is for.\n"
            f"Name the network in model.backbone, and set model.pretrained to {backbone}."
        )
    state = None if isinstance(pretrained, bool) else weights.read(Path(pretrained).expanduser())
    library = library_of(backbone) if isinstance(backbone, str) else None
    if library:
        module, facts = LIBRARIES[library].load(backbone, pretrained if state is None else state)
        return module, BackboneInfo(library, **facts)
    module, info = _own(backbone)
    if state is not None:
        weights.load_into(module, state, info.name)
    elif pretrained and info.library == "class_path":
        if info.name.startswith(("torchvision.models.", "timm.models.")) and not {"weights", "pretrained"} & {
            *info.arguments
        }:
            raise InputError(
                f"model.backbone: {info.name} would have random weights.\n"
                "Name it as in torchvision/resnet50 or resnet50.a1_in1k, or set model.pretrained to a file or to false."
            )
        note(f"{info.name} has the weights that its constructor gives it. To load a file, set model.pretrained.")
    return module, info


def rebuild_backbone(info: BackboneInfo, given: Any = None) -> nn.Module:
    """The same network with untrained weights. `given` is the module itself, where only Python can supply it."""
    if isinstance(given, nn.Module):
        return given
    if info.library == "object":
        raise InputError(
            f"The backbone was a Python object ({info.name}), which a file cannot hold.\n"
            "Pass a new one as `backbone=`, or train with a class_path."
        )
    if info.library == "class_path":
        return _own({"class_path": info.name, "init_args": info.arguments})[0]
    return LIBRARIES[info.library].rebuild(info.name, info.arguments)


def _own(backbone: Any) -> tuple[nn.Module, BackboneInfo]:
    if isinstance(backbone, nn.Module):
        module, info = backbone, BackboneInfo("object", type(backbone).__name__)
    else:
        spec = instantiate.to_spec(backbone, "model.backbone")
        module = instantiate.instantiate(spec, "model.backbone")
        info = BackboneInfo("class_path", instantiate.path_of(spec["class_path"]), to_plain(spec["init_args"]))
    if not isinstance(module, nn.Module):
        raise InputError(f"model.backbone: {info.name} gave a {type(module).__name__}, not an nn.Module.")
    # timm's way of describing preprocessing serves for anybody's module.
    described: Mapping[str, Any] = getattr(module, "pretrained_cfg", {})
    info.mean, info.std = to_plain(described.get("mean", info.mean)), to_plain(described.get("std", info.std))
    info.size = to_plain(described.get("input_size", info.size))[-2:]
    return module, info
