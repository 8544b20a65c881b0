"""Running the frozen part of a network in a chosen arithmetic, and which ones are worth trying on this machine."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.data.decoding import Size
from finetune.model.converted_linears import ConvertedLinears, convert_linears
from finetune.model.cpu_arithmetic import Bf16Linear, Converter, Int8Linear, detect_instructions
from finetune.model.freezing import eval_mode
from finetune.model.network import CachedBatch, Network
from finetune.model.pooling import Tap
from finetune.utils.system import reuse_freed_memory

# An engine's features may differ from those of fp32 by this much of the images' differences from one another.
MAX_DEVIATION = 0.2
# For less than either of these, converting and checking take about as long as they save.
_MIN_PARAMETERS = 3_000_000
_MIN_PIXELS = 100 * 224 * 224  # of all images together
_CPU_PIXELS_PER_BATCH = 8 * 224 * 224


@dataclass(frozen=True)
class Engine:
    """Runs the frozen forward pass in one arithmetic.

    Attributes:
        name: It tells apart all engines that give different results, and is part of every cache key.
        context: The pass runs inside this.
        setting: The value of `model.engine` that asks for it. An engine that only follows the Trainer has none.
        converter: It converts the backbone's linear layers, for an engine that has its own.
    """

    name: str
    context: Callable[[], AbstractContextManager[Any]]
    setting: str | None = None
    converter: Converter | None = None

    def run(self, network: Network, images: Tensor, taps: Sequence[Tap], stop: str | None = None) -> CachedBatch:
        """Run the backbone without gradients, as far as the module named `stop`, and pool `taps` on the way."""
        with eval_mode(network), torch.no_grad(), self.context():
            return network.run_backbone(images, taps, stop=stop)

    def run_rest(self, network: Network, cached: CachedBatch) -> CachedBatch:
        """Run the blocks that follow some cached activations without gradients, and pool the head's taps."""
        with eval_mode(network), torch.no_grad(), self.context():
            return network.continue_backbone(cached)

    def convert(self, network: Network, size: Size) -> "Engine":
        """Return this engine with the network's present weights converted. That takes about as long as a few images.

        The example input is synthetic. So the result depends on the weights alone, and cached features suit any data.
        """
        if self.converter is None:
            return self
        reuse_freed_memory()
        layers = convert_linears(lambda: self.run(network, _make_clouds(2, size), network.fc.taps), self.converter)

        @contextmanager
        def using_converted_layers() -> Iterator[None]:
            with self.context(), ConvertedLinears(layers):
                yield

        return Engine(self.name, using_converted_layers, self.setting)


FP32 = Engine("32-true", nullcontext, "fp32")
_BF16_AUTOCAST = partial(torch.autocast, "cpu", torch.bfloat16)


def default_engine(device: torch.device) -> Engine:
    """Return the precision that a run takes unless it is told otherwise, under Lightning's name for it."""
    if device.type != "cuda":
        return FP32
    if torch.cuda.get_device_capability(device)[0] >= 8:
        return Engine("bf16-mixed", partial(torch.autocast, "cuda", torch.bfloat16))
    return Engine("16-mixed", partial(torch.autocast, "cuda", torch.float16))


def list_fast_engines(network: Network) -> list[Engine]:
    """Return the engines that run this network faster than fp32 on this CPU, with the fastest first."""
    weights = network.normalize.mean
    if weights.device.type != "cpu" or weights.dtype != torch.float32:
        return []
    cpu = detect_instructions()
    engines = []
    if cpu.int8_input_bits and _is_mostly_linear(network.feature_extractor):
        name = f"int8, with {cpu.int8_input_bits}-bit inputs and the rest in {'bf16' if cpu.bf16 else 'fp32'}"
        converter = partial(Int8Linear, input_bits=cpu.int8_input_bits, has_bf16=cpu.bf16)
        engines.append(Engine(name, _BF16_AUTOCAST if cpu.bf16 else nullcontext, "int8", converter))
    if cpu.bf16:
        engines.insert(0 if cpu.amx else len(engines), Engine("bf16", _BF16_AUTOCAST, "bf16", Bf16Linear))
    return engines


def is_large_job(network: Network, image_count: int, size: Size) -> bool:
    """Return whether running this many images is enough work for a faster arithmetic to matter."""
    has_many_pixels = image_count * math.prod(size) >= _MIN_PIXELS
    return has_many_pixels and _count_parameters(network.feature_extractor) >= _MIN_PARAMETERS


def count_cpu_batch(size: Size) -> int:
    """Return how many images of this size a CPU should run at once. Small batches stay in its cache."""
    return max(1, _CPU_PIXELS_PER_BATCH // math.prod(size))


def measure_deviation(features: Tensor, exact: Tensor, taps: Sequence[Tap]) -> float:
    """Return the error in some images' features, relative to how much the images differ, at the worst of the taps.

    This is what a linear probe feels. The cosine would be near 1 even for images that can no longer be told apart.
    """
    widths = [tap.width for tap in taps]
    errors = (features - exact).split(widths, dim=1)
    spreads = (exact - exact.mean(0)).split(widths, dim=1)
    ratios = torch.stack([error.norm() / spread.norm() for error, spread in zip(errors, spreads, strict=True)])
    return float(ratios.nan_to_num(torch.inf).max())


def _make_clouds(count: int, size: Size) -> Tensor:
    """Return fixed noise with structure at every scale. A backbone's activations for it are much like a photo's."""
    generator = torch.Generator().manual_seed(0)
    images = torch.zeros(count, 3, *size)
    for side in (2, 4, 8, 16, 32, 64, 128):
        colour = torch.randn(count, 3, side, side, generator=generator)
        brightness = torch.randn(count, 1, side, side, generator=generator)
        images += functional.interpolate(brightness + colour / 2, size, mode="bilinear") * side**-0.3
    return (128 + 40 * images).clamp(0, 255).byte()


def _is_mostly_linear(backbone: nn.Module) -> bool:
    """Return whether linear layers hold most of the parameters. Convolutions are not run in int8."""
    linear_count = sum(module.weight.numel() for module in backbone.modules() if isinstance(module, nn.Linear))
    return 2 * linear_count > _count_parameters(backbone)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
