"""Low-rank adaptation (LoRA). The adapters live outside the backbone, so its modules and parameter names stay."""

import math

import torch
from torch import Tensor, nn

from finetune.config.model import LoraSettings
from finetune.errors import InputError
from finetune.model.names import check_prefixes, list_prefixes

_ADAPTABLE_LAYERS = (nn.Linear, nn.Conv2d, nn.MultiheadAttention)


def lora_targets(net: nn.Module, settings: LoraSettings, backbone: str) -> list[str]:
    """Return the names of the weights that get an adapter, in the network's own order."""
    if not settings.targets:
        return []
    adaptable = _find_adaptable_weights(net, settings.rank)
    if settings.targets == "all":
        if not adaptable:
            raise _nothing_to_adapt("all", settings.rank)
        return adaptable

    check_prefixes(settings.targets, net, "model.lora.targets", backbone)
    chosen: set[str] = set()
    for prefix in settings.targets:
        matches = [name for name in adaptable if prefix in list_prefixes(name)]
        if not matches:
            raise _nothing_to_adapt(prefix, settings.rank)
        chosen.update(matches)
    return [name for name in adaptable if name in chosen]


def _find_adaptable_weights(net: nn.Module, rank: int) -> list[str]:
    """Return the names of the weight matrices that are large enough for an update of this rank to be low-rank."""
    names = []
    for path, module in net.named_modules():
        if not isinstance(module, _ADAPTABLE_LAYERS):
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            if name.endswith("weight") and min(_matrix_shape(weight)) > rank:
                names.append(name)
    return names


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    """Return a weight's shape as a matrix, with a convolution's kernel flattened into the columns."""
    return len(weight), weight[0].numel()


def _nothing_to_adapt(prefix: str, rank: int) -> InputError:
    return InputError(
        f"model.lora.targets: {prefix!r} holds no linear or convolution weight above rank {rank}.\n"
        "Choose other layers, or lower model.lora.rank."
    )


class Adapters(nn.Module):
    """The low-rank updates that turn each target weight W into W + alpha / rank * up @ down. `up` starts at zero."""

    def __init__(self, net: nn.Module, targets: list[str], settings: LoraSettings) -> None:
        super().__init__()
        self.targets = targets
        self.scale = settings.alpha / settings.rank
        self.down = nn.ParameterList()
        self.up = nn.ParameterList()
        for name in targets:
            out_features, in_features = _matrix_shape(net.get_parameter(name))
            down = torch.empty(settings.rank, in_features)
            nn.init.kaiming_uniform_(down, a=math.sqrt(5))
            self.down.append(down)
            self.up.append(torch.zeros(out_features, settings.rank))

    def merged(self, net: nn.Module) -> dict[str, Tensor]:
        """Return the updated weights by name. Training runs on these too, so the saved model is the trained one."""
        weights = {}
        for name, down, up in zip(self.targets, self.down, self.up, strict=True):
            weight = net.get_parameter(name)
            update = self.scale * up @ down
            weights[name] = weight + update.reshape(weight.shape)
        return weights
