"""Loads timm's models, by their own names or as `hf-hub:<owner>/<name>[@<revision>]`.

Each function imports timm itself, because importing it takes seconds.
"""

import sys
from typing import Any

import torch
from torch import nn

from finetune.config import instantiate
from finetune.config.serialize import to_plain
from finetune.errors import InputError, did_you_mean
from finetune.model.backbones import hub, weights
from finetune.model.backbones.info import BackboneInfo
from finetune.model.backbones.weights_file import WeightsFile

HUB_PREFIX = "hf-hub:"
PREFIX = HUB_PREFIX  # timm's own names need none, as it is the default library
# The arguments that let timm's transformers accept any image size.
DYNAMIC_SIZE_ARGUMENTS = {"dynamic_img_size": True, "strict_img_size": False}


def is_model(name: str) -> bool:
    """Return whether timm has an architecture of this name."""
    import timm

    return bool(timm.is_model(name))


def load(name: str, pretrained: weights.Pretrained) -> tuple[nn.Module, BackboneInfo]:
    """Build the model without its classifier, and describe it."""
    is_from_hub = name.startswith(HUB_PREFIX)
    if is_from_hub:
        hub_arguments = _read_hub_arguments(name)
        size_arguments = _find_dynamic_size_arguments(hub_arguments["architecture"])
    else:
        _check_name(name, needs_weights=pretrained is True)
        hub_arguments = {}
        size_arguments = _find_dynamic_size_arguments(name)
    module = _create_model(name, pretrained, size_arguments)

    config = module.pretrained_cfg
    licence = config.get("license")
    if is_from_hub:
        licence = licence or hub.read_licence(name.removeprefix(HUB_PREFIX))
    elif config.get("tag"):
        name = f"{config['architecture']}.{config['tag']}"
    else:
        name = config["architecture"]
    info = BackboneInfo(
        library="timm",
        name=name,
        arguments=hub_arguments | size_arguments,
        mean=list(config["mean"]),
        std=list(config["std"]),
        size=list(config["input_size"][-2:]),
        licence=licence,
    )
    return module, info


def rebuild(name: str, arguments: dict[str, Any], class_count: int = 0) -> nn.Module:
    """Build the model with random weights, from what `load` recorded. A `class_count` adds timm's classifier."""
    import timm

    options: dict[str, Any] = arguments | {"num_classes": class_count}
    architecture = options.pop("architecture", name)
    _check_name(architecture, needs_weights=False)
    module: nn.Module = timm.create_model(architecture, pretrained=False, **options)
    return module


def _create_model(name: str, pretrained: weights.Pretrained, arguments: dict[str, Any]) -> Any:
    """Build the model with the requested weights."""
    import timm

    if pretrained is True:
        try:
            return timm.create_model(name, pretrained=True, num_classes=0, **arguments)
        except Exception as error:
            raise weights.explain_download_error(name, error) from error
    module = timm.create_model(name, pretrained=False, num_classes=0, **arguments)
    if isinstance(pretrained, WeightsFile):
        weights.load_weights(module, pretrained, name)
    return module


def _read_hub_arguments(name: str) -> dict[str, Any]:
    """Read the architecture from a repository's config, so that the model can be rebuilt without the Hub."""
    import timm

    source = name.removeprefix(HUB_PREFIX)
    try:
        config, architecture, model_args = timm.models.load_model_config_from_hf(source)
    except KeyError as error:
        raise InputError(
            f"model.backbone: {name} is not a timm model. For one of transformers, write hf/{source}."
        ) from error
    except Exception as error:
        raise weights.explain_download_error(name, error) from error
    if not timm.is_model(architecture):
        raise InputError(f"model.backbone: {name} is a {architecture}, which this timm does not know. Upgrade timm.")

    # A repository may not set the arguments of `create_model` itself, such as a file to load. timm ignores them too.
    factory_arguments = instantiate.arguments_of(timm.create_model)
    arguments = {key: value for key, value in model_args.items() if key not in factory_arguments}
    size_config = {key: config[key] for key in ("input_size", "fixed_input_size") if key in config}
    arguments["architecture"] = architecture
    arguments["pretrained_cfg_overlay"] = size_config
    return dict(to_plain(arguments))


def _check_name(name: str, needs_weights: bool) -> None:
    """Raise an error with suggestions unless timm knows the model, its tag and, if needed, its weights."""
    import timm

    architecture, _, tag = name.partition(".")
    tagged_names = timm.list_models(f"{architecture}.*", include_tags=True)
    is_unknown_tag = tag and name not in tagged_names
    if not timm.is_model(architecture) or is_unknown_tag:
        known_names = tagged_names or timm.list_models(include_tags=bool(tag))
        raise InputError(
            f"model.backbone: {name!r} is not a timm model. {did_you_mean(name, known_names)}\n"
            "Other backbones are written torchvision/resnet50, hf/owner/name, hf-hub:owner/name, or as a class_path."
        )
    if needs_weights and not getattr(timm.get_pretrained_cfg(name), "has_weights", False):
        raise InputError(
            f"model.backbone: timm has no pretrained weights for {name}.\n"
            "Choose another, or set model.pretrained to a weights file or to false."
        )


def _find_dynamic_size_arguments(name: str) -> dict[str, Any]:
    """Return the arguments that make this model accept any image size. Most convolutional networks need none."""
    import timm

    architecture = name.partition(".")[0]
    family = sys.modules[timm.models.model_entrypoint(architecture).__module__]
    family_classes = [member for member in vars(family).values() if isinstance(member, type)]
    if not any(hasattr(member, "set_input_size") for member in family_classes):
        return {}
    with torch.device("meta"):  # only the class is needed, so no weights are allocated
        model_class = type(timm.create_model(name))
    accepted = instantiate.arguments_of(model_class)
    return {key: value for key, value in DYNAMIC_SIZE_ARGUMENTS.items() if key in accepted}
