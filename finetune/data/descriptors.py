"""The few bytes of each image that duplicates and shots of one scene are found by."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from finetune.data.duplicates import THUMBNAIL_BYTES, duplicate_groups, thumbnails
from finetune.data.scene_groups import COLOUR_BINS, colours, lookalike_groups

DESCRIPTOR_BYTES = COLOUR_BINS + THUMBNAIL_BYTES
SIZE_FOR_SIGNATURES = (64, 64)  # to decode at, where nothing else needs the pixels


def compute_descriptors(images: Tensor) -> np.ndarray:
    return np.concatenate([colours(images), thumbnails(images)], axis=1)


@dataclass(frozen=True)
class Descriptors:
    """`ids` come from the files' content, and `rows` gives the signatures at some positions."""

    ids: np.ndarray
    rows: Callable[[np.ndarray], np.ndarray]

    def duplicates(self, among: np.ndarray) -> np.ndarray:
        return duplicate_groups(self.ids[among], lambda at: self.rows(among[at])[:, COLOUR_BINS:])

    def scenes(self, among: np.ndarray, strata: np.ndarray) -> np.ndarray:
        return lookalike_groups(self.ids[among], strata, lambda at: self.rows(among[at])[:, :COLOUR_BINS])
