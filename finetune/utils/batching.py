"""Taking many items a part at a time, or only some of them."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

Items = TypeVar("Items", bound=Any)


def batched(positions: np.ndarray, size: int = 256) -> Iterator[np.ndarray]:
    return (positions[start : start + size] for start in range(0, len(positions), size))


def subsample(items: Items, most: int) -> Items:
    """At most that many, evenly spaced, of a list, an array or a tensor."""
    return items[:: max(1, -(-len(items) // most))]
