"""Fitting a linear head in closed form, as a linear discriminant with a shrunk covariance.

Take each class as a Gaussian with its own mean m_c and a shared covariance S. The log of its posterior is then,
up to a term that all classes share, linear in the features z:

    w_c . z - w_c . m_c / 2 + log prior_c,    where w_c = (S + shrinkage * D)^-1 m_c, and D is S's diagonal.

Features are not Gaussian, so these scores are too sure of themselves, and are multiplied by a `sharpness`.
Cross-validation picks both numbers. Rows are read a chunk at a time, so memory does not grow with their count.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune.data.splits import folds
from finetune.model.freezing import evaluating
from finetune.model.head import TRAINING_GAIN, Head

Features = Callable[[np.ndarray], Tensor]  # the pooled features at these positions

_SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FOLDS = 5
_ENOUGH_HELD_OUT = 1500  # rows; more would not change the choice
_FEWEST_UNSEEN = 50
_CHUNK = 256
_WITHIN_FLOOR = 0.02  # added to D, in units of each feature's whole variance
_VARIANCE_FLOOR = 1e-3  # as a share of the mean variance at the same depth
# The solved weights are stored this large, and the features that much smaller. The function is the same, but an
# optimizer step of the usual size now adjusts the solution, where it would otherwise write over it.
_WEIGHT_SIZE = 1.0
_LOOSENED = 0.1


@dataclass(frozen=True)
class Tuning:
    shrinkage: float = 1.0
    sharpness: float | None = None


@dataclass(frozen=True)
class Examples:
    """`labels` and `groups` are indexed by position, like `features`; `positions` are those to learn from."""

    features: Features
    labels: np.ndarray
    groups: np.ndarray
    positions: np.ndarray


@torch.no_grad()
def standardize(head: Head, examples: Examples) -> None:
    """Give each feature a mean of 0 and the same deviation."""
    assert head.standardize is not None
    layer = head.standardize
    total = squares = torch.zeros(head.in_features, dtype=torch.float64)
    for chunk in _chunks(examples.positions):
        rooted = layer.root(examples.features(chunk).to(layer.mean.device)).cpu().double()
        total, squares = total + rooted.sum(0), squares + rooted.square().sum(0)
    mean = total / len(examples.positions)
    variance = (squares / len(examples.positions) - mean.square()).clamp(min=0)
    floors = [part.mean().expand(len(part)) for part in variance.split([tap.width for tap in head.taps])]
    layer.gain.fill_(TRAINING_GAIN)
    layer.mean.copy_(mean)
    layer.variance.copy_(variance)
    layer.floor.copy_((_VARIANCE_FLOOR * torch.cat(floors)).clamp(min=1e-20))


@torch.no_grad()
def solve(
    head: Head, examples: Examples, seed: int, tuning: Tuning | None = None, unseen: np.ndarray | None = None
) -> Tuning:
    """Set the head's standardisation and its one linear layer.

    Without a `tuning`, it is found on the `unseen` positions if there are enough, else by cross-validation. After
    fine-tuning, only the former is fair: the backbone has learnt every row that cross-validation could hold out.
    """
    layer, linear = head.standardize, head.last_linear
    assert layer is not None and linear is not None
    standardize(head, examples)
    layer.gain.fill_(1)

    def rows(positions: np.ndarray) -> Tensor:
        standardized, done = torch.empty(len(positions), head.in_features), 0
        with evaluating(layer):
            for chunk in _chunks(positions):
                standardized[done : done + len(chunk)] = layer(examples.features(chunk).to(layer.mean.device))
                done += len(chunk)
        return standardized

    labels = torch.from_numpy(examples.labels)
    has_unseen = unseen is not None and len(unseen) >= _FEWEST_UNSEEN
    if tuning is None and not has_unseen:
        tuning = _tuned(rows, labels, _cross_validation(rows, examples, linear.out_features, seed))
    model = _Discriminant(rows, labels, examples.positions, linear.out_features)
    if tuning is None and unseen is not None:
        tuning = _tuned(rows, labels, [(model, unseen[:: -(-len(unseen) // _ENOUGH_HELD_OUT)])])
    assert tuning
    weight, bias = model.solved(tuning.shrinkage)
    # With nothing to cross-validate on, put each class's own mean a few logits ahead.
    sharpness = tuning.sharpness or 3 / float((weight * model.means).sum(1).mean().clamp(min=1e-6))
    weight = weight * sharpness
    size = float(weight.square().mean().sqrt().clamp(min=1e-6)) / _WEIGHT_SIZE
    layer.gain.fill_(size)
    linear.weight.copy_(weight / size)
    linear.bias.copy_(bias * sharpness + model.log_priors)
    return tuning


@torch.no_grad()
def loosen(head: Head) -> None:
    """Ready a solved head for training a backbone under it. Any other head is left as it is.

    As solved, it is already sure of the training images, and so would send the backbone next to no gradient. Its
    logits are scaled down, which changes no prediction, and its weights take usual steps again.
    """
    layer, linear = head.standardize, head.last_linear
    if layer is None or linear is None or layer.gain == layer.gain.new_tensor(TRAINING_GAIN):
        return
    linear.weight.mul_(_LOOSENED * layer.gain / TRAINING_GAIN)
    linear.bias.mul_(_LOOSENED)
    layer.gain.fill_(TRAINING_GAIN)


class _Discriminant:
    def __init__(self, rows: Features, labels: Tensor, positions: np.ndarray, classes: int) -> None:
        self.count, width = len(positions), rows(positions[:1]).shape[1]
        self.sizes = torch.bincount(labels[positions], minlength=classes)
        self.log_priors = (self.sizes / self.count).clamp(min=1e-12).log()
        self.means, squares = torch.zeros(classes, width), torch.zeros(width, dtype=torch.float64)
        for chunk in _chunks(positions):
            part = rows(chunk)
            self.means.index_add_(0, labels[chunk], part)
            squares += part.square().sum(0)
        self.means /= self.sizes.clamp(min=1)[:, None]
        # From here on each feature is in units of its spread within classes, which turns D into the identity.
        within = (squares.float() - self.sizes.float() @ self.means.square()).clamp(min=0) / self.count
        self.spread = (within + _WITHIN_FLOOR).sqrt()

        # With fewer rows than features, the same inverse comes cheaper from the rows' products (Woodbury).
        residuals = ((rows(chunk) - self.means[labels[chunk]]) / self.spread for chunk in _chunks(positions))
        self.residuals = torch.cat(list(residuals)) if self.count < width else None
        if self.residuals is None:
            self.products = torch.zeros(width, width)
            for part in residuals:
                self.products.addmm_(part.T, part)
        else:
            self.products = self.residuals @ self.residuals.T

    def solved(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """The weights and biases, without the priors."""
        means, factor = self.means / self.spread, self.products / self.count
        factor.diagonal().add_(shrinkage)
        factor = torch.linalg.cholesky(factor.T, out=factor.T)  # in place: it is symmetric, and LAPACK wants columns
        if self.residuals is None:
            weight = torch.cholesky_solve(means.T, factor).T
        else:
            explained = torch.cholesky_solve(self.residuals @ means.T / self.count, factor).T @ self.residuals
            weight = (means - explained) / shrinkage
        return weight / self.spread, -0.5 * (weight * means).sum(1)


def _cross_validation(
    rows: Features, examples: Examples, classes: int, seed: int
) -> Iterator[tuple[_Discriminant, np.ndarray]]:
    """Each fold's model and the positions that it has not seen, until enough have been held out."""
    positions, labels = examples.positions, torch.from_numpy(examples.labels)
    count = max(_FOLDS, len(positions) // _ENOUGH_HELD_OUT)
    fold_of = folds(examples.groups[positions], examples.labels[positions], count, seed)
    for fold in np.unique(fold_of):
        if (fold_of < fold).sum() >= _ENOUGH_HELD_OUT:
            return
        if (fold_of != fold).any():
            yield _Discriminant(rows, labels, positions[fold_of != fold], classes), positions[fold_of == fold]


def _tuned(rows: Features, labels: Tensor, trials: Iterable[tuple[_Discriminant, np.ndarray]]) -> Tuning:
    scores: dict[float, list[Tensor]] = {shrinkage: [] for shrinkage in _SHRINKAGES}
    truth: list[Tensor] = []
    priors: list[Tensor] = []
    for model, held in trials:
        held = held[model.sizes[labels[held]].numpy() > 0]  # a class's only image cannot be predicted
        if len(held):
            features = rows(held)
            truth.append(labels[held])
            priors.append(model.log_priors.expand(len(held), -1))
            for shrinkage in _SHRINKAGES:
                scores[shrinkage].append(torch.nn.functional.linear(features, *model.solved(shrinkage)))
        del model  # before the next fold's is built
    if not truth:
        return Tuning()
    fits = {each: _sharpened(torch.cat(scores[each]), torch.cat(priors), torch.cat(truth)) for each in _SHRINKAGES}
    best = min(fits, key=fits.__getitem__)
    return Tuning(best, fits[best][1])


def _sharpened(scores: Tensor, priors: Tensor, truth: Tensor) -> tuple[float, float]:
    """The least log loss that a multiple of the scores reaches, and that multiple.

    Log loss ranks the candidates more steadily than accuracy does. The labels are smoothed by one image's worth, so
    that the multiple stays finite when every prediction is right.
    """
    unit = 1 / float(scores.std(dim=1).mean().clamp(min=1e-9))

    def loss(sharpness: float) -> float:
        logits = scores * sharpness + priors
        return float(torch.nn.functional.cross_entropy(logits, truth, label_smoothing=1 / (len(truth) + 2)))

    return min((loss(sharpness), sharpness) for sharpness in (unit * np.geomspace(0.05, 100, 48)).tolist())


def _chunks(positions: np.ndarray) -> Iterator[np.ndarray]:
    return (positions[start : start + _CHUNK] for start in range(0, len(positions), _CHUNK))
