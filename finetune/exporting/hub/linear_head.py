"""The head of an exported model, and folding it into the one linear layer that a stock class has."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finetune.inference.classifier import Classifier
from finetune.model.head import Head


@dataclass(frozen=True)
class LinearHead:
    """A head whose outputs are a linear function of the stock features.

    Attributes:
        head: It has one linear layer, and takes no square root of a feature that it uses.
        columns: The stock features among the head's inputs. The others have a weight of zero.
        temperature: What the logits are divided by.
        thresholds: The decision thresholds of a multi-label model, if they were tuned.
    """

    head: Head
    columns: slice
    temperature: float
    thresholds: list[float] | None

    @torch.no_grad()
    def compute_outputs(self, stock_features: Tensor) -> Tensor:
        """Return calibrated logits or a regression's values, step by step and without any folding."""
        features = stock_features.new_zeros(len(stock_features), self.head.in_features)
        features[:, self.columns] = stock_features
        outputs: Tensor = self.head(features)
        return outputs / self.temperature

    @torch.no_grad()
    def fold(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of one layer that also standardises, scales targets and calibrates."""
        linear = self.head.last_linear
        assert linear is not None
        weight = linear.weight.double()
        bias = linear.bias.double()
        standardize = self.head.standardize
        if standardize is not None:
            # W ((x - mean) * factor) + b = (W * factor) x + (b - (W * factor) mean)
            factor = standardize.gain.double() * (standardize.variance + standardize.floor).double().rsqrt()
            weight = weight * factor
            bias = bias - weight @ standardize.mean.double()
        scale = self.head.scale
        if scale is not None:
            weight = weight * scale.deviation[:, None]
            bias = bias * scale.deviation + scale.mean
        weight = weight[:, self.columns] / self.temperature
        return weight.float(), (bias / self.temperature).float()


def copy_head(model: Classifier, columns: slice | None) -> LinearHead | None:
    """Return the run's own head, if it is linear in these columns of its features and ignores the others."""
    head = model.fc
    architecture = model.architecture
    if columns is None or architecture.head.class_path or not head.is_linear:
        return None
    assert head.last_linear is not None
    is_used = head.last_linear.weight.ne(0).any(dim=0)
    if is_used.sum() > is_used[columns].sum():
        return None
    if head.standardize is not None and head.standardize.rooted[is_used].any():
        return None
    return LinearHead(head, columns, architecture.temperature, architecture.thresholds)
