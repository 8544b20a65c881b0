"""Gives an exported graph the plainest form of attention that is right for the model.

While it is being traced, transformers passes attention a mask that hides nothing. The exporter then adds a guard
against masked rows, and both take time in every layer.
"""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from finetune.inference.classifier import Classifier
from finetune.model.converted_linears import is_plain_attention


class PlainAttention(TorchFunctionMode):
    """Inside this context, attention is two matrix products and a softmax."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not functional.scaled_dot_product_attention:
            return function(*args, **kwargs)
        query, key, value = args
        scale = kwargs.get("scale") or query.shape[-1] ** -0.5
        return ((query * scale) @ key.mT).softmax(-1) @ value


class _AttentionWatch(TorchFunctionMode):
    """Notes for each call of attention whether it has nothing but a query, a key, a value and a scale."""

    def __init__(self) -> None:
        super().__init__()
        self.is_plain: list[bool] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            self.is_plain.append(is_plain_attention(args, kwargs))
        return function(*args, **kwargs)


@torch.no_grad()
def has_plain_attention(classifier: Classifier) -> bool:
    """Tell from one pass whether the model has attention, and `PlainAttention` computes all of it."""
    with _AttentionWatch() as watch:
        classifier(torch.zeros(1, 3, *classifier.image_size, dtype=torch.uint8))
    return bool(watch.is_plain) and all(watch.is_plain)
