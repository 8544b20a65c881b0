"""Traces one forward pass, to record each module's output and find where the network can be cut in two."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune.model.freezing import eval_mode

ROOT = ""  # the name that `named_modules` gives to the network itself

_Node = Any  # a node of the autograd graph, as in `tensor.grad_fn`


@dataclass(frozen=True)
class ModuleCall:
    """One module's call in the traced pass.

    Attributes:
        output: A copy of the first tensor that it returned.
        is_cut: Every path from the image to the network's output runs through that tensor, so the rest of the network
            can be run from it alone.
    """

    output: Tensor
    is_cut: bool


def first_tensor(output: Any) -> Tensor | None:
    """Return a module's output, or its first element if it is a tuple, list or dict. None if that is not a tensor."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple) and output:
        return first_tensor(output[0])
    return None


def noise_images(count: int, size: tuple[int, int]) -> Tensor:
    """Return the same uint8 noise images every time, without touching the global random generator."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, 3, *size), dtype=torch.uint8, generator=generator)


def trace(net: nn.Module, images: Tensor) -> dict[str, ModuleCall]:
    """Return the modules that ran exactly once and returned a tensor, by name, in the order in which they finished."""
    outputs: dict[str, Tensor] = {}
    nodes: dict[str, _Node] = {}
    call_counts: Counter[str] = Counter()

    def record(name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        call_counts[name] += 1
        tensor = first_tensor(output)
        if tensor is not None:
            outputs[name] = tensor.detach().clone()
            nodes[name] = tensor.grad_fn

    hooks = []
    for name, module in net.named_modules():
        hooks.append(module.register_forward_hook(partial(record, name)))
    try:
        with eval_mode(net), torch.inference_mode(False), torch.enable_grad():
            leaf = images.clone().requires_grad_()
            inputs = leaf.clone()  # a leaf has no node in the graph, and may not be changed in place
            input_node = inputs.grad_fn
            net(inputs)
    finally:
        for hook in hooks:
            hook.remove()

    cut_nodes = set()
    if ROOT in nodes:
        cut_nodes = _find_dominators(input_node, nodes[ROOT])
    calls = {}
    for name, output in outputs.items():
        if call_counts[name] == 1:
            calls[name] = ModuleCall(output, is_cut=nodes[name] in cut_nodes)
    return calls


def _find_dominators(source: _Node, sink: _Node) -> set[_Node]:
    """Return the autograd nodes that lie on every path from `source` to `sink`.

    In a topological order of the nodes between the two, these are the ones that no edge jumps over.
    """
    order = _sort_topologically(source, sink)
    dominators = set()
    earliest_input = len(order)  # the lowest index that any later node takes an input from
    for node, index in reversed(order.items()):
        if earliest_input >= index:
            dominators.add(node)
        for parent in _list_inputs(node):
            if parent in order:
                earliest_input = min(earliest_input, order[parent])
    return dominators


def _sort_topologically(source: _Node, sink: _Node) -> dict[_Node, int]:
    """Number the nodes on the paths from `source` to `sink`, so that each comes after its inputs."""
    order = {source: 0}
    visited = {source, None}
    # The search keeps its own stack, because a deep network would exceed the recursion limit.
    stack = [(sink, False)]
    while stack:
        node, are_inputs_done = stack.pop()
        if are_inputs_done:
            if any(parent in order for parent in _list_inputs(node)):
                order[node] = len(order)
        elif node not in visited:
            visited.add(node)
            stack.append((node, True))
            stack.extend((parent, False) for parent in _list_inputs(node))
    return order


def _list_inputs(node: _Node) -> list[_Node]:
    return [parent for parent, _ in node.next_functions]
