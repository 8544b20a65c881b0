"""Gives an exported graph the plainest form of attention that is right for the model.

While it is being traced, transformers passes attention a mask that hides nothing. The exporter then adds a guard
against masked rows, and both take time in every layer.
"""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from finetune.inference.classifier import Classifier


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
            has_options = any(kwargs.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
            self.is_plain.append(len(args) == 3 and kwargs.get("attn_mask") is None and not has_options)
        return function(*args, **kwargs)


@torch.no_grad()
def has_plain_attention(classifier: Classifier) -> bool:
    """Tell from one pass whether the model has attention, and `PlainAttention` computes all of it."""
    with _AttentionWatch() as watch:
        classifier(torch.zeros(1, 3, *classifier.image_size, dtype=torch.uint8))
    return bool(watch.is_plain) and all(watch.is_plain)
