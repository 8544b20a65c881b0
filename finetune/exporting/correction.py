"""Removes the systematic part of the error that a quantised backbone causes in the head's outputs."""

from torch import Tensor, nn


class OutputCorrection(nn.Module):
    """Shifts each logit or value by its mean error on some training images. That suits any head."""

    shift: Tensor

    def __init__(self, original: Tensor, quantized: Tensor) -> None:
        super().__init__()
        self.register_buffer("shift", (original - quantized).mean(dim=0))

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs + self.shift
