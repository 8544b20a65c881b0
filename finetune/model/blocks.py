"""A backbone as a chain of blocks in depth order, worked out from its data flow and not from its names.

A real block is a module in which paths part and meet again: a residual, dense, Inception or transformer block. In
a network with none, such as VGG, each convolution is one. What comes before the first is the stem. A downsampling
layer belongs to the block after it, and the final norm or projection to the last.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn

from finetune.model.names import match_prefix, prefixes_of, tensor_names
from finetune.model.pooling import is_spatial
from finetune.model.tracing import Call

STEM = "stem"


@dataclass
class Block:
    """`end` is the module that gives the block's output; `tensors` are its parameters' and buffers' names."""

    name: str
    modules: list[str] = field(default_factory=list)
    end: str | None = None
    can_cut: bool = False
    tensors: list[str] = field(default_factory=list)


def find_blocks(net: nn.Module, calls: dict[str, Call]) -> list[Block]:
    chain = _Chain(net, calls)
    blocks, waiting = [Block(STEM)], list[str]()
    for unit in chain.units(""):
        if chain.is_block(unit):
            blocks.append(Block(unit, [*waiting, unit], unit))
            waiting = []
        elif waiting or (len(blocks) > 1 and chain.has_weights(unit)):
            waiting.append(unit)
        else:
            blocks[-1].modules.append(unit)
            if is_spatial(calls[unit].output):
                blocks[-1].end = unit
    blocks[-1].modules += waiting

    owners = {module: block for block in blocks for module in block.modules}
    for name in tensor_names(net):  # a class token or a position embedding belongs to no module: the stem's
        match_prefix(name, owners, blocks[0]).tensors.append(name)
    for block in blocks:
        block.can_cut = block.end is not None and calls[block.end].is_cut
    return [block for block in blocks if block.tensors or len(blocks) == 1]


class _Chain:
    def __init__(self, net: nn.Module, calls: dict[str, Call]) -> None:
        self.calls, self.modules = calls, dict(net.named_modules())
        # A module's parts are the nearest modules below it that ran, which looks through ModuleLists.
        self.parts: dict[str, list[str]] = defaultdict(list)
        for name in filter(None, calls):
            self.parts[next((each for each in prefixes_of(name)[1:] if each in calls), "")].append(name)
        # A block that changes the size often has no skip, so one skip marks its whole class.
        self.block_classes = {type(self.modules[name]) for name in self._branching("")} - {nn.Sequential}

    def has_weights(self, name: str) -> bool:
        return any(parameter.ndim > 1 for parameter in self.modules[name].parameters())

    def is_block(self, name: str) -> bool:
        if not self.block_classes:
            return self.has_weights(name) and is_spatial(self.calls[name].output)
        return type(self.modules[name]) in self.block_classes

    def units(self, name: str) -> list[str]:
        """The modules that run one after another, with containers of blocks opened."""
        return [unit for part in self.parts[name] for unit in (self.units(part) if self._opens(part) else [part])]

    def _branching(self, name: str) -> list[str]:
        found = []
        for part in self.parts[name]:
            branches = any(not self.calls[each].is_cut for each in self.parts[part] if self.has_weights(each))
            found += [part] if branches else self._branching(part)
        return found

    def _opens(self, name: str) -> bool:
        is_sequence = isinstance(self.modules[name], nn.Sequential)
        if not self.block_classes:
            return is_sequence
        if self.is_block(name):
            return False
        weighted = list(filter(self.has_weights, self.parts[name]))
        blocks = sum(map(self.is_block, weighted))
        # A plain unit may hold one branching part, such as squeeze-and-excite, and is no container for that.
        return (blocks > 0 and (is_sequence or 2 * blocks >= len(weighted))) or any(map(self._opens, weighted))
