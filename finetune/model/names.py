"""The one matcher of name prefixes, for freezing, rates and LoRA. It matches whole dotted segments."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from torch import nn

from finetune.errors import InputError, did_you_mean

Value = TypeVar("Value")


def prefixes_of(name: str) -> list[str]:
    """`a.b.c`, `a.b`, `a`: the longest first."""
    segments = name.split(".")
    return [".".join(segments[:end]) for end in range(len(segments), 0, -1)]


def match_prefix(name: str, rules: Mapping[str, Value], default: Value) -> Value:
    """The value of the longest prefix that matches `name`."""
    return next((rules[prefix] for prefix in prefixes_of(name) if prefix in rules), default)


def tensor_names(net: nn.Module) -> list[str]:
    """The names of parameters and buffers; a tied tensor has each of its names."""
    tensors = (*net.named_parameters(remove_duplicate=False), *net.named_buffers(remove_duplicate=False))
    return [name for name, _ in tensors]


def check_prefixes(prefixes: Iterable[str], net: nn.Module, key: str, backbone: str | None = None) -> None:
    known = {prefix for name in tensor_names(net) for prefix in prefixes_of(name)}
    for prefix in prefixes:
        if prefix in known:
            continue
        # Ties go to the last name, so that 'layer5' suggests 'layer4' before 'layer1'.
        near = did_you_mean(prefix.removeprefix("feature_extractor."), known)
        where = f"`finetune layers {backbone}`" if backbone else "`named_parameters()`"
        raise InputError(
            f"{key}: {prefix!r} matches nothing in {backbone or type(net).__name__}.\n{near}{where} lists the names."
        )
