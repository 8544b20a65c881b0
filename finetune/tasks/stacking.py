"""Weighs the members of a multi-class linear probe by their held-out scores, which is known as stacking.

Everything is judged by the Brier score, which is the squared error of the probabilities. It ranks candidates more
steadily than accuracy. Unlike the log loss it is bounded, so LDA's few confident mistakes do not outweigh its accuracy.
On a few hundred images, a weighted sum is more accurate than the one member that scores best.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from finetune.tasks.closed_forms import HeldOutScores, Member

# The standard deviation of an image's logits is searched between these.
_SCALE_RANGE = (0.05, 100.0)
_BISECTIONS = 10
_FLAT_SLOPE = 1e-7
_MIN_WEIGHT = 0.002  # so that a probe on useless features still ranks the classes
# It pulls the members' weights towards one another, against the summed loss. So it matters only with few images.
_PENALTY = 0.2


class _Scaled(NamedTuple):
    """A member alone, at the scale that suits it best."""

    loss: float
    scale: float
    member: Member


def stack_members(held_out: HeldOutScores, class_weights: Tensor | None) -> dict[Member, float]:
    """Keep the best shrinkage of each kind of member, and return the weights that give their sum the least loss."""
    loss = _BrierScore(held_out, class_weights)
    by_kind: dict[tuple[int, int, bool], list[_Scaled]] = defaultdict(list)
    for member, scores in held_out.by_member.items():
        normalised, _ = _normalise(scores)
        by_kind[member.start, member.stop, member.is_logistic].append(_Scaled(*loss.fit_scale(normalised), member))
    kept = [min(results) for results in by_kind.values()]

    normalised_scores, spreads = zip(*(_normalise(held_out.by_member[result.member]) for result in kept), strict=True)
    initial_weights = torch.tensor([result.scale for result in kept]) / len(kept)
    weights = _fit_weights(torch.stack(normalised_scores), initial_weights, loss) / torch.tensor(spreads)
    return {result.member: float(weight) for result, weight in zip(kept, weights, strict=True)}


def _fit_weights(scores: Tensor, initial_weights: Tensor, loss: "_BrierScore") -> Tensor:
    """Minimise the loss of a weighted sum of `scores`, over the logarithms of the weights, which keeps them positive.

    The gradient is written out, since a probe may be fitted where autograd is off.
    """
    log_weights = initial_weights.log()
    largest = math.log(_SCALE_RANGE[1])
    penalty = _PENALTY / scores.shape[1]

    def evaluate() -> Tensor:
        weights = log_weights.clamp(max=largest).exp()
        value, gradient = loss.evaluate(torch.tensordot(weights, scores, dims=1))
        loss_gradient = weights * (scores * gradient).sum((1, 2)) * (log_weights < largest)
        deviations = log_weights - log_weights.mean()
        log_weights.grad = loss_gradient + 2 * penalty * deviations
        return value + penalty * deviations.square().sum()

    torch.optim.LBFGS([log_weights], max_iter=30, line_search_fn="strong_wolfe").step(evaluate)
    return log_weights.clamp(max=largest).exp().clamp(min=_MIN_WEIGHT)


def _normalise(scores: Tensor) -> tuple[Tensor, float]:
    """Give the rows a mean of 0 and, on average, a standard deviation of 1. Return also what they were divided by."""
    spread = float(scores.std(dim=1).mean().clamp(min=1e-9))
    return (scores - scores.mean(dim=1, keepdim=True)) / spread, spread


class _BrierScore:
    """The mean Brier score of held-out scores, with the log priors added."""

    def __init__(self, held_out: HeldOutScores, class_weights: Tensor | None) -> None:
        labels = held_out.targets
        self.log_priors = held_out.offsets
        # Smoothing the labels by one image's worth keeps the scale finite when every prediction is correct.
        smoothing = 1 / (len(labels) + 2)
        class_count = self.log_priors.shape[1]
        self.targets = functional.one_hot(labels, class_count) * (1 - smoothing) + smoothing / class_count
        image_weights = torch.ones(len(labels)) if class_weights is None else class_weights[labels]
        self.image_weights = (image_weights / image_weights.sum())[:, None]

    def evaluate(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and its gradient with respect to the scores."""
        probabilities = (scores + self.log_priors).softmax(dim=1)
        errors = probabilities - self.targets
        mean_errors = (errors * probabilities).sum(dim=1, keepdim=True)
        gradient = 2 * self.image_weights * probabilities * (errors - mean_errors)
        return (self.image_weights * errors.square()).sum(), gradient

    def fit_scale(self, scores: Tensor) -> tuple[float, float]:
        """Return the least loss that a multiple of the scores reaches, and that multiple."""
        low, high = _SCALE_RANGE
        for _ in range(_BISECTIONS):
            scale = math.sqrt(low * high)
            loss, gradient = self.evaluate(scale * scores)
            # The loss is flat where the probabilities have saturated, and that scale is too high as well.
            if (gradient * scores).sum() > -_FLAT_SLOPE:
                high = scale
            else:
                low = scale
        return float(loss), scale
