"""timm's classifiers, by their own names or as `hf-hub:<owner>/<name>[@<revision>]`.

timm is imported on use, since it takes seconds.
"""

import sys
from typing import Any

from torch import Tensor, nn

from finetune.config import instantiate
from finetune.config.serialize import to_plain
from finetune.errors import InputError, did_you_mean
from finetune.model.backbones import hub, weights

HUB_PREFIX = "hf-hub:"
# The arguments with which transformers in timm take any image size.
_ANY_SIZE = {"dynamic_img_size": True, "strict_img_size": False}


def knows(name: str) -> bool:
    import timm

    return bool(timm.is_model(name))


def load(name: str, pretrained: bool | dict[str, Tensor]) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    if name.startswith(HUB_PREFIX):
        arguments = _hub_arguments(name)
        options = _any_size_arguments(arguments["architecture"])
        arguments |= options
    else:
        _check_name(name, pretrained is True)
        arguments = options = _any_size_arguments(name)
    try:
        module = timm.create_model(name, pretrained=pretrained is True, num_classes=0, **options)
    except Exception as error:
        if pretrained is not True:
            raise
        raise weights.download_failed(name, error) from error
    if isinstance(pretrained, dict):
        weights.load_into(module, pretrained, name)
    config = module.pretrained_cfg
    licence = config.get("license")
    if name.startswith(HUB_PREFIX):
        licence = licence or hub.read_licence(name.removeprefix(HUB_PREFIX))
    else:
        name = ".".join(filter(None, [config["architecture"], config.get("tag")]))
    return module, {
        "name": name,
        "arguments": arguments,
        "mean": list(config["mean"]),
        "std": list(config["std"]),
        "size": list(config["input_size"][-2:]),
        "licence": licence,
    }


def rebuild(name: str, arguments: dict[str, Any]) -> nn.Module:
    import timm

    options = dict(arguments)
    architecture = options.pop("architecture", name)
    _check_name(architecture, needs_weights=False)
    module: nn.Module = timm.create_model(architecture, pretrained=False, **options | {"num_classes": 0})
    return module


def _hub_arguments(name: str) -> dict[str, Any]:
    """What a repository's config says of its network, so that it can be built again without the Hub."""
    import timm

    source = name.removeprefix(HUB_PREFIX)
    try:
        config, architecture, model_args = timm.models.load_model_config_from_hf(source)
    except KeyError as error:
        raise InputError(
            f"model.backbone: {name} is not a timm model. For one of transformers, write hf/{source}."
        ) from error
    except Exception as error:
        raise weights.download_failed(name, error) from error
    if not timm.is_model(architecture):
        raise InputError(f"model.backbone: {name} is a {architecture}, which this timm does not know. Upgrade timm.")
    # The rest of a repository's arguments are the factory's own, such as a file to load, and timm ignores them too.
    own = {key: value for key, value in model_args.items() if key not in instantiate.arguments_of(timm.create_model)}
    shape = {key: config[key] for key in ("input_size", "fixed_input_size") if key in config}
    arguments: dict[str, Any] = to_plain({**own, "architecture": architecture, "pretrained_cfg_overlay": shape})
    return arguments


def _check_name(name: str, needs_weights: bool) -> None:
    import timm

    architecture, _, tag = name.partition(".")
    tagged = timm.list_models(f"{architecture}.*", include_tags=True)
    if not timm.is_model(architecture) or (tag and name not in tagged):
        near = did_you_mean(name, tagged or timm.list_models(include_tags=bool(tag)))
        raise InputError(
            f"model.backbone: {name!r} is not a timm model. {near}\n"
            "Other backbones are written torchvision/resnet50, hf/owner/name, hf-hub:owner/name, or as a class_path."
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
        accepted = instantiate.arguments_of(type(timm.create_model(name)))
    return {argument: value for argument, value in _ANY_SIZE.items() if argument in accepted}
