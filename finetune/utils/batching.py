"""Splitting many items into batches, and subsampling them."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

Items = TypeVar("Items", bound=Any)


def batched(indices: np.ndarray, size: int = 256) -> Iterator[np.ndarray]:
    """Yield consecutive slices of `size` indices. The last may be shorter."""
    for start in range(0, len(indices), size):
        yield indices[start : start + size]


def subsample(items: Items, most: int) -> Items:
    """Return at most `most` evenly spaced items of a list, an array or a tensor."""
    step = max(1, math.ceil(len(items) / most))
    return items[::step]
