"""What learns in the backbone at each epoch. It is a function of the settings and the epoch, with no state."""

import math
from dataclasses import replace

from torch import nn

from finetune.config.model import FreezeSettings, Stage
from finetune.errors import InputError
from finetune.model.blocks import STEM, Block
from finetune.model.freezing import has_batch_norm, learning_tensors, prefix_rules
from finetune.model.names import check_prefixes, match_prefix
from finetune.model.structure import Structure
from finetune.utils.console import warn


class FreezePlan:
    """`adapted` names the weights that get a LoRA update: frozen themselves, but their output changes."""

    def __init__(
        self, net: nn.Module, structure: Structure, settings: FreezeSettings, train_bn: bool, adapted: list[str]
    ) -> None:
        self.blocks, self.adapted = structure.blocks, frozenset(adapted)
        self._name = name = structure.info.name
        check_prefixes(settings.frozen, net, "model.freeze.frozen", name)
        chosen = [("model.freeze.trainable", settings.trainable)]
        for key, prefixes in chosen + [("model.freeze.stages", stage.trainable) for stage in settings.stages]:
            check_prefixes([] if prefixes == "all" else prefixes, net, key, name)
        if any(stage.epoch < 0 for stage in settings.stages):
            raise InputError("model.freeze.stages: an epoch is counted from 0, and cannot be negative.")

        self._learning = self._timeline(net, settings, train_bn)
        self.ever_trainable = frozenset().union(*self._learning.values())
        if (train_bn or settings.bn_stats) and not has_batch_norm(net):
            warn(f"model.{'train_bn' if train_bn else 'freeze.bn_stats'} has no effect: {name} has no BatchNorm.")
        for prefix in settings.frozen:
            without = replace(settings, frozen=[each for each in settings.frozen if each != prefix])
            if self._timeline(net, without, train_bn) == self._learning:
                also = " train_bn reaches the BatchNorm in frozen layers too." if train_bn else ""
                warn(f"model.freeze.frozen: {prefix!r} has no effect, as no other setting unfreezes it.{also}")

    @property
    def stage_epochs(self) -> list[int]:
        """The epochs after the first in which more starts to learn."""
        return [epoch for epoch in self._learning if epoch]

    @property
    def trains_backbone(self) -> bool:
        return bool(self.ever_trainable or self.adapted)

    def trainable_names(self, epoch: int) -> frozenset[str]:
        """The names of the parameters and buffers that may change in this epoch."""
        return self._learning[max(start for start in self._learning if start <= epoch)]

    def first_epoch(self, name: str) -> int | None:
        return next((epoch for epoch, names in self._learning.items() if name in names), None)

    def frozen_blocks(self, epoch: int) -> list[Block]:
        """The leading blocks whose output cannot change in this epoch."""
        changing = self.trainable_names(epoch) | self.adapted
        first = next((at for at, block in enumerate(self.blocks) if not changing.isdisjoint(block.tensors)), None)
        return self.blocks[:first]

    def _timeline(self, net: nn.Module, settings: FreezeSettings, train_bn: bool) -> dict[int, frozenset[str]]:
        stages = [Stage(0, settings.trainable, settings.last_blocks), *settings.stages]
        timeline = {}
        for epoch in sorted({stage.epoch for stage in stages}):
            learns = self._chosen([stage for stage in stages if stage.epoch <= epoch], settings.frozen)
            timeline[epoch] = frozenset(learning_tensors(net, learns.__contains__, train_bn, settings.bn_stats))
        return timeline

    def _chosen(self, stages: list[Stage], frozen: list[str]) -> set[str]:
        everything = any(stage.trainable == "all" for stage in stages)
        rules = prefix_rules([each for stage in stages if stage.trainable != "all" for each in stage.trainable], frozen)
        first = len(self.blocks) - max(self._count(stage.last_blocks) for stage in stages)
        return {
            name
            for at, block in enumerate(self.blocks)
            for name in block.tensors
            if match_prefix(name, rules, everything or at >= first)
        }

    def _count(self, last_blocks: float) -> int:
        if 0 < last_blocks < 1:
            return math.ceil(last_blocks * sum(block.name != STEM for block in self.blocks) - 1e-9)
        if last_blocks != int(last_blocks) or not 0 <= last_blocks <= len(self.blocks):
            raise InputError(
                f"model.freeze.last_blocks: {last_blocks} does not suit {self._name}, which has {len(self.blocks)} "
                "blocks with its stem.\nGive a count up to that, a fraction below 1, or `trainable: all`."
            )
        return int(last_blocks)
