"""Divides a backbone into a chain of blocks, in depth order, from its data flow and not from its module names.

A block is a module in which paths branch and join again: a residual, dense, Inception or transformer block. In a
network without any, such as VGG, each convolution is a block. Whatever comes before the first block is the stem. A
downsampling layer belongs to the block after it, and the final norm or projection belongs to the last block.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn

from finetune.model.names import list_prefixes, match_prefix, named_tensors
from finetune.model.pooling import is_spatial
from finetune.model.tracing import ROOT, ModuleCall

STEM = "stem"


@dataclass
class Block:
    """One link in a backbone's chain.

    Attributes:
        name: The name of its main module, or `STEM`.
        modules: The names of all its modules, in the order in which they run.
        end: The name of the module that gives its output.
        can_cut: The rest of the backbone depends on the image only through that output, so it can be cached.
        tensors: The names of its parameters and buffers.
    """

    name: str
    modules: list[str] = field(default_factory=list)
    end: str | None = None
    can_cut: bool = False
    tensors: list[str] = field(default_factory=list)


def find_blocks(net: nn.Module, calls: dict[str, ModuleCall]) -> list[Block]:
    """Return the blocks of `net`, given the trace of one forward pass. Every tensor belongs to exactly one."""
    blocks = _group_modules(_CallTree(net, calls))
    stem = blocks[0]

    block_of_module = {}
    for block in blocks:
        block.can_cut = block.end is not None and calls[block.end].is_cut
        for module in block.modules:
            block_of_module[module] = block
    for name in named_tensors(net):
        # A class token or a position embedding is in no block's modules, and goes to the stem.
        owner = match_prefix(name, block_of_module, default=stem)
        owner.tensors.append(name)

    if len(blocks) == 1:
        return blocks
    return [block for block in blocks if block.tensors]


def _group_modules(tree: "_CallTree") -> list[Block]:
    """Start a new block at each block module, and attach the other modules to a neighbouring block."""
    blocks = [Block(STEM)]
    pending: list[str] = []  # modules that will join the next block, such as a downsampling layer
    for name in tree.flatten(ROOT):
        is_past_stem = len(blocks) > 1
        if tree.is_block(name):
            blocks.append(Block(name, modules=[*pending, name], end=name))
            pending = []
        elif pending or (is_past_stem and tree.has_weights(name)):
            pending.append(name)
        else:
            blocks[-1].modules.append(name)
            if is_spatial(tree.calls[name].output):
                blocks[-1].end = name
    blocks[-1].modules += pending
    return blocks


class _CallTree:
    """The modules that ran in a traced pass, as a tree. Containers that are never called, like ModuleList, vanish."""

    def __init__(self, net: nn.Module, calls: dict[str, ModuleCall]) -> None:
        self.calls = calls
        self.modules = dict(net.named_modules())
        self.children: dict[str, list[str]] = defaultdict(list)
        for name in calls:
            if name != ROOT:
                self.children[self._find_parent(name)].append(name)
        # A block that changes the resolution often has no skip connection, so one that has marks its whole class.
        self.block_classes = {type(self.modules[name]) for name in self._find_branching(ROOT)}
        self.block_classes.discard(nn.Sequential)

    def has_weights(self, name: str) -> bool:
        """Return whether a module holds a weight matrix or kernel, and not only biases and norms."""
        return any(parameter.ndim > 1 for parameter in self.modules[name].parameters())

    def is_block(self, name: str) -> bool:
        """Return whether a module is the main module of a block."""
        if self.block_classes:
            return type(self.modules[name]) in self.block_classes
        return self.has_weights(name) and is_spatial(self.calls[name].output)

    def flatten(self, name: str) -> list[str]:
        """Return a module's children in running order, with containers of blocks replaced by their contents."""
        names = []
        for child in self.children[name]:
            if self._is_container(child):
                names += self.flatten(child)
            else:
                names.append(child)
        return names

    def _find_parent(self, name: str) -> str:
        """Return the nearest enclosing module that ran."""
        for ancestor in list_prefixes(name)[1:]:
            if ancestor in self.calls:
                return ancestor
        return ROOT

    def _list_weighted_children(self, name: str) -> list[str]:
        return [child for child in self.children[name] if self.has_weights(child)]

    def _find_branching(self, name: str) -> list[str]:
        """Return the outermost modules below `name` in which some path bypasses a child with weights."""
        branching = []
        for child in self.children[name]:
            layers = self._list_weighted_children(child)
            if all(self.calls[layer].is_cut for layer in layers):
                branching += self._find_branching(child)
            else:
                branching.append(child)
        return branching

    def _is_container(self, name: str) -> bool:
        """Return whether a module only groups blocks, as a ResNet's stage does."""
        is_sequential = isinstance(self.modules[name], nn.Sequential)
        if not self.block_classes:
            return is_sequential
        if self.is_block(name):
            return False
        children = self._list_weighted_children(name)
        blocks = [child for child in children if self.is_block(child)]
        # One branching part among plain layers, such as squeeze-and-excite, does not make a module a container.
        is_mostly_blocks = 2 * len(blocks) >= len(children)
        if blocks and (is_sequential or is_mostly_blocks):
            return True
        return any(self._is_container(child) for child in children)
