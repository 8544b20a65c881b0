"""Grouping images that are probably shots of one scene, so that a split can keep them together.

Shots of one scene share their colours, from whatever angle. Two images of a class are linked when their colours are
nearer to each other than either's are to any other class. An image with many such neighbours is left alone:
there the colours mark the class, and not a scene. No backbone is involved, so the split suits any.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from finetune.data.preprocessing import resize

_LEVELS = 8
COLOUR_BINS = _LEVELS**3
_LARGEST_GROUP = 5
# Each image is compared with this many of its class and of the others, so that time grows in step with the data.
_COMPARED = 1024

Colours = Callable[[np.ndarray], np.ndarray]  # the rows of `colours` at these positions


def colours(images: Tensor) -> np.ndarray:
    """The square root of each uint8 image's colour histogram, as uint8."""
    red, green, blue = (resize(images, (32, 32)).flatten(2).long() // (256 // _LEVELS)).unbind(dim=1)
    bins = (red * _LEVELS + green) * _LEVELS + blue
    counts = torch.zeros(len(images), COLOUR_BINS).scatter_add_(1, bins, torch.ones(bins.shape))
    return (255 * (counts / bins.shape[1]).sqrt()).round().to(torch.uint8).numpy()


def lookalike_groups(ids: np.ndarray, labels: np.ndarray, colours_at: Colours) -> np.ndarray:
    """For each image, the least id in its group. Images with one id are identical files, and share a group."""
    unique, first, copy_of = np.unique(ids, return_index=True, return_inverse=True)
    labels = labels[first]

    def rows(among: np.ndarray) -> Tensor:
        return torch.nn.functional.normalize(torch.from_numpy(colours_at(first[among])).float())

    sample = np.arange(min(len(unique), _COMPARED))  # ids are digests, so the first ones are a random sample
    others, group_of = rows(sample), np.arange(len(unique))
    for label in np.unique(labels):
        rivals = others[labels[sample] != label]
        for members in _blocks(np.flatnonzero(labels == label), rows) if len(rivals) else ():
            group_of[members] = members[_linked(rows(members), rivals)]
    return unique[group_of][copy_of]


def _blocks(members: np.ndarray, rows: Callable[[np.ndarray], Tensor]) -> Iterator[np.ndarray]:
    """A class in parts that can be compared whole, with images of about the same colours in the same part."""
    parts = np.array_split(members, -(-len(members) // _COMPARED))
    if len(parts) > 1:
        tones = torch.cat([rows(part).square() @ torch.arange(float(COLOUR_BINS)) for part in parts])
        parts = np.array_split(members[tones.argsort(stable=True).numpy()], len(parts))
    return map(np.sort, parts)


def _linked(own: Tensor, rivals: Tensor) -> np.ndarray:
    """For each row of one class, the first row of its group. The nearest pairs are linked first."""
    distances = (1 - own @ own.T).fill_diagonal_(torch.inf)
    near = distances < (1 - own @ rivals.T).amin(dim=1, keepdim=True)
    near &= near.sum(dim=1, keepdim=True) <= min(2 * _LARGEST_GROUP, (len(own) - 1) * 2 // 3)
    pairs = (near & near.T).triu().nonzero()
    group_of = np.arange(len(own))
    for a, b in pairs[distances[pairs[:, 0], pairs[:, 1]].argsort(stable=True)].tolist():
        both = np.isin(group_of, group_of[[a, b]])
        if both.sum() <= _LARGEST_GROUP:
            group_of[both] = group_of[both].min()
    return group_of
