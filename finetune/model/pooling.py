"""Pools the outputs of a backbone's modules into feature vectors. Each module that is pooled is called a tap."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

OUTPUT = ""  # the module name of the tap on the backbone's own output

Layout = Literal["vector", "channels_first", "channels_last", "tokens"]

_SPATIAL_DIMS = {
    "channels_first": (2, 3),
    "channels_last": (1, 2),
    "tokens": (1,),
}


@dataclass(frozen=True)
class Tap:
    """A module whose output is pooled into the head's features. Saved models store the field names.

    Attributes:
        module: The module's name in the backbone.
        layout: The order of the dimensions in its output.
        pooling: The value of `model.head.pooling`.
        width: The number of features after pooling.
        special_tokens: The number of class and register tokens before the patch tokens.
        non_negative: The output is never negative, as after a ReLU.
    """

    module: str
    layout: Layout
    pooling: str
    width: int
    special_tokens: int = 0
    non_negative: bool = False

    def pool(self, output: Tensor) -> Tensor:
        """Reduce the module's output to one vector per image."""
        # The clones are there because the backbone may go on to change its tensor in place.
        if self.layout == "vector":
            return output.flatten(1).clone()
        spatial_dims = _SPATIAL_DIMS[self.layout]
        patches = output
        parts = []
        if self.special_tokens:
            patches = output[:, self.special_tokens :]
            if self.pooling in ("auto", "token"):
                parts.append(output[:, 0])
        if self.pooling in ("auto", "avg", "avgmax"):
            parts.append(patches.mean(spatial_dims))
        if self.pooling in ("max", "avgmax"):
            parts.append(patches.clone().amax(spatial_dims))
        return torch.cat(parts, dim=1)


def is_spatial(output: Tensor) -> bool:
    """Return whether the output for one image still has spatial positions to pool over."""
    if output.ndim not in (3, 4) or len(output) != 1:
        return False
    long_dims = [size for size in output.shape[1:] if size > 1]
    return len(long_dims) > 1


def create_tap(module: str, output: Tensor, pooling: str) -> Tap | None:
    """Create a module's tap from its output for one square image. Return None if it cannot be pooled that way."""
    layout = _detect_layout(output)
    special_tokens = 0
    if layout == "tokens":
        token_count = output.shape[1]
        special_tokens = token_count - math.isqrt(token_count) ** 2  # the patches form a square
    if pooling == "token" and not special_tokens:
        return None
    tap = Tap(
        module,
        layout,
        pooling,
        width=0,
        special_tokens=special_tokens,
        non_negative=bool(output.min() >= 0),
    )
    return replace(tap, width=tap.pool(output).shape[1])


def _detect_layout(output: Tensor) -> Layout:
    """Tell the layout of an output for a square image, whose height and width are the two equal dimensions."""
    if output.ndim == 3:
        return "tokens"
    if output.ndim != 4:
        return "vector"
    _, first, second, third = output.shape
    if first == second != third:
        return "channels_last"
    return "channels_first"
