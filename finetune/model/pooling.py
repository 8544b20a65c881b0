"""Taps: the places in a backbone whose outputs are pooled into the head's features."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

OUTPUT = ""  # the tap on the backbone's own output

Layout = Literal["vector", "channels_first", "channels_last", "tokens"]


@dataclass(frozen=True)
class Tap:
    """`special_tokens` counts the class and register tokens before the patches."""

    module: str
    layout: Layout
    pooling: str
    width: int
    special_tokens: int = 0
    non_negative: bool = False

    def pool(self, output: Tensor) -> Tensor:
        if self.layout == "vector":
            return output.flatten(1).clone()  # the backbone may go on to change its tensor in place
        places = {"channels_first": (2, 3), "channels_last": (1, 2), "tokens": (1,)}[self.layout]
        patches = output[:, self.special_tokens :] if self.special_tokens else output
        parts = []
        if self.special_tokens and self.pooling in ("auto", "token"):
            parts.append(output[:, 0])
        if self.pooling in ("auto", "avg", "avgmax"):
            parts.append(patches.mean(places))
        if self.pooling in ("max", "avgmax"):
            parts.append(patches.clone().amax(places))
        return torch.cat(parts, dim=1)


def is_spatial(output: Tensor) -> bool:
    """Whether the output for one image still has places to pool over."""
    return output.ndim in (3, 4) and len(output) == 1 and sum(side > 1 for side in output.shape[1:]) > 1


def tap_on(module: str, output: Tensor, pooling: str) -> Tap | None:
    """The tap for a module, from its output for one square image. None if it cannot be pooled that way."""
    layout: Layout = "vector"
    special = 0
    if output.ndim == 4:
        layout = "channels_last" if output.shape[1] == output.shape[2] != output.shape[3] else "channels_first"
    elif output.ndim == 3:
        layout = "tokens"
        special = output.shape[1] - math.isqrt(output.shape[1]) ** 2
    if pooling == "token" and not special:
        return None
    width = Tap(module, layout, pooling, 0, special).pool(output).shape[1]
    return Tap(module, layout, pooling, width, special, non_negative=bool(output.min() >= 0))
