"""Fitting a linear head in closed form.

The closed forms' scores are not logits as they come: a discriminant is too sure of itself, and ridge regression knows
nothing of probabilities. So they are multiplied by a `sharpness`, which held-out rows choose along with the shrinkage.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.data.splits import folds
from finetune.model.closed_forms import Discriminant, Features, Ridge
from finetune.model.freezing import eval_mode
from finetune.model.head import TRAINING_GAIN, Head
from finetune.tasks import MULTICLASS, MULTILABEL
from finetune.utils.batching import batched, subsample

_SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FOLDS = 5
_ENOUGH_HELD_OUT = 1500  # rows; more would not change the choice
_FEWEST_UNSEEN, _MANY_ROWS = 50, 50_000
_VARIANCE_FLOOR = 1e-3  # as a share of the mean variance at the same depth
# The solved weights are stored this large, and the features that much smaller. The function is the same, but an
# optimizer step of the usual size now adjusts the solution, where it would otherwise write over it.
_WEIGHT_SIZE = 1.0
_USUAL_SLOPE = 8.0  # turns a least-squares score for a 0/1 label into about its logit

_Form = Discriminant | Ridge


@dataclass(frozen=True)
class ProbeHyperparameters:
    """Multi-label has a `sharpness` and a `shift` of its own for each label."""

    shrinkage: float = 1.0
    sharpness: float | list[float] | None = None
    shift: list[float] | None = None


@dataclass(frozen=True)
class ProbeData:
    """`labels` and `groups` are indexed by position, like `features`; `positions` are those to learn from.

    With `balanced`, a class's size says nothing of how likely it is.
    """

    features: Features
    labels: np.ndarray
    groups: np.ndarray
    positions: np.ndarray
    balanced: bool = False


@torch.no_grad()
def fit_standardization(head: Head, examples: ProbeData) -> None:
    """Give each feature a mean of 0 and the same deviation."""
    assert head.standardize is not None
    layer = head.standardize
    total = squares = torch.zeros(head.in_features, dtype=torch.float64)
    for chunk in batched(examples.positions):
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
def fit_probe(
    head: Head,
    examples: ProbeData,
    seed: int,
    tuning: ProbeHyperparameters | None = None,
    unseen: np.ndarray | None = None,
) -> ProbeHyperparameters:
    """Set the head's standardisation and its one linear layer.

    Without a `tuning`, it is found on the `unseen` positions if there are enough, else by cross-validation. After
    fine-tuning, only the former is fair: the backbone has learnt every row that cross-validation could hold out.
    """
    layer, linear = head.standardize, head.last_linear
    assert layer is not None and linear is not None
    fit_standardization(head, examples)
    layer.gain.fill_(1)
    problem = _Problem(head, examples)
    has_unseen = unseen is not None and len(unseen) >= _FEWEST_UNSEEN
    if tuning is None and not has_unseen:
        tuning = problem.tuned(problem.cross_validation(seed))
    form = problem.form(examples.positions)
    if tuning is None and unseen is not None:
        tuning = problem.tuned([(form, subsample(unseen, _ENOUGH_HELD_OUT))])
    assert tuning
    weight, bias = problem.layer(form, tuning)
    size = float(weight.square().mean().sqrt().clamp(min=1e-6)) / _WEIGHT_SIZE
    layer.gain.fill_(size)
    linear.weight.copy_(weight / size)
    linear.bias.copy_(bias)
    return tuning


@torch.no_grad()
def predict_out_of_fold(
    head: Head,
    examples: ProbeData,
    seed: int,
    tuning: ProbeHyperparameters | None = None,
    everything: bool = True,
    also: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Positions with the outputs of heads like this one that had not seen them. `head` itself is left as it is.

    Without `everything`, only enough to judge by. The positions in `also` are predicted, and never learnt from.
    """
    head = copy.deepcopy(head).float().cpu()
    assert head.standardize is not None
    if head.scale:
        head.scale.fit(torch.from_numpy(examples.labels[examples.positions]))
    fit_standardization(head, examples)
    head.standardize.gain.fill_(1)
    problem = _Problem(head, examples)
    tuning = tuning or problem.tuned(problem.cross_validation(seed))
    for form, held in problem.cross_validation(seed, everything):
        weight, bias = problem.layer(form, tuning)
        for chunk in batched(held if also is None else np.concatenate([held, also])):
            outputs = functional.linear(problem.rows(chunk), weight, bias)
            yield chunk, head.scale(outputs) if head.scale else outputs
        also = None


@torch.no_grad()
def rescale_logits(head: Head) -> None:
    """Ready a solved head for training a backbone under it. Any other head is left as it is.

    As solved, it is already sure of the training images, and so would send the backbone next to no gradient. Its
    logits are scaled down, which changes no ranking, and its weights take usual steps again.
    """
    layer, linear = head.standardize, head.last_linear
    if layer is None or linear is None or layer.gain == layer.gain.new_tensor(TRAINING_GAIN):
        return
    linear.weight.mul_(head.task.logit_rescale * layer.gain / TRAINING_GAIN)
    linear.bias.mul_(head.task.logit_rescale)
    layer.gain.fill_(TRAINING_GAIN)


class _Problem:
    """Standardised rows with their labels, and the closed form that suits the head's task."""

    def __init__(self, head: Head, examples: ProbeData) -> None:
        self.head, self.examples = head, examples
        self.labels = head.in_standard_units(torch.from_numpy(examples.labels))

    def rows(self, positions: np.ndarray) -> Tensor:
        layer = self.head.standardize
        assert layer is not None
        standardized, done = torch.empty(len(positions), self.head.in_features), 0
        with eval_mode(layer):
            for chunk in batched(positions):
                standardized[done : done + len(chunk)] = layer(self.examples.features(chunk).to(layer.mean.device))
                done += len(chunk)
        return standardized

    def form(self, positions: np.ndarray) -> _Form:
        if self.head.task is MULTICLASS:
            return Discriminant(self.rows, self.labels, positions, self.head.out_features, self.examples.balanced)
        return Ridge(self.rows, self.labels.float(), positions)

    def layer(self, form: _Form, tuning: ProbeHyperparameters) -> tuple[Tensor, Tensor]:
        """The weights and biases of the head's linear layer."""
        weight, bias = form.solved(tuning.shrinkage)
        if isinstance(form, Discriminant):
            # With nothing to cross-validate on, put each class's own mean a few logits ahead.
            sharpness = torch.tensor(tuning.sharpness or 3 / float((weight * form.means).sum(1).mean().clamp(min=1e-6)))
            return weight * sharpness, bias * sharpness + form.offsets
        if self.head.task is not MULTILABEL:
            return weight, bias + form.offsets
        slopes = torch.tensor(tuning.sharpness or [_USUAL_SLOPE] * len(bias))
        shifts = torch.tensor(tuning.shift) if tuning.shift else -slopes / 2
        return weight * slopes[:, None], (bias + form.offsets) * slopes + shifts

    def cross_validation(self, seed: int, everything: bool = False) -> Iterator[tuple[_Form, np.ndarray]]:
        """Each fold's model and the positions that it has not seen, until enough (or all) have been held out."""
        examples, positions = self.examples, self.examples.positions
        count = max(_FOLDS, len(positions) // _ENOUGH_HELD_OUT)
        if everything:  # each fold is a whole solve, and half of very many rows is plenty to learn from
            count = _FOLDS if len(positions) < _MANY_ROWS else 2
        fold_of = folds(examples.groups[positions], self.head.task.strata(examples.labels[positions]), count, seed)
        for fold in np.unique(fold_of):
            if (fold_of < fold).sum() >= _ENOUGH_HELD_OUT and not everything:
                return
            if (fold_of != fold).any():
                yield self.form(positions[fold_of != fold]), positions[fold_of == fold]

    def tuned(self, trials: Iterable[tuple[_Form, np.ndarray]]) -> ProbeHyperparameters:
        scores: dict[float, list[Tensor]] = {shrinkage: [] for shrinkage in _SHRINKAGES}
        labels: list[Tensor] = []
        added: list[Tensor] = []
        for form, held in trials:
            if isinstance(form, Discriminant):
                held = held[form.sizes[self.labels[held]].numpy() > 0]  # a class's only image cannot be predicted
            if len(held):
                features = self.rows(held)
                labels.append(self.labels[held])
                added.append(form.offsets.expand(len(held), -1))
                for shrinkage in _SHRINKAGES:
                    scores[shrinkage].append(functional.linear(features, *form.solved(shrinkage)))
            del form  # before the next fold's is built
        if not labels:
            return ProbeHyperparameters()
        truth, offsets = torch.cat(labels), torch.cat(added)
        if self.head.task is MULTICLASS:
            weights = None
            if self.examples.balanced:
                weights = 1 / truth.bincount(minlength=self.head.out_features).clamp(min=1)
            fits = {each: _sharpened(torch.cat(scores[each]), offsets, truth, weights) for each in _SHRINKAGES}
            best = min(fits, key=fits.__getitem__)
            return ProbeHyperparameters(best, fits[best][1])
        best = min(_SHRINKAGES, key=lambda each: float((torch.cat(scores[each]) + offsets - truth).square().mean()))
        if self.head.task is not MULTILABEL:
            return ProbeHyperparameters(best)
        slopes, shifts = _logistic(torch.cat(scores[best]) + offsets, truth)
        return ProbeHyperparameters(best, slopes.tolist(), shifts.tolist())


def _sharpened(scores: Tensor, priors: Tensor, truth: Tensor, weights: Tensor | None) -> tuple[float, float]:
    """The least log loss that a multiple of the scores reaches, and that multiple.

    Log loss ranks the candidates more steadily than accuracy does. The labels are smoothed by one image's worth, so
    that the multiple stays finite when every prediction is right.
    """
    unit = 1 / float(scores.std(dim=1).mean().clamp(min=1e-9))

    def loss(sharpness: float) -> float:
        logits = scores * sharpness + priors
        return float(functional.cross_entropy(logits, truth, weights, label_smoothing=1 / (len(truth) + 2)))

    return min((loss(sharpness), sharpness) for sharpness in (unit * np.geomspace(0.05, 100, 48)).tolist())


def _logistic(scores: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """For each column, the slope and shift that make its scores logits, with labels smoothed by one image's worth.

    Each of a range of slopes gets the shift at which the probabilities add up to the labels, found by bisection.
    """
    smoothed = (truth * len(truth) + 0.5) / (len(truth) + 1)
    slopes, shifts, losses = _USUAL_SLOPE * torch.logspace(-1, 1, 21), [], []
    for slope in slopes:
        low, high = torch.full((truth.shape[1],), -100.0), torch.full((truth.shape[1],), 100.0)
        for _ in range(16):
            shift = (low + high) / 2
            too_high = (scores * slope + shift).sigmoid().sum(0) > smoothed.sum(0)
            low, high = torch.where(too_high, low, shift), torch.where(too_high, shift, high)
        shifts.append(shift)
        each = functional.binary_cross_entropy_with_logits(scores * slope + shift, smoothed, reduction="none")
        losses.append(each.mean(dim=0))
    best = torch.stack(losses).argmin(dim=0)
    return slopes[best], torch.stack(shifts).gather(0, best[None])[0]
