"""timm's classifiers, by their own names. timm is imported on use, since it takes seconds."""

import sys
from typing import Any

from torch import Tensor, nn

from finetune import plugins
from finetune.errors import InputError, did_you_mean
from finetune.model import weights

# The arguments with which transformers in timm take any image size.
_ANY_SIZE = {"dynamic_img_size": True, "strict_img_size": False}


def knows(name: str) -> bool:
    import timm

    return bool(timm.is_model(name))


def load(name: str, pretrained: bool | dict[str, Tensor]) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    _check_name(name, pretrained is True)
    arguments = _any_size_arguments(name)
    try:
        module = timm.create_model(name, pretrained=pretrained is True, num_classes=0, **arguments)
    except Exception as error:
        if pretrained is not True:
            raise
        raise weights.download_failed(name, error) from error
    if isinstance(pretrained, dict):
        weights.load_into(module, pretrained, name)
    config = module.pretrained_cfg
    return module, {
        "name": ".".join(filter(None, [config["architecture"], config.get("tag")])),
        "arguments": arguments,
        "mean": list(config["mean"]),
        "std": list(config["std"]),
        "size": list(config["input_size"][-2:]),
        "licence": config.get("license"),
    }


def rebuild(name: str, arguments: dict[str, Any]) -> nn.Module:
    import timm

    _check_name(name, needs_weights=False)
    module: nn.Module = timm.create_model(name, pretrained=False, num_classes=0, **arguments)
    return module


def _check_name(name: str, needs_weights: bool) -> None:
    import timm

    architecture, _, tag = name.partition(".")
    tagged = timm.list_models(f"{architecture}.*", include_tags=True)
    if not timm.is_model(architecture) or (tag and name not in tagged):
        near = did_you_mean(name, tagged or timm.list_models(include_tags=bool(tag)))
        raise InputError(
            f"model.backbone: {name!r} is not a timm model. {near}\n"
            "Other backbones are written torchvision/resnet50, hf/facebook/dinov2-small, or as a class_path."
        )
    if needs_weights and not getattr(timm.get_pretrained_cfg(name), "has_weights", False):
        raise InputError(
            f"model.backbone: timm has no pretrained weights for {name}.\n"
            "Choose another, or set model.pretrained to a weights file or to false."
        )


def _any_size_arguments(name: str) -> dict[str, Any]:
    import timm
    import torch

    family = sys.modules[timm.models.model_entrypoint(name.partition(".")[0]).__module__]
    if not any(hasattr(each, "set_input_size") for each in vars(family).values() if isinstance(each, type)):
        return {}
    with torch.device("meta"):  # only to learn the class, so no weights are made
        accepted = plugins.arguments_of(type(timm.create_model(name)))
    return {argument: value for argument, value in _ANY_SIZE.items() if argument in accepted}
