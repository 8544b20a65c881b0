"""Telling images that are unlike the training set, by how far their features are from the nearest training image's."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

_KEPT = 0.96  # of images like the training set


@dataclass(frozen=True)
class OODDetector:
    """`examples` are the backbone's outputs for some training images, less `centre`, at length one."""

    centre: Tensor
    examples: Tensor
    least_similarity: Tensor

    @classmethod
    def fit(cls, features: Tensor, groups: Tensor) -> "OODDetector":
        """The bar is set by each image's likeness to the others, leaving out its own copies and shots."""
        centre = features.mean(dim=0)
        examples = nn.functional.normalize(features - centre)
        nearest = (examples @ examples.T).masked_fill(groups[:, None] == groups, -1).amax(dim=1)
        return cls(centre, examples.half(), nearest.quantile(1 - _KEPT))

    def is_unknown(self, features: Tensor) -> Tensor:
        """`features` are the head's, of which the backbone's own output comes last."""
        own = nn.functional.normalize(features[:, -len(self.centre) :].float().cpu() - self.centre)
        return torch.lt((own @ self.examples.float().T).amax(dim=1), self.least_similarity)
