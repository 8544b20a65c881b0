import copy

import pytest
import torch
from torch import nn

from finetune.model.memory_format import use_channels_last


@pytest.mark.parametrize("channels", [3, 4, 7, 12])
def test_a_narrow_strided_pointwise_convolution_gets_the_right_gradient(channels):
    convolution = nn.Conv2d(channels, 8, 1, stride=2)
    exact = copy.deepcopy(convolution).double()
    images = torch.randn(7, channels, 28, 28).contiguous(memory_format=torch.channels_last)
    use_channels_last(convolution)

    outputs = convolution(images)
    assert outputs.is_contiguous()  # checked first, as the channels-last backward pass can crash the process
    outputs.square().mean().backward()
    exact(images.double()).square().mean().backward()
    torch.testing.assert_close(convolution.weight.grad, exact.weight.grad.float())


@pytest.mark.parametrize(("channels", "kernel", "stride"), [(3, 3, 2), (4, 1, 1), (16, 1, 2)])
def test_other_convolutions_run_channels_last(channels, kernel, stride):
    convolution = nn.Conv2d(channels, 8, kernel, stride)
    use_channels_last(convolution)
    assert convolution(torch.randn(2, channels, 8, 8)).is_contiguous(memory_format=torch.channels_last)
