"""Finding copies of one picture that were resized, saved again or brightened, in time that grows with their number.

Each image is a small thumbnail. Random projections turn it into several sort keys, under which alike thumbnails tend to
be neighbours. Only neighbours are compared, first by their keys and then by the thumbnails themselves.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from finetune.data.preprocessing import resize
from finetune.utils.batching import batched

_SIDE = 12
THUMBNAIL_BYTES = 3 * _SIDE * _SIDE
_KEYS, _KEY_BITS, _NEIGHBOURS = 12, 32, 6
_MOST_DIFFERENT_BITS = 0.15 * _KEYS * _KEY_BITS
_NEAR = 0.1  # the root-mean-square difference, in units of the pictures' own contrast
_FLAT = 2.0  # grey levels added to the contrast, so that noise in a blank picture is not blown up
_COLOUR_SHIFT = 40.0
_CHUNK = 4096
# Beyond both of these, pictures are alike because the camera is fixed, and not because they are copies.
_LARGEST_SHARE, _LARGEST_COUNT = 0.1, 20

Thumbnails = Callable[[np.ndarray], np.ndarray]  # the rows of `thumbnails` at these positions


def thumbnails(images: Tensor) -> np.ndarray:
    return resize(images, (_SIDE, _SIDE)).flatten(1).numpy()


def duplicate_groups(ids: np.ndarray, thumbnails_at: Thumbnails) -> np.ndarray:
    """For each image, the least id among its copies. Images with one id are identical files."""
    unique, first, copy_of = np.unique(ids, return_index=True, return_inverse=True)

    def rows(among: np.ndarray) -> tuple[Tensor, Tensor]:
        """The shapes in each picture, at a standard contrast, and its mean colour."""
        pixels = torch.from_numpy(thumbnails_at(first[among])).float().view(len(among), 3, -1)
        colour = pixels.mean(dim=2, keepdim=True)
        shapes = (pixels - colour).flatten(1)
        return shapes / (shapes.std(dim=1, keepdim=True) + _FLAT), colour[:, :, 0]

    pairs = _candidates(len(unique), lambda among: rows(among)[0])
    distances = np.empty(len(pairs), dtype=np.float32)
    for chunk in batched(np.arange(len(pairs)), _CHUNK):
        (shapes, colour), (other_shapes, other_colour) = rows(pairs[chunk, 0]), rows(pairs[chunk, 1])
        shift = colour - other_colour
        # Blank pictures have only their colour to tell them apart, so for them a small shift counts.
        blank = 1 - shapes.std(dim=1)
        tinted = (shift - shift.mean(dim=1, keepdim=True)).abs().amax(dim=1) > _COLOUR_SHIFT / 4
        differs = tinted | (shift.abs().amax(dim=1) > _COLOUR_SHIFT * (1 - blank) + 1)
        distances[chunk] = torch.where(differs, torch.inf, (shapes - other_shapes).square().mean(dim=1).sqrt())

    linked, limit = distances < _NEAR, _NEAR
    while True:
        group_of = components(len(unique), pairs[linked])
        crowded = (np.bincount(group_of) > max(_LARGEST_COUNT, _LARGEST_SHARE * len(unique)))[group_of]
        if not crowded.any():
            return unique[group_of][copy_of]
        limit = limit / 2 if limit > _NEAR / 10 else 0
        linked &= ~crowded[pairs[:, 0]] | (distances < limit)


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` things, the first one that a chain of `pairs` joins it to."""
    root = np.arange(count)
    while len(pairs := pairs[root[pairs[:, 0]] != root[pairs[:, 1]]]):
        ends = root[pairs]
        np.minimum.at(root, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(root[root], root):
            root = root[root]
    return root


def joined(ids: np.ndarray, *groupings: np.ndarray) -> np.ndarray:
    """For each image, the least id among those that any of the groupings joins it to."""
    pairs = []
    for groups in groupings:
        _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
        pairs.append(np.stack([np.arange(len(ids)), first[group_of]], axis=1))
    root, least = components(len(ids), np.concatenate(pairs)), ids.copy()
    np.minimum.at(least, root, ids)
    return least[root]


def _candidates(count: int, shapes: Callable[[np.ndarray], Tensor]) -> np.ndarray:
    planes = torch.randn(THUMBNAIL_BYTES, _KEYS * _KEY_BITS, generator=torch.Generator().manual_seed(0))
    # What all the pictures share would give them all the same key. A few pictures' mean may be one of them, though.
    sample = shapes(np.arange(min(count, _CHUNK)))
    centre = sample.sum(dim=0) / (len(sample) + 10)
    bits = [
        np.packbits(((shapes(chunk) - centre) @ planes > 0).numpy(), axis=1)
        for chunk in batched(np.arange(count), _CHUNK)
    ]
    packed, found = np.concatenate(bits), [np.empty(0, dtype=np.int64)]
    for key in packed.view(">u4").T:
        order = key.argsort(kind="stable")
        words = packed[order].view(np.uint64)
        for step in range(1, _NEIGHBOURS + 1):
            near = np.flatnonzero(np.bitwise_count(words[step:] ^ words[:-step]).sum(axis=1) <= _MOST_DIFFERENT_BITS)
            one, other = order[near], order[near + step]
            found.append(np.minimum(one, other) * count + np.maximum(one, other))
        found = [np.unique(np.concatenate(found))]
    return np.stack(np.divmod(found[0], count), axis=1)
