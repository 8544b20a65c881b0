"""Where a model looked: each place's share in one output, as gradient times activation near the backbone's end."""

from typing import Any

import torch
from torch import Tensor, nn

from finetune.model.freezing import eval_mode, frozen
from finetune.model.network import Network
from finetune.model.pooling import Tap
from finetune.model.structure import Structure
from finetune.model.tracing import first_tensor


def saliency_maps(network: Network, images: Tensor, directions: Tensor) -> Tensor | None:
    """For each uint8 image, a map from 0 to 1 of what raises the outputs times its row of `directions`.

    None for a backbone that has no places, or passes no gradient.
    """
    net = network.feature_extractor
    structure = Structure(net, network.architecture.backbone)
    # A class token gathers from the patches inside the last block, so a transformer is looked at before that.
    ends = [block.end for block in structure.blocks if block.end and block.end in structure.spatial]
    if not ends:
        return None
    end = ends[-2] if structure.is_transformer and len(ends) > 1 else ends[-1]
    caught: list[Tensor] = []

    def catch(_module: nn.Module, _args: Any, output: Any) -> Any:
        tensor = first_tensor(output)
        assert tensor is not None
        caught.append(tensor.detach().requires_grad_())
        return (caught[0].clone(), *output[1:]) if isinstance(output, tuple) else caught[0].clone()

    device = network.normalize.mean.device
    with net.get_submodule(end).register_forward_hook(catch), eval_mode(network), frozen(network), torch.enable_grad():
        chosen = (network(images.to(device)) * directions.to(device)).sum()
        gradient = torch.autograd.grad(chosen, caught[0], allow_unused=True)[0] if chosen.requires_grad else None
    if gradient is None:
        return None
    activation, gradient = (
        _as_maps(each.detach().float().cpu(), images, structure.spatial[end]) for each in (caught[0], gradient)
    )
    if activation is None or gradient is None:
        return None
    # Against the average place, since a norm after the block makes the plain product zero.
    maps = ((activation - activation.mean(dim=(2, 3), keepdim=True)) * gradient).sum(dim=1, keepdim=True)
    if min(maps.shape[2:]) > 8:  # single patches are noisy
        maps = nn.functional.avg_pool2d(maps, 3, stride=1, padding=1, count_include_pad=False)
    maps = nn.functional.interpolate(maps, images.shape[2:], mode="bicubic").clamp(min=0)[:, 0]
    return maps / maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)


def _as_maps(tensor: Tensor, images: Tensor, tap: Tap) -> Tensor | None:
    """Batch x channels x rows x columns."""
    if tap.layout != "tokens":
        return tensor.permute(0, 3, 1, 2) if tap.layout == "channels_last" else tensor
    patches = tensor[:, tap.special_tokens :]
    rows = round((patches.shape[1] * images.shape[2] / images.shape[3]) ** 0.5)
    return None if patches.shape[1] % rows else patches.transpose(1, 2).unflatten(2, (rows, -1))
