"""Orders the images for review, from one fit of the probe."""

from collections import Counter
from functools import cached_property

import numpy as np

from finetune.analysis.selection import choose_images
from finetune.model.network import Network
from finetune.review.images import ReviewImages
from finetune.review.quick_probe import ProbeFit, score_label_issues
from finetune.utils.batching import batched

NONE = -1  # stands for no class in a multi-label confusion: a label that was missed, or one that was not given
_SUGGESTED_COUNT = 200


class Queues:
    """The queues as they were at a fit. Each is an array of image ids, and still has the images decided since.

    Attributes:
        labelled: The readable images that had a label. `labels` has an encoded row for every image.
        issue_scores: The result of `score_label_issues` for every image.
    """

    def __init__(
        self,
        images: ReviewImages,
        model: Network,
        fit: ProbeFit,
        labels: np.ndarray,
        labelled: np.ndarray,
        unlabelled: np.ndarray,
    ) -> None:
        self.images = images
        self.model = model
        self.task = model.task
        self.fit = fit
        self.labels = labels
        self.labelled = labelled
        self._unlabelled = unlabelled
        self.issue_scores = np.full(len(labels), -np.inf)
        for batch in batched(labelled):
            self.issue_scores[batch] = score_label_issues(self.task, fit.balanced_logits[batch], labels[batch])
        self.label_issues = labelled[np.argsort(-self.issue_scores[labelled], kind="stable")]

    @cached_property
    def copies(self) -> list[np.ndarray]:
        """The sets of copies among the labelled images."""
        numbers = self.images.duplicates[self.labelled]
        _, inverse, sizes = np.unique(numbers, return_inverse=True, return_counts=True)
        order = np.argsort(inverse, kind="stable")
        order = order[sizes[inverse[order]] > 1]
        if not len(order):
            return []
        set_starts = np.flatnonzero(np.diff(inverse[order])) + 1
        return np.split(self.labelled[order], set_starts)

    @cached_property
    def to_label(self) -> np.ndarray:
        """The unlabelled images that are most worth labelling."""
        chosen = choose_images(
            self.model, self.images.features.read, self._unlabelled, self.labelled, _SUGGESTED_COUNT, head=self.fit.head
        )
        return np.array([index for index, _ in chosen], dtype=np.int64)

    @cached_property
    def confusions(self) -> Counter[tuple[int, int]]:
        """The number of images for each pair of a labelled and a predicted class."""
        _, given, predicted = self._confusion_entries
        return Counter(zip(given.tolist(), predicted.tolist(), strict=True))

    def list_cell(self, given_class: int, predicted_class: int) -> np.ndarray:
        """Return one cell's images, with the most doubtful label first."""
        ids, given, predicted = self._confusion_entries
        return ids[(given == given_class) & (predicted == predicted_class)]

    @cached_property
    def _confusion_entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The image id, the labelled class and the predicted class of each entry in the confusion matrix."""
        ids = self.label_issues
        logits = self.fit.balanced_logits[ids]
        if self.task.is_single_label:
            return ids, self.labels[ids], logits.argmax(dim=1).numpy()
        is_given = self.labels[ids] > 0.5
        rows, classes = np.nonzero(is_given != (logits > 0).numpy())
        is_missed = is_given[rows, classes]
        return ids[rows], np.where(is_missed, classes, NONE), np.where(is_missed, NONE, classes)
