"""Computes saliency maps, as gradient times activation near the end of the backbone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.model.freezing import eval_mode, frozen
from finetune.model.network import Network
from finetune.model.pooling import Tap
from finetune.model.tracing import first_tensor

_MAX_UNSMOOTHED_SIDE = 8  # in finer maps, single positions are noisy


def saliency_maps(network: Network, images: Tensor, output_weights: Tensor) -> Tensor | None:
    """Return, for each uint8 image, a map from 0 to 1 of the regions that raise a weighted sum of its outputs.

    `output_weights` has one row per image. The result is None if the backbone has no spatial positions, or passes no
    gradient.
    """
    tap = _choose_tap(network)
    if tap is None:
        return None
    activation, gradient = _compute_gradient(network, tap.module, images, output_weights)
    if gradient is None:
        return None
    image_size = images.shape[2:]
    activation_maps = _to_feature_maps(activation, tap, image_size)
    gradient_maps = _to_feature_maps(gradient, tap, image_size)
    if activation_maps is None or gradient_maps is None:
        return None

    # Activations are taken relative to their spatial mean, since a norm after the block makes the plain product zero.
    centred = activation_maps - activation_maps.mean(dim=(2, 3), keepdim=True)
    maps = (centred * gradient_maps).sum(dim=1, keepdim=True)
    if min(maps.shape[2:]) > _MAX_UNSMOOTHED_SIDE:
        maps = functional.avg_pool2d(maps, 3, stride=1, padding=1, count_include_pad=False)
    maps = functional.interpolate(maps, image_size, mode="bicubic")
    maps = maps.clamp(min=0)[:, 0]
    peaks = maps.amax(dim=(1, 2), keepdim=True)
    return maps / peaks.clamp(min=1e-12)


def _choose_tap(network: Network) -> Tap | None:
    """Choose the deepest block whose spatial positions still affect the output."""
    structure = network.find_structure()
    taps = list(structure.spatial_taps.values())
    if not taps:
        return None
    # A class token attends to the patches inside the last block, so a transformer is tapped before that.
    if structure.is_transformer and len(taps) > 1:
        return taps[-2]
    return taps[-1]


def _compute_gradient(
    network: Network,
    module_name: str,
    images: Tensor,
    output_weights: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Return one module's activation, and the gradient of the weighted outputs with respect to it."""
    activations: list[Tensor] = []

    def start_graph(_module: nn.Module, _args: Any, output: Any) -> Any:
        tensor = first_tensor(output)
        assert tensor is not None
        activations.append(tensor.detach().requires_grad_())
        replacement = activations[0].clone()  # later layers may change it in place
        if isinstance(output, tuple):
            return (replacement, *output[1:])
        return replacement

    device = network.normalize.mean.device
    module = network.feature_extractor.get_submodule(module_name)
    gradient = None
    with (
        module.register_forward_hook(start_graph),
        eval_mode(network),
        frozen(network),
        torch.enable_grad(),
    ):
        outputs = network(images.to(device))
        objective = (outputs * output_weights.to(device)).sum()
        if objective.requires_grad:
            (gradient,) = torch.autograd.grad(objective, activations[0], allow_unused=True)
    return activations[0], gradient


def _to_feature_maps(tensor: Tensor, tap: Tap, image_size: torch.Size) -> Tensor | None:
    """Rearrange a tap's output as (batch, channels, rows, columns). Return None for tokens that form no grid."""
    tensor = tensor.detach().float().cpu()
    if tap.layout == "channels_last":
        return tensor.permute(0, 3, 1, 2)
    if tap.layout != "tokens":
        return tensor
    patches = tensor[:, tap.special_tokens :]
    patch_count = patches.shape[1]
    height, width = image_size
    row_count = round((patch_count * height / width) ** 0.5)
    if patch_count % row_count:
        return None
    return patches.transpose(1, 2).unflatten(2, (row_count, -1))
