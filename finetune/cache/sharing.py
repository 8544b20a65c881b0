"""Dividing the work of filling the cache between ranks, and exchanging the results.

Ranks on one machine usually share a cache folder. Ranks on different machines may each have their own.
"""

import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from finetune.utils import distributed
from finetune.utils.batching import batched

_BYTES_PER_EXCHANGE = 32 * 2**20


def select_own_share(indices: np.ndarray) -> np.ndarray:
    """Return the indices that this rank computes.

    The owner depends only on the index, so every pass over the images finds what the previous pass left on this rank.
    """
    owners = indices % distributed.world_size()
    return indices[owners == distributed.rank()]


def exchange_rows(
    present: np.ndarray,
    read_rows: Callable[[np.ndarray], np.ndarray],
    width: int,
    folder: Path,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Send this rank's rows to the ranks that lack them, and yield the (indices, rows) that `folder` lacks.

    Every rank must exhaust this generator. Of the ranks that share a folder, only the lowest gets anything to write.

    Args:
        present: A mask of the rows that this rank has.
        read_rows: Returns the rows at some of those indices.
        width: The bytes in a row.
        folder: Where this rank keeps the rows.
    """
    is_writer = _is_lowest_rank_using(folder)
    missing_by_rank = distributed.all_gather(np.flatnonzero(~present))
    missing_anywhere = np.unique(np.concatenate(missing_by_rank))
    rows_per_exchange = max(1, _BYTES_PER_EXCHANGE // width)
    for batch in batched(missing_anywhere, rows_per_exchange):
        own_share = select_own_share(batch)
        to_send = own_share[present[own_share]]
        received = distributed.all_gather((to_send, read_rows(to_send)))
        if not is_writer:
            continue
        for indices, rows in received:
            is_missing = ~present[indices]
            if is_missing.any():
                yield indices[is_missing], rows[is_missing]


def _is_lowest_rank_using(folder: Path) -> bool:
    location = (socket.gethostname(), str(folder))
    locations = distributed.all_gather(location)
    return locations.index(location) == distributed.rank()
