"""Chooses which images to label next (pool-based active learning), by uncertainty-weighted coverage.

An image j is *covered* as far as it resembles the nearest labelled image. The choice maximises

    sum over the candidates j of  weight_j * max over the labelled and chosen images i of similarity(i, j)

where the weight is the model's uncertainty about j. This is the facility location objective, so the greedy choice gets
at least 1 - 1/e of the best gain. It takes the centre of a group of uncertain images that nothing covers yet. That
covers the group, so the next choice lies elsewhere. A lone outlier covers only itself, and so comes late.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.data.descriptors import Descriptors
from finetune.model.freezing import eval_mode
from finetune.model.head import Head, Standardize
from finetune.model.linear_probe import list_feature_ranges
from finetune.model.network import Network
from finetune.tasks.closed_forms import FeatureReader
from finetune.utils.batching import batched, subsample

# These bound the time and the memory, whatever the numbers of images.
MAX_LABELLED = 2000  # a sample of this many stands for all the labelled images
_SHORTLIST_SIZE = 1500  # the candidates that are compared with one another at a time
_CHOICES_PER_SHORTLIST = 250
_MAX_COVERING = 10_000  # the labelled and the latest chosen images that a shortlist is compared with
_STATISTICS_SAMPLE_SIZE = 1000
_SKETCH_WIDTH = 512

_MIN_WEIGHT = 1e-3  # so that images of which the model is sure are still chosen for their variety
_VARIANCE_FLOOR = 1e-3  # as a fraction of the mean variance of the features from the same tap


def list_new_images(descriptors: Descriptors, candidates: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Return the candidates, in their order, without duplicates of labelled images or of earlier candidates."""
    candidates = np.asarray(candidates, dtype=np.int64)
    if not len(candidates):
        return candidates
    groups = descriptors.duplicates(np.concatenate([labelled, candidates]).astype(np.int64))
    _, first_of_group = np.unique(groups, return_index=True)
    positions = np.sort(first_of_group) - len(labelled)
    return candidates[positions[positions >= 0]]


@torch.no_grad()
def choose_images(
    model: Network,
    features: FeatureReader,
    candidates: np.ndarray,
    labelled: np.ndarray,
    count: int,
    *,
    head: Head | None = None,
    seed: int = 0,
) -> list[tuple[int, float]]:
    """Return the index and the score of up to `count` candidates, with the best first.

    A score is what the image adds to the candidates' weighted mean coverage, given those before it. It is from 0 to 1.

    Args:
        model: The model whose features these are.
        features: Returns the head's pooled inputs for the images with the given indices.
        candidates: The indices to choose from.
        labelled: The indices of the images that have labels. With none and no `head`, only variety counts.
        count: The number of images to choose.
        head: A refitted head to use instead of `model.fc`. It may have other classes and taps, and has no temperature.
        seed: The seed for sampling from many images.
    """
    candidates = np.asarray(candidates, dtype=np.int64)
    count = min(count, len(candidates))
    if count < 1:
        return []
    rng = np.random.default_rng(seed)
    labelled = np.sort(rng.permutation(np.asarray(labelled, dtype=np.int64))[:MAX_LABELLED])

    if head is None and len(labelled) and not model.has_custom_forward:
        head = model.fc
    weights = np.ones(len(candidates))
    if head is not None:
        weights = _measure_uncertainty(model, head, features, candidates, labelled)
    weights /= weights.sum()

    space = _SimilaritySpace(head or model.fc, features, np.concatenate([labelled, candidates]))
    covering = space.project(labelled)
    remaining = np.arange(len(candidates))
    chosen: list[int] = []
    gains: list[float] = []
    while len(chosen) < count:
        sampled, sample_weights = _sample_by_priority(weights[remaining], _SHORTLIST_SIZE, rng)
        shortlist = candidates[remaining[sampled]]
        points = space.project(shortlist)
        choice_count = min(count - len(chosen), _CHOICES_PER_SHORTLIST)
        positions, new_gains = _cover_greedily(points, torch.from_numpy(sample_weights).float(), covering, choice_count)
        chosen += shortlist[positions].tolist()
        gains += new_gains
        covering = torch.cat([covering, points[positions]])[-_MAX_COVERING:]
        remaining = np.delete(remaining, sampled[positions])

    # The gains fall within one shortlist. The next shortlist is another sample, whose first gain may be higher.
    scores = np.minimum.accumulate(gains).clip(0, 1)
    return list(zip(chosen, scores.tolist(), strict=True))


def _measure_uncertainty(
    model: Network, head: Head, features: FeatureReader, candidates: np.ndarray, labelled: np.ndarray
) -> np.ndarray:
    """Return each candidate's uncertainty: 1 on a decision boundary, and near 0 far from all of them.

    A model cannot be uncertain about a class that it has never seen. The fraction of the labelled images that are alone
    in their class estimates how probable such a class is (Good-Turing), and every image is at least that uncertain.
    A regression has no boundaries, so all its weights are equal.
    """
    task = head.task
    if not task.is_classification:
        return np.ones(len(candidates))
    is_calibrated = head is model.fc
    temperature = model.architecture.temperature if is_calibrated else 1.0
    thresholds = model.architecture.thresholds if is_calibrated else None

    def compute_logits(indices: np.ndarray) -> Iterator[Tensor]:
        device = next(head.parameters(), model.normalize.mean).device
        with eval_mode(head):
            for batch in batched(indices):
                yield head(features(batch).to(device)).float().cpu() / temperature

    margins = torch.cat([task.measure_margins(logits, thresholds) for logits in compute_logits(candidates)])
    uncertainty = 2 * (-margins).sigmoid().nan_to_num(0.5).double().numpy()

    # The head was fitted on the labelled images, so its predictions stand in for their labels.
    names = [str(index) for index in range(head.out_features)]
    label_counts: Counter[object] = Counter()
    for logits in compute_logits(labelled):
        label_counts.update(task.predict_label(row, names, thresholds)[0] for row in task.activate(logits).tolist())
    unseen_fraction = list(label_counts.values()).count(1) / max(len(labelled), 1)
    return np.asarray(unseen_fraction + (1 - unseen_fraction) * uncertainty + _MIN_WEIGHT)


def _sample_by_priority(weights: np.ndarray, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of a sample that favours large weights, and weights with which it stands for the whole.

    This is priority sampling: any weighted sum over the sample is an unbiased estimate of that over all the items.
    """
    if len(weights) <= size:
        return np.arange(len(weights)), weights
    priorities = weights / (1 - rng.random(len(weights)))
    order = np.argpartition(-priorities, size)
    sampled = np.sort(order[:size])
    threshold = priorities[order[size]]
    return sampled, np.maximum(weights[sampled], threshold)


def _cover_greedily(points: Tensor, weights: Tensor, covering: Tensor, count: int) -> tuple[list[int], list[float]]:
    """Choose `count` of the points, each time the one that adds most coverage. Return their positions and gains."""
    similarities = _to_similarities(points @ points.T)
    coverage = torch.zeros(len(points))
    if len(covering):
        coverage = _to_similarities((points @ covering.T).amax(dim=1))
    gains = weights @ (similarities - coverage[:, None]).clamp_(min=0)

    positions = []
    chosen_gains = []
    for _ in range(count):
        best = int(gains.argmax())
        positions.append(best)
        chosen_gains.append(float(gains[best]))
        # Only the points that are now covered better add less to the others' gains than before.
        improved = (similarities[best] > coverage).nonzero()[:, 0]
        before = coverage[improved, None]
        after = similarities[best, improved, None]
        gains -= weights[improved] @ (similarities[improved].clamp_(before, after) - before)
        gains[best] = -torch.inf
        coverage[improved] = after[:, 0]
    return positions, chosen_gains


def _to_similarities(cosines: Tensor) -> Tensor:
    """Turn the cosines between unit vectors into the Gaussian kernel of their distance, in place."""
    return cosines.sub_(1).mul_(2).exp_()


class _SimilaritySpace:
    """Maps images to short unit vectors, whose cosine says how alike they are.

    It is the mean of two cosines between standardised features: those of every depth, which see textures, and those
    of the backbone's own embedding, which see objects. The linear probe weighs the same two.
    """

    def __init__(self, head: Head, features: FeatureReader, indices: np.ndarray) -> None:
        taps = head.taps
        self._features = features
        self._root = Standardize(taps).root
        sample = self._read(subsample(indices, _STATISTICS_SAMPLE_SIZE))
        self._mean = sample.mean(dim=0)
        variance = (sample - self._mean).square_().mean(dim=0)
        tap_variances = variance.split([tap.width for tap in taps])
        tap_means = torch.cat([part.mean().expand(len(part)) for part in tap_variances])
        self._scale = (variance + _VARIANCE_FLOOR * tap_means).clamp(min=1e-20).rsqrt()
        # Flipping signs changes no cosine, and lets `_sketch` add features up without a bias.
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(variance))
        self._scale *= torch.from_numpy(signs)
        self._embedding = slice(*list_feature_ranges(head)[-1])

    def project(self, indices: np.ndarray) -> Tensor:
        """Return one unit vector for each of these images."""
        points = []
        for batch in batched(indices):
            standardized = (self._read(batch) - self._mean).mul_(self._scale)
            views = [standardized, standardized[:, self._embedding]]
            points.append(torch.cat([functional.normalize(_sketch(view)) for view in views], dim=1))
        return functional.normalize(torch.cat(points)) if points else torch.empty(0)

    def _read(self, indices: np.ndarray) -> Tensor:
        return self._root(self._features(indices).float().cpu())


def _sketch(vectors: Tensor) -> Tensor:
    """Shorten vectors whose signs are random by adding up their parts (a count sketch), which keeps their cosines."""
    width = vectors.shape[1]
    if width <= _SKETCH_WIDTH:
        return vectors
    padded = functional.pad(vectors, (0, -width % _SKETCH_WIDTH))
    return padded.view(len(vectors), -1, _SKETCH_WIDTH).sum(dim=1)
