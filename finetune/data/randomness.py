"""Random numbers that depend only on an image and a few integers, never on order, batches or workers."""

import numpy as np


def uniform(ids: np.ndarray, count: int, *salts: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each uint64 in `ids`."""
    salt = np.random.SeedSequence(salts).generate_state(count, np.uint64)
    # The finaliser of SplitMix64: every input bit reaches every output bit.
    mixed = ids.astype(np.uint64)[:, None] + salt
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((mixed ^ (mixed >> 31)) >> 11) / 2.0**53
