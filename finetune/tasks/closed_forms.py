"""The two linear models behind the linear probe: linear discriminant analysis (LDA) and ridge regression.

Neither needs gradient descent. Both solve (S + shrinkage * I) w = m for a covariance matrix S. Features are read one
batch at a time, so memory does not grow with the number of images. A model on only some of the features needs no new
pass over them, as its covariance is a block of S.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.tasks.logistic import fit_logistic_regression
from finetune.utils.batching import batched

FeatureReader = Callable[[np.ndarray], Tensor]  # returns the features of the images with these indices

_WITHIN_CLASS_FLOOR = 0.02  # added to each feature's within-class variance, in units of its total variance
_SIGN_VECTORS = 64


class Member(NamedTuple):
    """One linear model that a probe can be made of. A probe is a weighted sum of a few, and so is linear too.

    Attributes:
        start: The first of the features that it uses.
        stop: The end of that range.
        shrinkage: Its regularisation. For a logistic regression, that is the L2 penalty.
        is_logistic: It is a logistic regression, and not the task's closed form.
    """

    start: int
    stop: int
    shrinkage: float
    is_logistic: bool = False


@dataclass(frozen=True)
class ProbeHyperparameters:
    """The settings of a linear probe that are chosen on held-out images. Checkpoints store the field names.

    Attributes:
        shrinkage: The regularisation that is added to the covariance's diagonal.
        sharpness: The logit scale, which turns the closed form's scores into logits. Multi-label has one per label.
        shift: The bias of each label's Platt scaling, for multi-label.
        members: The fields of each `Member`, with its `weight`. None means the closed form on all the features.
    """

    shrinkage: float = 1.0
    sharpness: float | list[float] | None = None
    shift: list[float] | None = None
    members: list[dict[str, Any]] | None = None

    @classmethod
    def combining(cls, weights: dict[Member, float], sharpness: float | None = None) -> "ProbeHyperparameters":
        """Describe a weighted sum of members, in the plain values that a checkpoint can hold."""
        members = [member._asdict() | {"weight": weight} for member, weight in weights.items()]
        return cls(shrinkage=next(iter(weights)).shrinkage, sharpness=sharpness, members=members)


@dataclass(frozen=True)
class HeldOutScores:
    """The scores of closed forms on images that they were not fitted on, with one row per image.

    Attributes:
        by_member: The scores of each candidate, without the offsets.
        offsets: The offsets of the closed form that scored the image.
        targets: The encoded labels.
    """

    by_member: dict[Member, Tensor]
    offsets: Tensor
    targets: Tensor

    def find_least_squared_error(self) -> Member:
        """Return the member whose scores are closest to the targets."""

        def compute_error(member: Member) -> float:
            predictions = self.by_member[member] + self.offsets
            return float((predictions - self.targets).square().mean())

        return min(self.by_member, key=compute_error)


class ClosedForm(ABC):
    """The statistics of a set of images, from which a linear layer can be solved for any shrinkage.

    Attributes:
        offsets: A constant for each output. It is kept apart from the bias, since a logit scale may not apply to it.
    """

    offsets: Tensor
    covariance: "_Covariance"

    @abstractmethod
    def solve(self, member: Member) -> tuple[Tensor, Tensor]:
        """Return the weight for the member's own features, and the bias without the offsets."""

    def combine(self, hyperparameters: ProbeHyperparameters) -> tuple[Tensor, Tensor]:
        """Return the weight for all the features, and the bias without the offsets."""
        width = self.covariance.width
        if hyperparameters.members is None:
            return self.solve(Member(0, width, hyperparameters.shrinkage))
        weight = torch.zeros(len(self.offsets), width)
        bias = torch.zeros(len(self.offsets))
        for stored in hyperparameters.members:
            member = Member(*(stored[name] for name in Member._fields))
            member_weight, member_bias = self.solve(member)
            weight[:, member.start : member.stop] += stored["weight"] * member_weight
            bias += stored["weight"] * member_bias
        return weight, bias

    def can_predict(self, targets: Tensor) -> np.ndarray:
        """Return a mask of the targets that this model has a chance of predicting."""
        return np.ones(len(targets), dtype=bool)


class LinearDiscriminant(ClosedForm):
    """Linear discriminant analysis, which models each class as a Gaussian with mean m_c and a shared covariance S.

    Up to a term that all classes share, the log posterior of a class is then linear in the features z:

        w_c . z - w_c . m_c / 2 + log prior_c,    where w_c = (S + shrinkage * D)^-1 m_c, and D is S's diagonal.

    The `offsets` are the log priors, which `balanced` makes equal.

    A member that is a logistic regression has no closed form. `logistic.py` fits it on the same images, on demand.
    """

    def __init__(
        self,
        read_features: FeatureReader,
        labels: Tensor,
        indices: np.ndarray,
        class_count: int,
        balanced: bool,
    ) -> None:
        image_count = len(indices)
        width = read_features(indices[:1]).shape[1]
        self._fit_logistic = partial(fit_logistic_regression, read_features, labels, indices, class_count)
        self._logistic_solutions: dict[Member, tuple[Tensor, Tensor]] = {}
        self.class_sizes = torch.bincount(labels[indices], minlength=class_count)
        priors = self.class_sizes
        if balanced:
            priors = priors.clamp(max=1)
        self.offsets = (priors / priors.sum()).clamp(min=1e-12).log()

        self.class_means = torch.zeros(class_count, width)
        total_squares = torch.zeros(width, dtype=torch.float64)
        for batch in batched(indices):
            features = read_features(batch)
            self.class_means.index_add_(0, labels[batch], features)
            total_squares += features.square().sum(0)
        self.class_means /= self.class_sizes.clamp(min=1)[:, None]

        # From here on each feature is in units of its within-class deviation, which turns D into the identity.
        between_squares = self.class_sizes.float() @ self.class_means.square()
        within_variance = (total_squares.float() - between_squares).clamp(min=0) / image_count
        self.within_std = (within_variance + _WITHIN_CLASS_FLOOR).sqrt()

        def read_residuals(batch: np.ndarray) -> Tensor:
            residuals = read_features(batch) - self.class_means[labels[batch]]
            return residuals / self.within_std

        self.covariance = _Covariance(map(read_residuals, batched(indices)), image_count, width)

    def solve(self, member: Member) -> tuple[Tensor, Tensor]:
        used = slice(member.start, member.stop)
        if member.is_logistic:
            if member not in self._logistic_solutions:
                self._logistic_solutions[member] = self._fit_logistic(used, member.shrinkage)
            return self._logistic_solutions[member]
        means = self.class_means[:, used] / self.within_std[used]
        solved = self.covariance.restrict(used).solve(torch.cat([means, _make_signs(means.shape[1])]), member.shrinkage)
        weight, solved_signs = solved.split([len(means), _SIGN_VECTORS])
        bias = -0.5 * (weight * means).sum(1) + self._correct_for_class_sizes(solved_signs, member.shrinkage)
        return weight / self.within_std[used], bias

    def _correct_for_class_sizes(self, solved_signs: Tensor, shrinkage: float) -> Tensor:
        """Return what each class's bias lacks because its mean is only an estimate.

        The mean of n images is off by a squared Mahalanobis distance of T / n, where T is that of one new image from
        the true mean. With thousands of features T is large, and a rare class would hardly ever be predicted.
        T follows from the effective number of features, tr(S (S + shrinkage)^-1), by the leave-one-out formula. That
        trace is estimated from random signs that have been multiplied by the inverse (Hutchinson's method).
        """
        width = solved_signs.shape[1]
        inverse_trace = float((solved_signs * _make_signs(width)).sum(1).mean())
        effective_width = max(0.0, width - shrinkage * inverse_trace)
        image_count = int(self.class_sizes.sum())
        degrees_of_freedom = image_count - int((self.class_sizes > 0).sum())
        distance = effective_width * image_count / max(degrees_of_freedom - effective_width, 1.0)
        corrections = 0.5 * distance / self.class_sizes.clamp(min=1)
        return torch.where(self.class_sizes > 0, corrections - corrections.min(), 0)

    def can_predict(self, targets: Tensor) -> np.ndarray:
        """Rule out classes that this model has not seen, as when a class's only image is held out."""
        return self.class_sizes[targets].numpy() > 0


class Ridge(ClosedForm):
    """Ridge regression for each column of `targets`, whose means are the `offsets`.

    For a column of 0s and 1s, the weights have the same direction as those of LDA between the two.
    """

    def __init__(self, read_features: FeatureReader, targets: Tensor, indices: np.ndarray) -> None:
        image_count = len(indices)
        width = read_features(indices[:1]).shape[1]
        self.offsets = targets[indices].mean(dim=0)
        self.feature_mean = torch.zeros(width)
        self.cross_covariance = torch.zeros(targets.shape[1], width)
        for batch in batched(indices):
            features = read_features(batch)
            centred_targets = targets[batch] - self.offsets
            self.feature_mean += features.sum(dim=0) / image_count
            self.cross_covariance.addmm_(centred_targets.T, features, alpha=1 / image_count)

        centred_batches = (read_features(batch) - self.feature_mean for batch in batched(indices))
        self.covariance = _Covariance(centred_batches, image_count, width)

    def solve(self, member: Member) -> tuple[Tensor, Tensor]:
        used = slice(member.start, member.stop)
        weight = self.covariance.restrict(used).solve(self.cross_covariance[:, used], member.shrinkage)
        bias = -weight @ self.feature_mean[used]
        return weight, bias


@cache
def _make_signs(width: int) -> Tensor:
    """Return the same random rows of 1 and -1 every time."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (_SIGN_VECTORS, width), generator=generator) * 2.0 - 1


class _Covariance:
    """The covariance matrix of centred rows.

    With fewer rows than features, it is cheaper to invert the rows' Gram matrix and apply the Woodbury identity.
    """

    def __init__(self, centred_batches: Iterable[Tensor], row_count: int, width: int) -> None:
        self.row_count = row_count
        self.width = width
        self._restricted: dict[tuple[int, int], _Covariance] = {}
        self.rows: Tensor | None = None
        if row_count < width:
            self.rows = torch.cat(list(centred_batches))
            self.products = self.rows @ self.rows.T
        else:
            self.products = torch.zeros(width, width)
            for batch in centred_batches:
                self.products.addmm_(batch.T, batch)

    def restrict(self, used: slice) -> "_Covariance":
        """Return the covariance of a range of the features."""
        width = used.stop - used.start
        if width == self.width:
            return self
        key = (used.start, used.stop)
        if key not in self._restricted:
            if self.rows is None:
                part = copy.copy(self)
                part.width = width
                part._restricted = {}
                part.products = self.products[used, used]
            else:
                part = _Covariance([self.rows[:, used]], self.row_count, width)
            self._restricted[key] = part
        return self._restricted[key]

    def solve(self, vectors: Tensor, shrinkage: float) -> Tensor:
        """Multiply each row of `vectors` by the inverse of the shrunk covariance."""
        matrix = self.products / self.row_count
        matrix.diagonal().add_(shrinkage)
        # LAPACK wants column-major input. The matrix is symmetric, so its transpose can be factorised in place.
        factor = torch.linalg.cholesky(matrix.T, out=matrix.T)
        if self.rows is None:
            return torch.cholesky_solve(vectors.T, factor).T
        projections = self.rows @ vectors.T / self.row_count
        explained = torch.cholesky_solve(projections, factor).T @ self.rows
        return (vectors - explained) / shrinkage
