"""Inspects a backbone with trial passes: its blocks, where to pool features, and which image sizes it accepts."""

import math

import torch
from torch import Tensor, nn

from finetune.data.decoding import Size
from finetune.data.preprocessing import Normalize, rounded, shaped
from finetune.errors import InputError, first_line
from finetune.model.backbones.loading import BackboneInfo
from finetune.model.blocks import STEM, find_blocks
from finetune.model.freezing import eval_mode
from finetune.model.pooling import OUTPUT, Tap, create_tap, is_spatial
from finetune.model.tracing import ModuleCall, first_tensor, noise_images, trace
from finetune.utils.console import note

# The linear probe's time grows with the cube of the feature count, and neighbouring blocks are largely redundant.
_MAX_FEATURES = 4096
_MIN_TAPS = 4


class Structure:
    """What one traced forward pass shows about a backbone.

    Attributes:
        info: The backbone's description.
        native_size: The image size that it was pretrained at.
        blocks: Its blocks, in depth order.
        spatial_taps: A tap for each block whose output still has spatial positions, by module name.
        taps: The taps that the head can use, in depth order. The last one gives the backbone's final features.
        is_transformer: Some tap's output is a sequence of tokens.
        patch: The side of its patches in pixels, or 1 if it does not cut images into patches.
    """

    def __init__(self, net: nn.Module, info: BackboneInfo, pooling: str = "auto") -> None:
        self.info = info
        self.native_size = (info.size[0], info.size[1])
        calls = self._trace(net)
        self._output_shape = calls[OUTPUT].output.shape
        self.blocks = find_blocks(net, calls)

        final_tap = self._create_final_tap(calls, pooling)
        self.spatial_taps = self._create_spatial_taps(calls, pooling)
        inner_taps = self._list_useful_taps(calls, final_tap)
        self.taps = [*_thin_out(inner_taps, final_tap), final_tap]
        self.is_transformer = any(tap.layout == "tokens" for tap in self.taps)
        self.patch = _find_patch_size(net)

    @property
    def step(self) -> int:
        """The number that automatically chosen image sizes are multiples of."""
        return self.patch if self.patch > 8 else 16

    def fitted_size(self, net: nn.Module, requested: Size, key: str) -> Size:
        """Round a size to whole patches and check that the backbone accepts it. `key` names the setting in errors."""
        size = rounded(requested, self.patch)
        reason = self.explain_refusal(net, size)
        if reason:
            raise InputError(
                f"{key}: {self.info.name} does not take images of {_format_size(size)} ({reason}).\n"
                f"It was trained at {_format_size(self.native_size)}."
            )
        return size

    def automatic_size(self, net: nn.Module, aspect: float, scale: float) -> Size:
        """Choose a size with the native pixel count and the data's aspect ratio, if the backbone accepts one."""
        pixel_count = math.prod(self.native_size) * scale**2
        for multiple in (self.step, 32):
            size = shaped(pixel_count, aspect, multiple)
            if not self.explain_refusal(net, size):
                return size
        note(f"{self.info.name} takes only its own size, so images are resized to {_format_size(self.native_size)}.")
        return self.native_size

    def explain_refusal(self, net: nn.Module, size: Size) -> str | None:
        """Return why the backbone does not accept images of this size, or None if it does."""
        if size == self.native_size:
            return None
        try:
            with eval_mode(net), torch.no_grad():
                output = first_tensor(net(self._make_trial_image(net, size)))
        except Exception as error:
            return first_line(error)
        if output is not None and output.ndim == 2 and output.shape != self._output_shape:
            return "its output's width changes"
        return None

    def _make_trial_image(self, net: nn.Module, size: Size) -> Tensor:
        """Return a batch of one normalised noise image, with the device and dtype of the backbone."""
        normalize = Normalize(self.info.mean, self.info.std)
        images: Tensor = normalize(noise_images(1, size))
        return images.to(next(net.parameters(), images))

    def _trace(self, net: nn.Module) -> dict[str, ModuleCall]:
        """Trace the backbone at its native size, and explain a failure to the user."""
        name = self.info.name
        try:
            calls = trace(net, self._make_trial_image(net, self.native_size))
        except Exception as error:
            raise InputError(
                f"model.backbone: {name} fails on a batch of RGB images of {_format_size(self.native_size)}: "
                f"{first_line(error)}.\nFor another size, give it `pretrained_cfg = {{'input_size': (3, H, W)}}`."
            ) from error
        if OUTPUT not in calls:
            raise InputError(f"model.backbone: {name} must return a tensor of features for each image.")
        return calls

    def _create_final_tap(self, calls: dict[str, ModuleCall], pooling: str) -> Tap:
        """Tap the backbone's output. If that is already pooled and another pooling is wanted, tap the last map."""
        module: str | None = OUTPUT
        if pooling != "auto" and not is_spatial(calls[OUTPUT].output):
            module = self._find_last_spatial_module(calls)
        tap = None
        if module is not None:
            tap = create_tap(module, calls[module].output, pooling)
        if tap is None:
            needed = "class token" if pooling == "token" else "feature map"
            raise InputError(
                f"model.head.pooling: {pooling} needs a {needed}, and {self.info.name} has none. Use auto."
            )
        return tap

    def _find_last_spatial_module(self, calls: dict[str, ModuleCall]) -> str | None:
        for block in reversed(self.blocks):
            for module in reversed(block.modules):
                if is_spatial(calls[module].output):
                    return module
        return None

    def _create_spatial_taps(self, calls: dict[str, ModuleCall], pooling: str) -> dict[str, Tap]:
        taps = {}
        for block in self.blocks:
            if not block.end or not is_spatial(calls[block.end].output):
                continue
            tap = create_tap(block.end, calls[block.end].output, pooling)
            if tap:
                taps[block.end] = tap
        return taps

    def _list_useful_taps(self, calls: dict[str, ModuleCall], final_tap: Tap) -> list[Tap]:
        """Return the spatial taps that can add information to the final one."""
        stem_ends = {block.end for block in self.blocks if block.name == STEM}
        taps = []
        for tap in self.spatial_taps.values():
            # A transformer's stem is a linear map of the pixels with a constant class token, which tells nothing.
            is_transformer_stem = tap.layout == "tokens" and tap.module in stem_ends
            if not is_transformer_stem:
                taps.append(tap)
        if taps and _give_same_features(taps[-1], final_tap, calls):
            taps.pop()
        return taps


def _give_same_features(tap: Tap, other: Tap, calls: dict[str, ModuleCall]) -> bool:
    if tap.width != other.width:
        return False
    features = tap.pool(calls[tap.module].output)
    other_features = other.pool(calls[other.module].output)
    return torch.allclose(features, other_features, rtol=1e-3, atol=1e-5)


def _thin_out(inner_taps: list[Tap], final_tap: Tap) -> list[Tap]:
    """Keep every tap if the features fit the limit, or else every second or third, counted back from the output."""
    deepest_first = inner_taps[::-1]
    for stride in range(1, len(inner_taps) + 1):
        kept = deepest_first[stride - 1 :: stride]
        feature_count = final_tap.width + sum(tap.width for tap in kept)
        tap_count_at_next_stride = len(inner_taps) // (stride + 1) + 1
        if feature_count <= _MAX_FEATURES or tap_count_at_next_stride < _MIN_TAPS:
            return kept[::-1]
    return inner_taps


def _find_patch_size(net: nn.Module) -> int:
    """Return the stride of the first convolution if its windows do not overlap, and otherwise 1."""
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            return module.stride[0] if module.kernel_size == module.stride else 1
    return 1


def _format_size(size: Size) -> str:
    height, width = size
    return f"{height} x {width}"
