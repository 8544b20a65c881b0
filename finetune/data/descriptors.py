"""Image descriptors: the few bytes per image that the duplicate search and the scene grouping compare."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from finetune.data.duplicates import THUMBNAIL_BYTES, compute_thumbnails, duplicate_groups
from finetune.data.scene_groups import HISTOGRAM_BINS, compute_colour_histograms, find_scene_groups

DESCRIPTOR_BYTES = HISTOGRAM_BINS + THUMBNAIL_BYTES
DESCRIPTOR_IMAGE_SIZE = (64, 64)  # the size to decode at when only the descriptors are needed


def compute_descriptors(images: Tensor) -> np.ndarray:
    """Return a uint8 row for every image of a batch: its colour histogram, followed by its thumbnail."""
    histograms = compute_colour_histograms(images)
    thumbnails = compute_thumbnails(images)
    return np.concatenate([histograms, thumbnails], axis=1)


@dataclass(frozen=True)
class Descriptors:
    """The descriptors of a list of images.

    Attributes:
        ids: A hash of every image's content.
        rows: A function that loads the descriptors at some indices.
    """

    ids: np.ndarray
    rows: Callable[[np.ndarray], np.ndarray]

    def only(self, indices: np.ndarray) -> "Descriptors":
        """Return the descriptors of the images at `indices`, numbered from 0."""
        return Descriptors(self.ids[indices], lambda subset: self.rows(indices[subset]))

    def followed_by(self, other: "Descriptors") -> "Descriptors":
        """Return the descriptors of these images and then of the other's."""

        def load_rows(indices: np.ndarray) -> np.ndarray:
            rows = np.empty((len(indices), DESCRIPTOR_BYTES), np.uint8)
            is_own = indices < len(self.ids)
            rows[is_own] = self.rows(indices[is_own])
            rows[~is_own] = other.rows(indices[~is_own] - len(self.ids))
            return rows

        return Descriptors(np.concatenate([self.ids, other.ids]), load_rows)

    def duplicates(self, indices: np.ndarray) -> np.ndarray:
        """Return a group id for the images at `indices`. Copies of one image get the same id."""

        def load_thumbnails(subset: np.ndarray) -> np.ndarray:
            descriptors = self.rows(indices[subset])
            return descriptors[:, HISTOGRAM_BINS:]

        return duplicate_groups(self.ids[indices], load_thumbnails)

    def scenes(self, indices: np.ndarray, strata: np.ndarray) -> np.ndarray:
        """Return a group id for the images at `indices`. Likely shots of one scene get the same id."""

        def load_histograms(subset: np.ndarray) -> np.ndarray:
            descriptors = self.rows(indices[subset])
            return descriptors[:, :HISTOGRAM_BINS]

        return find_scene_groups(self.ids[indices], strata, load_histograms)
