"""The linear probe that a review refits after every few decisions, within a couple of seconds.

It is a run's own kind of probe, but on fewer features. Cross-validating on all of a backbone's depths takes a matrix of
thousands of columns for each fold. Labels change and features do not, so those are projected onto their principal
components once, and held in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.config.model import HeadSettings
from finetune.model import linear_probe
from finetune.model.head import Head
from finetune.model.linear_probe import ProbeData, ProbeHyperparameters
from finetune.model.pooling import OUTPUT, Tap
from finetune.tasks import Task
from finetune.tasks.closed_forms import FeatureReader
from finetune.utils.batching import batched, subsample

FOLD_COUNT = 5
_EMBEDDING_WIDTH = 384
_OTHER_WIDTH = 512
_PROJECTION_IMAGES = 4096
_RETUNED_UP_TO = 1500  # images; with more, the hyperparameters are kept while the classes stay the same


class CompactFeatures:
    """Every readable image's features, with the backbone's own embedding last.

    Attributes:
        taps: They describe the columns to a `Head`.
    """

    def __init__(
        self, read: FeatureReader, taps: list[Tap], readable: np.ndarray, image_count: int, task: Task
    ) -> None:
        sample = subsample(readable, _PROJECTION_IMAGES)
        head = Head(HeadSettings(), taps, 1, True, task).eval()
        linear_probe.fit_standardization(head, ProbeData(read, sample, sample, sample))
        standardize = head.standardize
        assert standardize is not None

        start, stop = linear_probe.list_feature_ranges(head)[-1]
        columns = torch.arange(head.in_features)
        is_embedding = (start <= columns) & (columns < stop)
        blocks = [(~is_embedding, _OTHER_WIDTH), (is_embedding, _EMBEDDING_WIDTH)]
        sampled = standardize(read(sample))
        projections = [(mask, _find_projection(sampled[:, mask], width)) for mask, width in blocks if mask.any()]

        self.taps = [Tap(OUTPUT, "vector", "avg", matrix.shape[1]) for _, matrix in projections]
        self._rows = torch.zeros(image_count, sum(tap.width for tap in self.taps), dtype=torch.float16)
        for batch in batched(readable):
            features = standardize(read(batch))
            self._rows[batch] = torch.cat([features[:, mask] @ matrix for mask, matrix in projections], dim=1).half()

    def read(self, indices: np.ndarray) -> Tensor:
        return self._rows[indices].float()

    def find_nearest(self, indices: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
        """Return, for each image, the others in `among` whose embeddings have the greatest cosine similarity to it."""
        embeddings = self._rows[:, -self.taps[-1].width :]
        queries = embeddings[indices].float()
        similarities = torch.cat(
            [queries @ functional.normalize(embeddings[part].float()).T for part in batched(among)], 1
        )
        similarities[torch.from_numpy(indices[:, None] == among)] = -torch.inf
        return among[similarities.topk(min(count, len(among) - 1)).indices.numpy()]


def _find_projection(features: Tensor, width: int) -> Tensor:
    """Return a matrix that keeps the first principal components, mixed by a random rotation.

    The probe scales each column to the same variance. Without the rotation, that would blow up the weak components.
    """
    if features.shape[1] <= width:
        return torch.eye(features.shape[1])
    width = min(width, len(features))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _, _, components = torch.svd_lowrank(features, q=width, niter=2)
        rotation, _ = torch.linalg.qr(torch.randn(width, width))
    return components @ rotation


@dataclass(frozen=True)
class ProbeFit:
    """A probe for one state of the labels.

    Attributes:
        head: It was fitted on all the training images.
        logits: A row for every image, from a probe that was not fitted on it.
        log_priors: What the logits owe to the sizes of the classes.
    """

    classes: list[str]
    head: Head
    hyperparameters: ProbeHyperparameters
    logits: Tensor
    log_priors: Tensor


@torch.no_grad()
def fit_quick_probe(
    features: CompactFeatures,
    task: Task,
    classes: Sequence[str],
    labels: np.ndarray,
    folds: np.ndarray,
    train: np.ndarray,
    balanced: bool,
    earlier: ProbeFit | None,
) -> ProbeFit:
    """Fit on the images in `train`. `labels` and `folds` have a row for every image.

    The folds are given, and are the same for every fit, so that two fits differ only by their labels.
    """
    head = Head(HeadSettings(), features.taps, len(classes), True, task).eval()
    data = ProbeData(features.read, labels, folds, train, balanced)
    hyperparameters = None
    if len(train) <= _RETUNED_UP_TO:
        hyperparameters, batches = linear_probe.tune_and_predict_out_of_fold(head, data, 0, FOLD_COUNT)
    elif earlier and earlier.classes == list(classes):
        hyperparameters = earlier.hyperparameters
    hyperparameters = linear_probe.fit_probe(head, data, 0, hyperparameters)
    if len(train) > _RETUNED_UP_TO:
        batches = list(linear_probe.predict_out_of_fold(head, data, 0, hyperparameters, fold_count=FOLD_COUNT))

    logits = torch.zeros(len(labels), len(classes))
    for indices in batched(np.setdiff1d(np.arange(len(labels)), train)):
        logits[indices] = head(features.read(indices))
    for indices, outputs in batches:
        logits[indices] = outputs
    log_priors = torch.zeros(len(classes))
    if task.is_single_label and not balanced:
        log_priors = torch.from_numpy(task.counts(labels[train], len(classes))).clamp(min=1).log()
    return ProbeFit(list(classes), head, hyperparameters, logits, log_priors)
