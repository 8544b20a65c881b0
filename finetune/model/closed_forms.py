"""The two linear models that need no training: a discriminant for one class of several, and ridge regression.

Both solve (S + shrinkage * I) w = m for a covariance S. Rows are read a chunk at a time, so memory does not grow with
their count.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from finetune.utils.batching import batched

Features = Callable[[np.ndarray], Tensor]  # the features at these positions

_WITHIN_FLOOR = 0.02  # added to each feature's variance within classes, in units of its whole variance


class _Covariance:
    """Of centred rows. With fewer rows than features, its inverse comes cheaper from the rows' products (Woodbury)."""

    def __init__(self, centred: Iterable[Tensor], count: int, width: int) -> None:
        self.count = count
        self.rows = torch.cat(list(centred)) if count < width else None
        if self.rows is None:
            self.products = torch.zeros(width, width)
            for part in centred:
                self.products.addmm_(part.T, part)
        else:
            self.products = self.rows @ self.rows.T

    def solve(self, targets: Tensor, shrinkage: float) -> Tensor:
        """Each row of `targets` times the inverse of the shrunk covariance."""
        factor = self.products / self.count
        factor.diagonal().add_(shrinkage)
        factor = torch.linalg.cholesky(factor.T, out=factor.T)  # in place: it is symmetric, and LAPACK wants columns
        if self.rows is None:
            return torch.cholesky_solve(targets.T, factor).T
        explained = torch.cholesky_solve(self.rows @ targets.T / self.count, factor).T @ self.rows
        return (targets - explained) / shrinkage


class Discriminant:
    """Take each class as a Gaussian with its own mean m_c and a shared covariance S. The log of its posterior is then,
    up to a term that all classes share, linear in the features z:

        w_c . z - w_c . m_c / 2 + log prior_c,    where w_c = (S + shrinkage * D)^-1 m_c, and D is S's diagonal.

    `offsets` are the log priors, which `balanced` makes equal.
    """

    def __init__(self, rows: Features, labels: Tensor, positions: np.ndarray, classes: int, balanced: bool) -> None:
        count, width = len(positions), rows(positions[:1]).shape[1]
        self.sizes = torch.bincount(labels[positions], minlength=classes)
        priors = self.sizes.clamp(max=1) if balanced else self.sizes
        self.offsets = (priors / priors.sum()).clamp(min=1e-12).log()
        self.means, squares = torch.zeros(classes, width), torch.zeros(width, dtype=torch.float64)
        for chunk in batched(positions):
            part = rows(chunk)
            self.means.index_add_(0, labels[chunk], part)
            squares += part.square().sum(0)
        self.means /= self.sizes.clamp(min=1)[:, None]
        # From here on each feature is in units of its spread within classes, which turns D into the identity.
        within = (squares.float() - self.sizes.float() @ self.means.square()).clamp(min=0) / count
        self.spread = (within + _WITHIN_FLOOR).sqrt()
        residuals = ((rows(chunk) - self.means[labels[chunk]]) / self.spread for chunk in batched(positions))
        self.covariance = _Covariance(residuals, count, width)

    def solved(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """The weights and biases, without the offsets."""
        means = self.means / self.spread
        weight = self.covariance.solve(means, shrinkage)
        return weight / self.spread, -0.5 * (weight * means).sum(1)


class Ridge:
    """Least squares for each column of `targets`, whose means are the `offsets`.

    For a column of 0s and 1s, its direction is that of the discriminant between the two.
    """

    def __init__(self, rows: Features, targets: Tensor, positions: np.ndarray) -> None:
        count, width = len(positions), rows(positions[:1]).shape[1]
        self.offsets = targets[positions].mean(dim=0)
        self.mean, self.cross = torch.zeros(width), torch.zeros(targets.shape[1], width)
        for chunk in batched(positions):
            part = rows(chunk)
            self.mean += part.sum(dim=0) / count
            self.cross.addmm_((targets[chunk] - self.offsets).T, part, alpha=1 / count)
        self.covariance = _Covariance((rows(chunk) - self.mean for chunk in batched(positions)), count, width)

    def solved(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """The weights and biases, without the offsets."""
        weight = self.covariance.solve(self.cross, shrinkage)
        return weight, -weight @ self.mean
