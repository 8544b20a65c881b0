"""Routes a network's calls of `linear` to converted copies of its weights. The network itself is never changed.

Consecutive layers that read the same tensor, such as attention's query, key and value, are fused into one. Their input
is then cast or quantised only once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from finetune.model.cpu_arithmetic import Converter, Linear, detect_instructions

_MAX_ATTENTION_SCORES = 2**23  # above this, the fused kernel wins because it never holds them all


@dataclass(frozen=True)
class FusedLinear:
    """One converted layer that stands for one or more of the network's.

    Attributes:
        run: It gives their outputs side by side.
        widths: The width of each one's output, by the id of its weight.
    """

    run: Linear
    widths: dict[int, int]


def convert_linears(run_example: Callable[[], object], converter: Converter) -> dict[int, FusedLinear]:
    """Convert the linear layers that one example pass meets, and return them by the id of their weight."""
    with _Conversion(converter) as conversion:
        run_example()
    conversion.convert_waiting_layers()
    return conversion.layers


class _Conversion(TorchFunctionMode):
    """Watches a pass. Layers wait until one with another input shows that their group is complete."""

    def __init__(self, converter: Converter) -> None:
        super().__init__()
        self.converter = converter
        self.layers: dict[int, FusedLinear] = {}
        self.last_inputs = torch.empty(0)
        self.example = torch.empty(0)  # a copy of them, since the network may change them in place
        self.waiting: dict[int, tuple[Tensor, Tensor | None]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and len(args) == 3:
            inputs, weight, bias = args
            # Anything but a parameter, such as a weight with LoRA merged in, is made anew in each pass.
            is_constant = isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter | None)
            if is_constant and inputs.ndim > 2 and id(weight) not in self.layers:
                if inputs is not self.last_inputs or not torch.equal(inputs, self.example):
                    self.convert_waiting_layers()
                    self.last_inputs, self.example = inputs, inputs.clone()
                self.waiting[id(weight)] = weight, bias
        return function(*args, **(kwargs or {}))

    @torch.no_grad()
    def convert_waiting_layers(self) -> None:
        if not self.waiting:
            return
        weights = [weight for weight, _ in self.waiting.values()]
        biases = [weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in self.waiting.values()]
        fused_weight = weights[0] if len(weights) == 1 else torch.cat(weights)  # `cat` would copy a single one
        with torch.autocast("cpu", enabled=False):
            run = self.converter(fused_weight, torch.cat(biases), self.example)
        widths = {id(weight): len(weight) for weight in weights}
        self.layers |= dict.fromkeys(widths, FusedLinear(run, widths))
        self.waiting = {}


class ConvertedLinears(TorchFunctionMode):
    """Inside this context, the current thread's calls of `linear` go to the layers from `convert_linears`."""

    def __init__(self, layers: dict[int, FusedLinear]) -> None:
        super().__init__()
        self.layers = layers
        self.last_inputs: Tensor | None = None
        self.unclaimed_outputs: dict[int, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear and len(args) == 3 and id(args[1]) in self.layers:
            return self._run_linear(args[0], id(args[1]))
        if function is functional.scaled_dot_product_attention and _suits_plain_attention(args, kwargs):
            query, key, value = args
            scale = kwargs.get("scale") or query.shape[-1] ** -0.5
            scores = (query * scale).bfloat16() @ key.bfloat16().mT
            return scores.softmax(-1) @ value.bfloat16()
        return function(*args, **kwargs)

    def _run_linear(self, inputs: Tensor, weight_id: int) -> Tensor:
        if inputs is not self.last_inputs or weight_id not in self.unclaimed_outputs:
            layer = self.layers[weight_id]
            outputs = layer.run(inputs).split(list(layer.widths.values()), dim=-1)
            self.unclaimed_outputs = dict(zip(layer.widths, outputs, strict=True))
            self.last_inputs = inputs
        return self.unclaimed_outputs.pop(weight_id)


def is_plain_attention(args: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether a call of attention has nothing but a query, a key, a value and a scale."""
    has_options = any(kwargs.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
    return len(args) == 3 and kwargs.get("attn_mask") is None and not has_options


def _suits_plain_attention(args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether two matrix products can replace torch's fused attention, which is slower in bf16 without AMX."""
    if not is_plain_attention(args, kwargs) or not torch.is_autocast_enabled("cpu") or detect_instructions().amx:
        return False
    query, key, _ = args
    return bool(query.shape[:-1].numel() * key.shape[-2] <= _MAX_ATTENTION_SCORES)
