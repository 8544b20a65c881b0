"""Matches parameter names against prefixes, for freezing, learning rates and LoRA.

A prefix matches whole dotted segments, so `blocks.1` does not match `blocks.10`.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from torch import Tensor, nn

from finetune.errors import InputError, did_you_mean

Value = TypeVar("Value")


def list_prefixes(name: str) -> list[str]:
    """Return a name's prefixes, longest first: `a.b.c`, `a.b`, `a`."""
    segments = name.split(".")
    return [".".join(segments[:end]) for end in range(len(segments), 0, -1)]


def match_prefix(name: str, rules: Mapping[str, Value], default: Value) -> Value:
    """Return the value of the longest prefix in `rules` that matches `name`."""
    for prefix in list_prefixes(name):
        if prefix in rules:
            return rules[prefix]
    return default


def named_tensors(net: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers by name. A tied tensor appears under each of its names."""
    tensors: dict[str, Tensor] = dict(net.named_parameters(remove_duplicate=False))
    tensors.update(net.named_buffers(remove_duplicate=False))
    return tensors


def check_prefixes(prefixes: Iterable[str], net: nn.Module, key: str, backbone: str | None = None) -> None:
    """Raise an error that names the setting `key` if a prefix matches no parameter or buffer of `net`."""
    known: set[str] = set()
    for name in named_tensors(net):
        known.update(list_prefixes(name))

    for prefix in prefixes:
        if prefix in known:
            continue
        # Ties go to the last name, so that 'layer5' suggests 'layer4' before 'layer1'.
        suggestion = did_you_mean(prefix.removeprefix("feature_extractor."), known)
        if backbone:
            net_name = backbone
            listing = f"finetune layers {backbone}"
        else:
            net_name = type(net).__name__
            listing = "named_parameters()"
        raise InputError(f"{key}: {prefix!r} matches nothing in {net_name}.\n{suggestion}`{listing}` lists the names.")
