"""Linear layers in bf16 or int8 on an x86 CPU, through the oneDNN kernels that torch ships.

The kernels' names are private to torch, and `tests/model/test_engine.py` holds their contract.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from finetune.utils.system import cpu_family

Linear = Callable[[Tensor], Tensor]
# Converts a layer, given its weight, its bias and an example of its input.
Converter = Callable[[Tensor, Tensor | None, Tensor], Linear]

_ZEN_3_FAMILY = 25  # AMD's later CPUs have higher numbers, and Intel's have lower ones
# Adding 1.5 * 2^23 to a float32 rounds it to an integer, which is then in its lowest byte. A cast is much slower.
_ROUNDING_OFFSET = 1.5 * 2**23
_SMOOTHING_FLOOR = 0.2  # as a fraction of the mean, so that a channel which is idle in the example is not blown up


@dataclass(frozen=True)
class Instructions:
    """The kinds of low-precision arithmetic that are faster than fp32 on this CPU.

    Attributes:
        bf16: It has AVX512-BF16. Without that, bf16 is emulated, and several times slower than fp32.
        amx: It has matrix units, which make bf16 so fast that int8 adds little.
        int8_input_bits: 8 with VNNI. 7 on AMD's Zen 3 with AVX2 alone, whose sums of two products overflow otherwise.
            Else 0, as int8 was no faster than fp32 on the other CPUs without VNNI that were measured.
    """

    bf16: bool = False
    amx: bool = False
    int8_input_bits: int = 0


@cache
def detect_instructions() -> Instructions:
    """Find what this CPU can do, within any limit that ATEN_CPU_CAPABILITY and ONEDNN_MAX_CPU_ISA set."""
    level = torch.backends.cpu.get_cpu_capability()
    if level not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return Instructions()
    features = torch.cpu.get_capabilities()
    bf16 = level == "AVX512" and bool(features.get("avx512_bf16")) and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    int8_input_bits = 8
    if _int8_sums_overflow():
        int8_input_bits = 7 if level == "AVX2" and (cpu_family() or 0) >= _ZEN_3_FAMILY else 0
    return Instructions(bf16, bf16 and bool(features.get("amx_bf16")), int8_input_bits)


def _int8_sums_overflow() -> bool:
    ones = torch.ones(16, 64, dtype=torch.float32, device="cpu")
    product = Int8Linear(ones, None, ones, input_bits=8)(ones)  # every input becomes 255, and every weight 127
    return not torch.allclose(product, torch.full_like(product, 64), rtol=0.01)


class Bf16Linear:
    """A linear layer whose weights are cast, and laid out for the kernel, only once."""

    def __init__(self, weight: Tensor, bias: Tensor | None, example: Tensor) -> None:
        row_count = example.numel() // example.shape[-1]
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16().contiguous(), row_count)
        self.bias = None if bias is None else bias.bfloat16()

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), self.weight, self.bias, "none", [], "")
        return outputs


class Int8Linear:
    """A linear layer in int8, with a scale for each output channel and another for each token.

    The tokens' scales are found as they pass, so an image's result does not depend on the rest of its batch.
    A few input channels of a transformer are far larger than the others, and would use up the 256 levels. So part of
    each channel's size is moved into the weights, as in SmoothQuant (Xiao et al., 2023).
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, example: Tensor, input_bits: int, has_bf16: bool = False
    ) -> None:
        self.bias = weight.new_zeros(len(weight)) if bias is None else bias.detach()
        self.precise: Linear = partial(functional.linear, weight=weight, bias=bias)
        if has_bf16:
            self.precise = Bf16Linear(weight, bias, example[:, 0])
        tokens = example.float().flatten(0, -2)
        input_sizes = _measure_columns(tokens / _measure_rows(tokens))
        self.smoothing = (_measure_columns(weight) / input_sizes).sqrt()
        self.top_level = 2**input_bits - 1
        self.zero_point = _choose_zero_point(tokens * self.smoothing, self.top_level)
        self.offsets = torch.full_like(self.smoothing, _ROUNDING_OFFSET + self.zero_point)

        smoothed = weight / self.smoothing
        scales = _measure_rows(smoothed) / 127
        self.packed = torch.ops.onednn.qlinear_prepack(smoothed.div_(scales).round_().to(torch.int8).contiguous(), None)
        self.scales = scales.flatten()
        self.weight_zero_points = torch.zeros(len(weight), dtype=torch.int64)

    def __call__(self, inputs: Tensor) -> Tensor:
        smoothed = (inputs * self.smoothing).contiguous()
        token_scales = _find_token_scales(smoothed, self.zero_point, self.top_level)
        torch.addcmul(self.offsets, smoothed, token_scales.reciprocal(), out=smoothed)
        quantised = smoothed.view(torch.int32).to(torch.uint8)
        # The input must be unsigned. For a signed one, oneDNN has only a reference kernel on most CPUs.
        outputs: Tensor = torch.ops.onednn.qlinear_pointwise(
            quantised, 1.0, self.zero_point, self.packed, self.scales, self.weight_zero_points, None, 1.0, 0,
            torch.float32, "none", [], "",
        )  # fmt: skip
        torch.addcmul(self.bias, outputs, token_scales, out=outputs)
        if inputs.ndim == 3:
            # In early blocks the class token hardly differs between images, so int8 would round the difference away.
            with torch.autocast("cpu", enabled=False):
                outputs[:, 0] = self.precise(inputs[:, 0].float())
        return outputs


def _choose_zero_point(tokens: Tensor, top_level: int) -> int:
    """Return the level for zero that gives these tokens the finest steps. A GELU's output needs few levels below it."""
    extremes = torch.stack([tokens.amin(-1), tokens.amax(-1)], dim=1)
    candidates = [(top_level + 1) // fraction for fraction in (2, 4, 8, 16)]
    return min(candidates, key=lambda level: float(_find_token_scales(extremes, level, top_level).log().mean()))


def _find_token_scales(tokens: Tensor, zero_point: int, top_level: int) -> Tensor:
    """Return each token's smallest step for which all its values lie between level 0 and the top level."""
    above = tokens.amax(-1, keepdim=True) / (top_level - zero_point)
    below = tokens.amin(-1, keepdim=True) / -zero_point
    return torch.maximum(above, below).clamp_(min=1e-12)


def _measure_rows(matrix: Tensor) -> Tensor:
    """Return the largest magnitude along the last dimension."""
    largest = torch.maximum(matrix.amax(-1, keepdim=True), -matrix.amin(-1, keepdim=True))
    return largest.clamp_(min=1e-12)


def _measure_columns(matrix: Tensor) -> Tensor:
    """Return the root mean square of each column, with a floor."""
    sizes = matrix.square().mean(0).sqrt()
    return sizes.clamp(min=_SMOOTHING_FLOOR * float(sizes.mean()) + 1e-12)
