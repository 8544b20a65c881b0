"""Stateless random numbers, which do not depend on the order of the images, the batching or the workers."""

import numpy as np


def stateless_uniform(ids: np.ndarray, count: int, *seeds: int) -> np.ndarray:
    """Return `count` numbers in [0, 1) for every uint64 in `ids`. A row depends only on its id and the seeds."""
    seed_sequence = np.random.SeedSequence(seeds)
    offsets = seed_sequence.generate_state(count, np.uint64)
    id_column = ids.astype(np.uint64)[:, None]
    bits = id_column + offsets
    # This is the finalizer of SplitMix64, in which every input bit affects every output bit.
    bits ^= bits >> 30
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> 27
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> 31
    # A float64 holds 53 bits exactly.
    return (bits >> 11) / 2.0**53
