"""The linear probe that a review refits after every few decisions, within a couple of seconds.

It is a run's own kind of probe, but on fewer features. Cross-validating on all of a backbone's depths takes a matrix of
thousands of columns for each fold. Labels change and features do not, so those are projected onto their principal
components once, and held in memory.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
_FEW_IMAGES = 1500  # with more, the hyperparameters are kept while the classes stay the same
_DOUBTED_FRACTION = 0.1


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
        """Return the features of the images with these indices."""
        return self._rows[indices].float()

    def find_nearest(self, index: int, among: np.ndarray, count: int) -> np.ndarray:
        """Return the other images in `among` whose embeddings have the greatest cosine similarity to this one's."""
        embeddings = self._rows[:, -self.taps[-1].width :]
        query = embeddings[index].float()
        similarities = torch.cat([functional.normalize(embeddings[part].float()) @ query for part in batched(among)])
        similarities[torch.from_numpy(among == index)] = -torch.inf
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
        logits: A row for every image, from a probe that was not fitted on it. They are for the metric.
        balanced_logits: Such logits with all classes equally probable. They are for finding label issues.
    """

    classes: list[str]
    head: Head
    hyperparameters: ProbeHyperparameters
    logits: Tensor
    balanced_logits: Tensor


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
    is_small = len(train) <= _FEW_IMAGES
    hyperparameters = earlier.hyperparameters if earlier and earlier.classes == list(classes) else None
    hyperparameters, logits = _fit_and_predict(head, data, hyperparameters)
    balanced_logits = logits - _compute_log_priors(task, data, len(classes))

    if is_small:
        # Among few images, the wrong labels blur the probe that judges the others. So the most doubtful are left out.
        issue_scores = score_label_issues(task, balanced_logits[train], labels[train])
        most_doubtful = np.argsort(-issue_scores, kind="stable")[: int(_DOUBTED_FRACTION * len(train))]
        left_out = most_doubtful[issue_scores[most_doubtful] > 0]
        trusted = replace(data, indices=np.delete(train, left_out))
        if len(trusted.indices) < len(train):
            _, balanced_logits = _fit_and_predict(copy.deepcopy(head), trusted, None)
            balanced_logits -= _compute_log_priors(task, trusted, len(classes))
    return ProbeFit(list(classes), head, hyperparameters, logits, balanced_logits)


def score_label_issues(task: Task, logits: Tensor, labels: np.ndarray) -> np.ndarray:
    """Return the log odds of the most probable change to each label. Above 0, it is more probable than the label.

    Unlike a difference of probabilities, this also finds a label that is impossible when no other is certain.
    """
    given = torch.from_numpy(labels)
    if not task.is_single_label:
        return (logits * (1 - 2 * given)).amax(dim=1).numpy()
    best_other = logits.scatter(1, given[:, None], -torch.inf).amax(dim=1)
    return (best_other - logits.gather(1, given[:, None])[:, 0]).numpy()


def _fit_and_predict(
    head: Head, data: ProbeData, hyperparameters: ProbeHyperparameters | None
) -> tuple[ProbeHyperparameters, Tensor]:
    """Fit the head, and return its hyperparameters and every image's logits, which are out of fold for `data`'s own."""
    if len(data.indices) <= _FEW_IMAGES:
        hyperparameters, batches = linear_probe.tune_and_predict_out_of_fold(head, data, 0, FOLD_COUNT)
        linear_probe.fit_probe(head, data, 0, hyperparameters)
    else:
        hyperparameters = linear_probe.fit_probe(head, data, 0, hyperparameters)
        batches = list(linear_probe.predict_out_of_fold(head, data, 0, hyperparameters, fold_count=FOLD_COUNT))

    logits = torch.zeros(len(data.labels), head.out_features)
    for indices in batched(np.setdiff1d(np.arange(len(logits)), data.indices)):
        logits[indices] = head(data.features(indices))
    for indices, outputs in batches:
        logits[indices] = outputs
    return hyperparameters, logits


def _compute_log_priors(task: Task, data: ProbeData, class_count: int) -> Tensor:
    """Return the log class counts that the probe's bias includes, or zeros if it includes none."""
    if not task.is_single_label or data.balanced:
        return torch.zeros(class_count)
    return torch.from_numpy(task.counts(data.labels[data.indices], class_count)).clamp(min=1).log()
