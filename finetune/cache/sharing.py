"""Making a store's rows on several ranks, whose caches may be one folder or several."""

import socket
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from finetune.utils import distributed

if TYPE_CHECKING:
    from finetune.cache.store import Rows

_BYTES_PER_EXCHANGE = 32 * 2**20


def own_share(positions: np.ndarray) -> np.ndarray:
    """A rank's share depends only on the position, so each pass over the images finds what the last one left it."""
    return positions[positions % distributed.world_size() == distributed.rank()]


def from_the_others(rows: "Rows", folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows that others made and our folder lacks, for the first rank that uses it. All must run this to its end."""
    missing = np.flatnonzero(~rows.present)
    places = distributed.all_gather((socket.gethostname(), str(folder)))
    receives = places.index(places[distributed.rank()]) == distributed.rank()
    wanted = np.unique(np.concatenate(distributed.all_gather(missing)))
    step = max(1, _BYTES_PER_EXCHANGE // rows.width)
    has = rows.present
    for start in range(0, len(wanted), step):
        own = own_share(wanted[start : start + step])
        for positions, values in distributed.all_gather((own[has[own]], rows[own[has[own]]])):
            if receives and (lacking := ~has[positions]).any():
                yield positions[lacking], values[lacking]
