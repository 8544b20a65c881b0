"""LoRA. The updates live outside the backbone, whose modules and parameter names stay as they are."""

import math

import torch
from torch import Tensor, nn

from finetune.config.model import LoraSettings
from finetune.errors import InputError
from finetune.model.names import check_prefixes, match_prefix


def lora_targets(net: nn.Module, settings: LoraSettings, backbone: str) -> list[str]:
    """The weight matrices under the chosen prefixes that are large enough to have a low-rank update."""
    if not settings.targets:
        return []
    layers = (nn.Linear, nn.Conv2d, nn.MultiheadAttention)
    eligible = [
        name
        for path, module in net.named_modules()
        if isinstance(module, layers)
        for name, weight in module.named_parameters(path, recurse=False)
        if name.endswith("weight") and min(len(weight), weight[0].numel()) > settings.rank
    ]
    if settings.targets != "all":
        check_prefixes(settings.targets, net, "model.lora.targets", backbone)
    found: list[str] = []
    for prefix in [None] if settings.targets == "all" else settings.targets:
        under = [name for name in eligible if prefix is None or match_prefix(name, {prefix: True}, False)]
        if not under:
            raise InputError(
                f"model.lora.targets: {prefix or 'all'!r} holds no linear or convolution weight above rank "
                f"{settings.rank}.\nChoose other layers, or lower model.lora.rank."
            )
        found += under
    return [name for name in eligible if name in found]


class Adapters(nn.Module):
    """For each target weight W, the update W + alpha / rank * up @ down. `up` starts at zero."""

    def __init__(self, net: nn.Module, targets: list[str], settings: LoraSettings) -> None:
        super().__init__()
        self.targets, self.scale = targets, settings.alpha / settings.rank
        self.down, self.up = nn.ParameterList(), nn.ParameterList()
        for weight in map(net.get_parameter, targets):
            down = torch.empty(settings.rank, weight[0].numel())
            self.down.append(nn.init.kaiming_uniform_(down, a=math.sqrt(5)))
            self.up.append(torch.zeros(len(weight), settings.rank))

    def merged(self, net: nn.Module) -> dict[str, Tensor]:
        """The updated weights by name. Training runs on these too, so the saved model is the trained one."""
        weights = map(net.get_parameter, self.targets)
        return {
            name: weight + (self.scale * up @ down).reshape(weight.shape)
            for name, weight, down, up in zip(self.targets, weights, self.down, self.up, strict=True)
        }
