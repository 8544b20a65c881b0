"""One forward pass that records what each module gives, and where the network can be cut."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune.model.freezing import eval_mode


@dataclass(frozen=True)
class Call:
    """A module's output in the traced pass.

    `is_cut` says that every path from the image to the result runs through it, so nothing else need be kept.
    """

    output: Tensor
    is_cut: bool


def first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return first_tensor(output[0]) if output else None
    return output if isinstance(output, Tensor) else None


def noise_images(count: int, size: tuple[int, int]) -> Tensor:
    """The same uint8 noise every time, drawn without touching the global generator."""
    return torch.randint(256, (count, 3, *size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def trace(net: nn.Module, images: Tensor) -> dict[str, Call]:
    """The modules that ran exactly once and gave a tensor, in the order in which they ended. The net itself is ""."""
    seen: dict[str, tuple[Tensor, Any]] = {}
    calls: Counter[str] = Counter()

    def record(name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        calls[name] += 1
        if (tensor := first_tensor(output)) is not None:
            seen[name] = tensor.detach().clone(), tensor.grad_fn

    hooks = [module.register_forward_hook(partial(record, name)) for name, module in net.named_modules()]
    try:
        with eval_mode(net), torch.inference_mode(False), torch.enable_grad():
            start = images.clone().requires_grad_().clone()
            first = start.grad_fn
            net(start)
    finally:
        for hook in hooks:
            hook.remove()
    cuts = _dominators(first, seen[""][1]) if "" in seen else set()
    return {name: Call(output, node in cuts) for name, (output, node) in seen.items() if calls[name] == 1}


def _dominators(first: Any, last: Any) -> set[Any]:
    """The autograd nodes that lie on every path from `first` to `last`.

    In a topological order of the nodes between the two, these are the ones that no edge jumps over.
    """
    place, visited = {first: 0}, {first, None}
    jumps: list[int] = [0]  # for each placed node, the place of the earliest node that feeds it
    stack = [(last, False)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            if feeders := [place[each] for each, _ in node.next_functions if each in place]:
                place[node] = len(jumps)
                jumps.append(min(feeders))
        elif node not in visited:
            visited.add(node)
            stack += [(node, True), *((each, False) for each, _ in node.next_functions)]
    cuts, earliest = set(), len(jumps)
    for node, index in reversed(place.items()):
        if earliest >= index:
            cuts.add(node)
        earliest = min(earliest, jumps[index])
    return cuts
