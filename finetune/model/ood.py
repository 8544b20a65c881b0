"""Out-of-distribution detection, by the cosine similarity of an image's features to the nearest training image's."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

_IN_DISTRIBUTION_RECALL = 0.96  # the fraction of images like the training set that should pass


@dataclass(frozen=True)
class OODDetector:
    """A nearest-neighbour detector of images that are unlike the training set. Saved models store the field names.

    Attributes:
        centre: The mean of the backbone's outputs for a sample of training images.
        examples: Those outputs, centred and scaled to unit length.
        least_similarity: The similarity to the nearest example below which an image is out of distribution.
    """

    centre: Tensor
    examples: Tensor
    least_similarity: Tensor

    @classmethod
    def fit(cls, features: Tensor, groups: Tensor) -> "OODDetector":
        """Set the threshold from each image's similarity to its nearest neighbour outside its own group.

        A group holds duplicates and shots of one scene, which would make the images look closer than new ones are.
        """
        centre = features.mean(dim=0)
        examples = functional.normalize(features - centre)
        is_same_group = groups[:, None] == groups
        similarities = (examples @ examples.T).masked_fill(is_same_group, -1)
        threshold = similarities.amax(dim=1).quantile(1 - _IN_DISTRIBUTION_RECALL)
        return cls(centre, examples.half(), threshold)

    def is_unknown(self, features: Tensor) -> Tensor:
        """Return a mask of the out-of-distribution images, given the features that the head takes."""
        backbone_width = len(self.centre)
        backbone_output = features[:, -backbone_width:].float().cpu()  # it comes after the inner taps
        queries = functional.normalize(backbone_output - self.centre)
        similarities = queries @ self.examples.float().T
        return similarities.amax(dim=1) < self.least_similarity
