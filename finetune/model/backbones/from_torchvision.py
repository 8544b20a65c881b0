"""torchvision's classifiers: `torchvision/resnet50`, or `torchvision/resnet50.IMAGENET1K_V1` for other weights."""

import re
from typing import Any

from torch import Tensor, nn

from finetune.errors import InputError, did_you_mean
from finetune.model.backbones import weights

PREFIX = "torchvision/"
_AUXILIARY_HEADS = {"inception_v3": ["AuxLogits"], "googlenet": ["aux1", "aux2"]}


def load(name: str, pretrained: bool | dict[str, Tensor]) -> tuple[nn.Module, dict[str, Any]]:
    from torchvision import models

    architecture, _, tag = name.removeprefix(PREFIX).partition(".")
    known = models.list_models(module=models)
    if architecture not in known:
        near = did_you_mean(name, [PREFIX + each for each in known])
        raise InputError(f"model.backbone: torchvision has no classifier {architecture!r}. {near}".strip())
    choices = models.get_model_weights(architecture).__members__
    if (tag or "DEFAULT") not in choices:
        raise InputError(f"model.backbone: {architecture} has no weights {tag!r}. It has {', '.join(choices)}.")
    chosen = choices[tag or "DEFAULT"]
    transform = chosen.transforms()

    # The builders set these only when they are given weights, so a rebuilt model has to be told.
    arguments: dict[str, Any] = {}
    if architecture in _AUXILIARY_HEADS:
        arguments = {"aux_logits": False, "init_weights": False, "transform_input": pretrained is not False}
    elif architecture.startswith("vit_"):
        arguments = {"image_size": transform.crop_size[0]}

    if pretrained is True:
        try:
            module = _without_classifier(models.get_model(architecture, weights=chosen), architecture)
        except Exception as error:
            raise weights.download_failed(name, error) from error
    else:
        module = rebuild(name, arguments)
        if isinstance(pretrained, dict):
            # DenseNet's published files have `norm.1` where the model has `norm1`.
            renamed = {
                re.sub(r"(denselayer\d+\.\w+)\.([12]\.)", r"\1\2", key): each for key, each in pretrained.items()
            }
            weights.load_into(module, renamed, name)
    return module, {
        "name": f"{PREFIX}{architecture}.{chosen.name}",
        "arguments": arguments,
        "mean": list(transform.mean),
        "std": list(transform.std),
        "size": [transform.crop_size[0], transform.crop_size[-1]],
        "licence": chosen.meta.get("license"),
    }


def rebuild(name: str, arguments: dict[str, Any]) -> nn.Module:
    from torchvision import models

    architecture = name.removeprefix(PREFIX).partition(".")[0]
    return _without_classifier(models.get_model(architecture, **arguments), architecture)


def _without_classifier(module: Any, architecture: str) -> nn.Module:
    """Keep `forward` as it is, and take out only the layer that makes the logits."""
    for head in _AUXILIARY_HEADS.get(architecture, []):
        setattr(module, head, None)
        module.aux_logits = False
    if architecture.startswith("squeezenet"):  # its classifier is a convolution before the pooling
        module.classifier = nn.AdaptiveAvgPool2d(1)
    else:
        last = [name for name, each in module.named_modules() if isinstance(each, nn.Linear)][-1]
        module.set_submodule(last, nn.Identity())
    return module
