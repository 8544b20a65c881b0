"""Loads torchvision's classifiers: `torchvision/resnet50`, or `torchvision/resnet50.IMAGENET1K_V1` to pick weights."""

import re
from typing import Any

from torch import nn

from finetune.errors import InputError, did_you_mean
from finetune.model.backbones import weights
from finetune.model.backbones.info import BackboneInfo
from finetune.model.backbones.weights_file import WeightsFile

PREFIX = "torchvision/"
_AUXILIARY_HEADS = {"inception_v3": ["AuxLogits"], "googlenet": ["aux1", "aux2"]}
# DenseNet's published files have `norm.1` where the model has `norm1`.
_OLD_DENSENET_KEY = re.compile(r"(denselayer\d+\.\w+)\.([12]\.)")


def load(name: str, pretrained: weights.Pretrained) -> tuple[nn.Module, BackboneInfo]:
    """Build the model without its classifier, and describe it."""
    from torchvision import models

    architecture, published = _find_published_weights(name)
    transform = published.transforms()

    # torchvision's builders set these only when they load weights, so a rebuilt model has to be told.
    arguments: dict[str, Any] = {}
    if architecture in _AUXILIARY_HEADS:
        arguments["aux_logits"] = False
        arguments["init_weights"] = False
        arguments["transform_input"] = pretrained is not False
    elif architecture.startswith("vit_"):
        arguments["image_size"] = transform.crop_size[0]

    if pretrained is True:
        try:
            module = models.get_model(architecture, weights=published)
            _remove_classifier(module, architecture)
        except Exception as error:
            raise weights.explain_download_error(name, error) from error
    else:
        module = rebuild(name, arguments)
    if isinstance(pretrained, WeightsFile):
        weights.load_weights(module, pretrained, name, rename=lambda key: _OLD_DENSENET_KEY.sub(r"\1\2", key))

    info = BackboneInfo(
        library="torchvision",
        name=f"{PREFIX}{architecture}.{published.name}",
        arguments=arguments,
        mean=list(transform.mean),
        std=list(transform.std),
        size=[transform.crop_size[0], transform.crop_size[-1]],
        licence=published.meta.get("license"),
    )
    return module, info


def rebuild(name: str, arguments: dict[str, Any]) -> nn.Module:
    """Build the model with random weights, from what `load` recorded."""
    from torchvision import models

    architecture, _, _ = name.removeprefix(PREFIX).partition(".")
    module: nn.Module = models.get_model(architecture, **arguments)
    _remove_classifier(module, architecture)
    return module


def _find_published_weights(name: str) -> tuple[str, Any]:
    """Return the architecture that a name refers to, and the member of its weights enum."""
    from torchvision import models

    architecture, _, tag = name.removeprefix(PREFIX).partition(".")
    architectures = models.list_models(module=models)
    if architecture not in architectures:
        suggestion = did_you_mean(name, [PREFIX + known for known in architectures])
        raise InputError(f"model.backbone: torchvision has no classifier {architecture!r}. {suggestion}".strip())
    choices = models.get_model_weights(architecture).__members__
    choice = tag or "DEFAULT"
    if choice not in choices:
        raise InputError(f"model.backbone: {architecture} has no weights {tag!r}. It has {', '.join(choices)}.")
    return architecture, choices[choice]


def _remove_classifier(module: Any, architecture: str) -> None:
    """Remove only the layers that make logits, so that the model's own `forward` still works."""
    for head in _AUXILIARY_HEADS.get(architecture, []):
        setattr(module, head, None)
        module.aux_logits = False
    if architecture.startswith("squeezenet"):  # its classifier is a convolution before the pooling
        module.classifier = nn.AdaptiveAvgPool2d(1)
    else:
        linear_layers = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
        module.set_submodule(linear_layers[-1], nn.Identity())
