"""Weighs the members of a multi-class linear probe by their held-out scores, which is known as stacking.

Everything is judged by log loss, which ranks candidates more steadily than accuracy. On a few hundred images, a
weighted sum is also more accurate than the one member that scores best.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from finetune.tasks.closed_forms import HeldOutScores, Member

# The standard deviation of an image's logits is searched between these.
_SCALE_RANGE = (0.05, 100.0)
_BISECTIONS = 10
# It pulls the members' weights towards one another, against the summed loss. So it matters only with few images.
_PENALTY = 2.0


def stack_members(held_out: HeldOutScores, class_weights: Tensor | None) -> dict[Member, float]:
    """Keep the best shrinkage of each kind of member, and return the weights that give their sum the least loss."""
    loss = _LogLoss(held_out, class_weights)
    best: dict[Member, tuple[float, float, Member]] = {}
    for member, scores in held_out.by_member.items():
        kind = member._replace(shrinkage=0)
        result = (*loss.fit_scale(_normalise(scores)[0]), member)
        best[kind] = min(best.get(kind, result), result)
    _, scales, members = zip(*best.values(), strict=True)
    normalised, spreads = zip(*(_normalise(held_out.by_member[member]) for member in members), strict=True)

    stacked = torch.stack(normalised)
    log_weights = (torch.tensor(scales) / len(members)).log()
    image_count = len(held_out.targets)

    def evaluate() -> Tensor:
        weights = log_weights.clamp(max=math.log(_SCALE_RANGE[1])).exp()
        value, gradient = loss.evaluate(torch.tensordot(weights, stacked, dims=1))
        deviations = log_weights - log_weights.mean()
        log_weights.grad = weights * (stacked * gradient).sum((1, 2)) + 2 * _PENALTY / image_count * deviations
        return value + _PENALTY / image_count * deviations.square().sum()

    torch.optim.LBFGS([log_weights], max_iter=30, line_search_fn="strong_wolfe").step(evaluate)
    weights = log_weights.exp().clamp(_SCALE_RANGE[0] / len(members) / 10, _SCALE_RANGE[1]) / torch.tensor(spreads)
    return dict(zip(members, weights.tolist(), strict=True))


def _normalise(scores: Tensor) -> tuple[Tensor, float]:
    """Give the rows a mean of 0 and, on average, a standard deviation of 1. Return also what they were divided by."""
    spread = float(scores.std(dim=1).mean().clamp(min=1e-9))
    return (scores - scores.mean(dim=1, keepdim=True)) / spread, spread


class _LogLoss:
    """The mean cross-entropy of held-out scores, with the log priors added."""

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
        log_probabilities = (scores + self.log_priors).log_softmax(dim=1)
        loss = -(self.image_weights * self.targets * log_probabilities).sum()
        return loss, self.image_weights * (log_probabilities.exp() - self.targets)

    def fit_scale(self, scores: Tensor) -> tuple[float, float]:
        """Return the least loss that a multiple of the scores reaches, and that multiple. The loss is convex in it."""
        low, high = _SCALE_RANGE
        for _ in range(_BISECTIONS):
            scale = math.sqrt(low * high)
            loss, gradient = self.evaluate(scale * scores)
            if (gradient * scores).sum() > 0:
                high = scale
            else:
                low = scale
        return float(loss), scale
