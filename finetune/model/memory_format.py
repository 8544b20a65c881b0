"""Running a backbone's convolutions in channels-last memory format, which is faster wherever it is safe."""

import torch
from torch import Tensor, nn

_CHANNELS_PER_VECTOR = 16  # with AVX-512; AVX2 has 8


def use_channels_last(backbone: nn.Module) -> None:
    """Convert the convolutions in place, except those that a CPU would then train wrongly."""
    for module in backbone.modules():
        if not isinstance(module, nn.Conv2d):
            continue
        if _overruns_buffer(module):
            module.register_forward_pre_hook(_train_channels_first)
        else:
            module.to(memory_format=torch.channels_last)


def _overruns_buffer(convolution: nn.Conv2d) -> bool:
    """Return whether oneDNN writes past a buffer in the channels-last weight gradient of this convolution.

    That gives a wrong gradient, a hang or a crash: https://github.com/uxlfoundation/oneDNN/issues/6035
    """
    is_narrow = convolution.in_channels // convolution.groups < _CHANNELS_PER_VECTOR
    return is_narrow and convolution.kernel_size == (1, 1) and convolution.stride != (1, 1)


def _train_channels_first(convolution: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    if torch.is_grad_enabled() and inputs[0].is_cpu:
        return (inputs[0].clone(memory_format=torch.contiguous_format),)
    return inputs
