"""Multinomial logistic regression, as one member of a multi-class linear probe.

LDA suits classes that are compact clouds. Logistic regression assumes less, and does better on rare classes.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.utils.batching import batched, subsample

# The L2 penalty against the summed loss, on standardised features. It is strong, as the probe rescales the result.
PENALTY = 30.0
_ITERATIONS = 25
# The features are held in memory, and each iteration multiplies them by the weights.
_MAX_VALUES = 2**23
_MAX_PRODUCTS = 5 * 10**8


def count_logistic_rows(width: int, class_count: int) -> int:
    """Return how many images a logistic regression of this size is fitted on at most."""
    return max(1, min(_MAX_VALUES // width, _MAX_PRODUCTS // (width * class_count)))


def fit_logistic_regression(
    read_features: Callable[[np.ndarray], Tensor],
    labels: Tensor,
    indices: np.ndarray,
    class_count: int,
    used: slice,
    penalty: float,
) -> tuple[Tensor, Tensor]:
    """Return the weight for the `used` features, and the bias without the log priors, as LDA gives them."""
    indices = subsample(indices, count_logistic_rows(used.stop - used.start, class_count))
    features = torch.cat([read_features(batch)[:, used].clone() for batch in batched(indices)])
    inputs = functional.pad(features, (0, 1), value=1.0)  # the last column's weights are the bias
    targets = functional.one_hot(labels[indices], class_count).float()
    weight = torch.zeros(class_count, inputs.shape[1])

    def evaluate() -> Tensor:
        log_probabilities = (inputs @ weight.T).log_softmax(dim=1)
        weight.grad = ((log_probabilities.exp() - targets).T @ inputs + penalty * weight) / len(inputs)
        loss = -(log_probabilities * targets).sum() + penalty / 2 * weight.square().sum()
        return loss / len(inputs)

    optimizer = torch.optim.LBFGS([weight], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")
    optimizer.step(evaluate)
    log_priors = (targets.sum(0).clamp(min=0.5) / len(inputs)).log()
    return weight[:, :-1], weight[:, -1] - log_priors
