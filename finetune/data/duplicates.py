"""Finds near-duplicate images: copies that were resized, saved again or brightened.

Every image is reduced to a small thumbnail. Random projections (locality-sensitive hashing) turn a thumbnail into
several sort keys, under which similar thumbnails tend to be neighbours. Only neighbours are compared, first by their
keys and then by their thumbnails, so the time grows about linearly with the number of images.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from finetune.data.preprocessing import resize
from finetune.utils.batching import batched

_THUMBNAIL_SIDE = 12
THUMBNAIL_BYTES = 3 * _THUMBNAIL_SIDE * _THUMBNAIL_SIDE

_KEY_COUNT = 12
_BITS_PER_KEY = 32
_NEIGHBOURS_PER_KEY = 6
_MAX_HAMMING_DISTANCE = 0.15 * _KEY_COUNT * _BITS_PER_KEY

_MAX_DISTANCE = 0.1  # the root-mean-square difference of two copies, in units of their own contrast
_CONTRAST_FLOOR = 2.0  # grey levels added to the contrast, so that the noise in a blank image is not amplified
_MAX_COLOUR_SHIFT = 40.0  # grey levels by which the mean colours of two copies may differ
_BATCH_SIZE = 4096

# If a group exceeds both limits, its images are similar because the camera is fixed, and not because they are copies.
_MAX_GROUP_FRACTION = 0.1
_MAX_GROUP_SIZE = 20

ThumbnailLoader = Callable[[np.ndarray], np.ndarray]  # returns the rows of `compute_thumbnails` at some indices


def compute_thumbnails(images: Tensor) -> np.ndarray:
    """Return a flattened uint8 thumbnail for every image of a batch."""
    thumbnails = resize(images, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return thumbnails.flatten(1).numpy()


def duplicate_groups(ids: np.ndarray, load_thumbnails: ThumbnailLoader) -> np.ndarray:
    """Return, for every image, the smallest id among its copies. Images that share an id are identical files."""
    unique_ids, first_indices, inverse = np.unique(ids, return_index=True, return_inverse=True)

    def load_unique(indices: np.ndarray) -> np.ndarray:
        return load_thumbnails(first_indices[indices])

    count = len(unique_ids)
    pairs = _find_candidate_pairs(count, load_unique)
    distances = np.empty(len(pairs), dtype=np.float32)
    for batch in batched(np.arange(len(pairs)), _BATCH_SIZE):
        left = load_unique(pairs[batch, 0])
        right = load_unique(pairs[batch, 1])
        distances[batch] = _compute_distances(left, right)
    roots = _group_close_pairs(count, pairs, distances)
    return unique_ids[roots][inverse]


def find_connected_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return, for each of `count` nodes, the smallest node that a chain of `pairs` connects it to."""
    roots = np.arange(count)
    while True:
        left_roots, right_roots = roots[pairs].T
        is_unmerged = left_roots != right_roots
        pairs = pairs[is_unmerged]
        if not len(pairs):
            return roots
        # Attach the larger root of every pair to the smaller one, then point every node straight at its root.
        pair_roots = roots[pairs]
        larger_roots = pair_roots.max(axis=1)
        smaller_roots = pair_roots.min(axis=1)
        np.minimum.at(roots, larger_roots, smaller_roots)
        while not np.array_equal(roots[roots], roots):
            roots = roots[roots]


def joined(ids: np.ndarray, *groupings: np.ndarray) -> np.ndarray:
    """Merge several groupings of the same images. Return, for every image, the smallest id in its merged group."""
    indices = np.arange(len(ids))
    pairs = []
    for groups in groupings:
        _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
        first_of_group = first_indices[inverse]
        pairs.append(np.stack([indices, first_of_group], axis=1))
    all_pairs = np.concatenate(pairs)
    roots = find_connected_components(len(ids), all_pairs)
    smallest_ids = ids.copy()
    np.minimum.at(smallest_ids, roots, ids)
    return smallest_ids[roots]


def _standardize(thumbnails: np.ndarray) -> tuple[Tensor, Tensor]:
    """Split thumbnails into their patterns, at zero mean and a standard contrast, and their mean colours."""
    pixels = torch.from_numpy(thumbnails).float()
    pixels = pixels.view(len(thumbnails), 3, -1)
    mean_colours = pixels.mean(dim=2, keepdim=True)
    patterns = (pixels - mean_colours).flatten(1)
    contrast = patterns.std(dim=1, keepdim=True) + _CONTRAST_FLOOR
    return patterns / contrast, mean_colours[:, :, 0]


def _compute_hashes(count: int, load_thumbnails: ThumbnailLoader) -> np.ndarray:
    """Return, as packed bits, the side of each of a fixed set of random hyperplanes that every thumbnail lies on."""
    generator = torch.Generator().manual_seed(0)
    hyperplanes = torch.randn(THUMBNAIL_BYTES, _KEY_COUNT * _BITS_PER_KEY, generator=generator)

    # What all images have in common would give them all the same keys, so the mean is subtracted. It is shrunk
    # towards zero because the mean of only a few images may equal one of them.
    sample_indices = np.arange(min(count, _BATCH_SIZE))
    sample, _ = _standardize(load_thumbnails(sample_indices))
    centre = sample.sum(dim=0) / (len(sample) + 10)

    hashes = []
    for batch in batched(np.arange(count), _BATCH_SIZE):
        patterns, _ = _standardize(load_thumbnails(batch))
        projections = (patterns - centre) @ hyperplanes
        bits = (projections > 0).numpy()
        hashes.append(np.packbits(bits, axis=1))
    return np.concatenate(hashes)


def _find_candidate_pairs(count: int, load_thumbnails: ThumbnailLoader) -> np.ndarray:
    """Return the pairs of indices that are neighbours under some key, and whose whole hashes are close."""
    hashes = _compute_hashes(count, load_thumbnails)
    # A pair is encoded as one integer, so that `np.unique` can drop the repeats.
    pair_codes = np.empty(0, dtype=np.int64)
    for keys in hashes.view(">u4").T:
        order = keys.argsort(kind="stable")
        sorted_hashes = hashes[order].view(np.uint64)
        found = [pair_codes]
        for offset in range(1, _NEIGHBOURS_PER_KEY + 1):
            differing_bits = sorted_hashes[offset:] ^ sorted_hashes[:-offset]
            hamming_distances = np.bitwise_count(differing_bits).sum(axis=1)
            close = np.flatnonzero(hamming_distances <= _MAX_HAMMING_DISTANCE)
            left = order[close]
            right = order[close + offset]
            smaller = np.minimum(left, right)
            larger = np.maximum(left, right)
            found.append(smaller * count + larger)
        pair_codes = np.unique(np.concatenate(found))
    smaller, larger = np.divmod(pair_codes, count)
    return np.stack([smaller, larger], axis=1)


def _compute_distances(left: np.ndarray, right: np.ndarray) -> Tensor:
    """Return the distance between the thumbnails of every pair. It is infinite if their colours differ."""
    left_patterns, left_colours = _standardize(left)
    right_patterns, right_colours = _standardize(right)
    differences = left_patterns - right_patterns
    distances = differences.square().mean(dim=1).sqrt()

    shift = left_colours - right_colours
    tint = shift - shift.mean(dim=1, keepdim=True)
    largest_tint = tint.abs().amax(dim=1)
    is_tinted = largest_tint > _MAX_COLOUR_SHIFT / 4
    # Blank images have only their colour to tell them apart, so for them even a small shift counts.
    blankness = 1 - left_patterns.std(dim=1)
    allowed_shift = _MAX_COLOUR_SHIFT * (1 - blankness) + 1
    largest_shift = shift.abs().amax(dim=1)
    is_shifted = largest_shift > allowed_shift
    return torch.where(is_tinted | is_shifted, torch.inf, distances)


def _group_close_pairs(count: int, pairs: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Connect the close pairs into groups. Inside a group that is too large, tighten the threshold until it splits."""
    max_size = max(_MAX_GROUP_SIZE, _MAX_GROUP_FRACTION * count)
    threshold = _MAX_DISTANCE
    is_linked = distances < threshold
    while True:
        roots = find_connected_components(count, pairs[is_linked])
        group_sizes = np.bincount(roots)
        in_large_group = group_sizes[roots] > max_size
        if not in_large_group.any():
            return roots
        if threshold > _MAX_DISTANCE / 10:
            threshold /= 2
        else:
            threshold = 0
        is_exempt = ~in_large_group[pairs[:, 0]]
        is_linked &= is_exempt | (distances < threshold)
