"""Groups images that are probably shots of one scene, so that a split can keep them together.

Shots of one scene share their colours, from whatever angle they were taken. Two images of a class are linked when
their colour histograms are closer to one another than either is to any image of another class. An image with many
such neighbours is left alone, because there the colours mark the class and not a scene. No backbone is involved, so
the split is the same for every backbone.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.data.preprocessing import resize

_LEVELS_PER_CHANNEL = 8
HISTOGRAM_BINS = _LEVELS_PER_CHANNEL**3
_MAX_GROUP_SIZE = 5
# An image is compared with this many images of its class, and as many of the others, so that the time grows linearly.
_MAX_COMPARISONS = 1024

HistogramLoader = Callable[[np.ndarray], np.ndarray]  # returns the rows of `compute_colour_histograms` at some indices


def compute_colour_histograms(images: Tensor) -> np.ndarray:
    """Return the square root of the colour histogram of every uint8 image, scaled to uint8."""
    thumbnails = resize(images, (32, 32))
    pixels = thumbnails.flatten(2).long()
    levels = pixels // (256 // _LEVELS_PER_CHANNEL)
    red, green, blue = levels.unbind(dim=1)
    bins = (red * _LEVELS_PER_CHANNEL + green) * _LEVELS_PER_CHANNEL + blue
    counts = torch.zeros(len(images), HISTOGRAM_BINS)
    counts.scatter_add_(1, bins, torch.ones(bins.shape))
    frequencies = counts / bins.shape[1]
    scaled = 255 * frequencies.sqrt()
    return scaled.round().to(torch.uint8).numpy()


def find_scene_groups(
    ids: np.ndarray,
    labels: np.ndarray,
    load_histograms: HistogramLoader,
) -> np.ndarray:
    """Return, for every image, the smallest id in its group. Images that share an id are identical files."""
    unique_ids, first_indices, inverse = np.unique(ids, return_index=True, return_inverse=True)
    labels = labels[first_indices]

    def load_normalized(indices: np.ndarray) -> Tensor:
        histograms = load_histograms(first_indices[indices])
        vectors = torch.from_numpy(histograms).float()
        return functional.normalize(vectors)

    # The ids are sorted hashes, so the first ones are a random sample.
    sample_size = min(len(unique_ids), _MAX_COMPARISONS)
    sample = load_normalized(np.arange(sample_size))
    sample_labels = labels[:sample_size]
    roots = np.arange(len(unique_ids))
    for label in np.unique(labels):
        other_classes = sample[sample_labels != label]
        if not len(other_classes):
            continue
        members = np.flatnonzero(labels == label)
        for block in _split_into_blocks(members, load_normalized):
            block_roots = _group_block(load_normalized(block), other_classes)
            roots[block] = block[block_roots]
    return unique_ids[roots][inverse]


def _split_into_blocks(members: np.ndarray, load_normalized: Callable[[np.ndarray], Tensor]) -> list[np.ndarray]:
    """Split a class into blocks small enough to compare all pairs. Images of similar colours share a block."""
    block_count = math.ceil(len(members) / _MAX_COMPARISONS)
    blocks = np.array_split(members, block_count)
    if block_count > 1:
        bin_numbers = torch.arange(float(HISTOGRAM_BINS))
        mean_bins = []
        for block in blocks:
            frequencies = load_normalized(block).square()
            mean_bins.append(frequencies @ bin_numbers)
        sort_keys = torch.cat(mean_bins)
        order = sort_keys.argsort(stable=True).numpy()
        blocks = np.array_split(members[order], block_count)
    return [np.sort(block) for block in blocks]


def _group_block(histograms: Tensor, other_classes: Tensor) -> np.ndarray:
    """Return, for every histogram of one class, the index of the first one in its group.

    The closest pairs are linked first, and no group grows beyond `_MAX_GROUP_SIZE`.
    """
    distances = 1 - histograms @ histograms.T
    distances.fill_diagonal_(torch.inf)
    distances_to_others = 1 - histograms @ other_classes.T
    nearest_other_class = distances_to_others.amin(dim=1, keepdim=True)
    is_neighbour = distances < nearest_other_class

    # An image with many neighbours has the colours of its class, and not those of one scene.
    other_count = len(histograms) - 1
    max_neighbours = min(2 * _MAX_GROUP_SIZE, other_count * 2 // 3)
    neighbour_counts = is_neighbour.sum(dim=1, keepdim=True)
    is_neighbour &= neighbour_counts <= max_neighbours
    is_mutual = is_neighbour & is_neighbour.T
    pairs = is_mutual.triu().nonzero()
    left, right = pairs.unbind(dim=1)
    closest_first = distances[left, right].argsort(stable=True)

    roots = np.arange(len(histograms))
    for pair in pairs[closest_first].tolist():
        in_either_group = np.isin(roots, roots[pair])
        if in_either_group.sum() <= _MAX_GROUP_SIZE:
            roots[in_either_group] = roots[in_either_group].min()
    return roots
