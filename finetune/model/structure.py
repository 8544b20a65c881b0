"""What a trial pass shows about a backbone: its blocks, where to tap it, and which image sizes it takes."""

import math

import torch
from torch import nn

from finetune.data.decoding import Size
from finetune.data.preprocessing import Normalize, rounded, shaped
from finetune.errors import InputError, first_line
from finetune.model.backbones.loading import BackboneInfo
from finetune.model.blocks import STEM, find_blocks
from finetune.model.freezing import eval_mode
from finetune.model.pooling import OUTPUT, Tap, is_spatial, tap_on
from finetune.model.tracing import first_tensor, noise_images, trace
from finetune.utils.console import note

# The solver's time grows with the cube of the width, and neighbouring blocks say much the same.
_MOST_FEATURES = 4096
_FEWEST_DEPTHS = 4


class Structure:
    def __init__(self, net: nn.Module, info: BackboneInfo, pooling: str = "auto") -> None:
        self.info, self.native_size = info, (info.size[0], info.size[1])
        try:
            calls = trace(net, self._images(net, self.native_size))
        except Exception as error:
            raise InputError(
                f"model.backbone: {info.name} fails on a batch of RGB images of {_shown(self.native_size)}: "
                f"{first_line(error)}.\nFor another size, give it `pretrained_cfg = {{'input_size': (3, H, W)}}`."
            ) from error
        if OUTPUT not in calls:
            raise InputError(f"model.backbone: {info.name} must return a tensor of features for each image.")
        self.blocks, self._output_shape = find_blocks(net, calls), calls[OUTPUT].output.shape

        def tap(module: str) -> Tap | None:
            return tap_on(module, calls[module].output, pooling)

        spatial = [name for block in self.blocks for name in block.modules if is_spatial(calls[name].output)]
        own_way = pooling == "auto" or is_spatial(calls[OUTPUT].output)
        last = tap(OUTPUT) if own_way else tap(spatial[-1]) if spatial else None
        if last is None:
            lacks = "class token" if pooling == "token" else "feature map"
            raise InputError(f"model.head.pooling: {pooling} needs a {lacks}, and {info.name} has none. Use auto.")

        ends = {block.end: block for block in self.blocks if block.end and is_spatial(calls[block.end].output)}
        self.spatial = {end: found for end in ends if (found := tap(end))}  # blocks' ends that still have places
        inner = list(self.spatial.values())
        # A transformer's stem is a linear map of the pixels with a constant class token: nothing to learn from.
        inner = [each for each in inner if not (each.layout == "tokens" and ends[each.module].name == STEM)]
        final = last.pool(calls[last.module].output)
        if inner and inner[-1].width == last.width:
            same = torch.allclose(inner[-1].pool(calls[inner[-1].module].output), final, rtol=1e-3, atol=1e-5)
            inner = inner[:-1] if same else inner
        self.taps = [*_thinned(inner, last), last]
        self.is_transformer = any(each.layout == "tokens" for each in self.taps)

        first = next((each for each in net.modules() if isinstance(each, nn.Conv2d)), None)
        self.patch = first.stride[0] if first and first.kernel_size == first.stride else 1

    def fitted_size(self, net: nn.Module, wanted: Size, key: str) -> Size:
        """`wanted`, moved to whole patches, once the backbone has shown that it takes it."""
        size = rounded(wanted, self.patch)
        if failure := self.failure(net, size):
            raise InputError(
                f"{key}: {self.info.name} does not take images of {_shown(size)} ({failure}).\n"
                f"It was trained at {_shown(self.native_size)}."
            )
        return size

    def automatic_size(self, net: nn.Module, aspect: float, scale: float) -> Size:
        """The backbone's own pixel count in the data's shape, or its own size if it takes no other."""
        pixels = math.prod(self.native_size) * scale**2
        for multiple in (self.step, 32):
            if not self.failure(net, size := shaped(pixels, aspect, multiple)):
                return size
        note(f"{self.info.name} takes only its own size, so images are resized to {_shown(self.native_size)}.")
        return self.native_size

    @property
    def step(self) -> int:
        """Sizes that we choose are multiples of this."""
        return self.patch if self.patch > 8 else 16

    def failure(self, net: nn.Module, size: Size) -> str | None:
        """Why the backbone does not take this size, if it does not."""
        if size == self.native_size:
            return None
        try:
            with eval_mode(net), torch.no_grad():
                output = first_tensor(net(self._images(net, size)))
        except Exception as error:
            return first_line(error)
        changed = output is not None and output.ndim == 2 and output.shape != self._output_shape
        return "its output's width changes" if changed else None

    def _images(self, net: nn.Module, size: Size) -> torch.Tensor:
        images = Normalize(self.info.mean, self.info.std)(noise_images(1, size))
        return images.to(next(net.parameters(), images))


def _thinned(inner: list[Tap], last: Tap) -> list[Tap]:
    """Every tap if they fit, else every second or third, counted back from the output."""
    for stride in range(1, len(inner) + 1):
        kept = inner[::-1][stride - 1 :: stride][::-1]
        depths_if_thinner = len(inner) // (stride + 1) + 1
        if last.width + sum(tap.width for tap in kept) <= _MOST_FEATURES or depths_if_thinner < _FEWEST_DEPTHS:
            return kept
    return inner


def _shown(size: Size) -> str:
    return f"{size[0]} x {size[1]}"
