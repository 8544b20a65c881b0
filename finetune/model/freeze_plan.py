"""Which tensors of the backbone are trainable in each epoch.

The plan is a function of the settings and the epoch. It keeps no state, so a resumed run has none to restore.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from finetune.config.model import FreezeSettings, Stage
from finetune.errors import InputError
from finetune.model.blocks import STEM, Block
from finetune.model.freezing import (
    eval_mode,
    frozen,
    has_batch_norm,
    list_trainable_tensors,
    prefix_rules,
    set_trainable,
)
from finetune.model.names import check_prefixes, match_prefix
from finetune.model.network import Network
from finetune.model.structure import Structure
from finetune.utils.console import warn


class FreezePlan:
    """Says which of the backbone's parameters and buffers may change in each epoch, and applies that to a network.

    `lora_targets` names the weights that get a LoRA update. They stay frozen themselves, but their output changes.
    """

    def __init__(
        self,
        backbone: nn.Module,
        structure: Structure,
        settings: FreezeSettings,
        train_bn: bool,
        lora_targets: list[str],
    ) -> None:
        self.structure = structure
        self.blocks = structure.blocks
        self.train_bn = train_bn
        self.lora_targets = frozenset(lora_targets)
        self._check(backbone, settings)
        self._trainable_by_epoch = self._build_timeline(backbone, settings)
        self.ever_trainable = frozenset().union(*self._trainable_by_epoch.values())
        self._warn_of_idle_settings(backbone, settings)

    @property
    def stage_epochs(self) -> list[int]:
        """The epochs after the first in which more of the backbone becomes trainable."""
        return [epoch for epoch in self._trainable_by_epoch if epoch > 0]

    @property
    def last_stage_epoch(self) -> int:
        """The first epoch in which everything that is ever trainable is trainable."""
        return max(self._trainable_by_epoch)

    @property
    def trains_backbone(self) -> bool:
        """Whether the backbone's output changes at any time during training."""
        return bool(self.ever_trainable or self.lora_targets)

    def trainable_names(self, epoch: int) -> frozenset[str]:
        """Return the names of the parameters and buffers that may change in this epoch."""
        stage_start = max(start for start in self._trainable_by_epoch if start <= epoch)
        return self._trainable_by_epoch[stage_start]

    def first_epoch(self, name: str) -> int | None:
        """Return the first epoch in which a tensor is trainable, or None if it never is."""
        for epoch, names in self._trainable_by_epoch.items():
            if name in names:
                return epoch
        return None

    def frozen_blocks(self, epoch: int) -> list[Block]:
        """Return the leading blocks whose output cannot change in this epoch. Only they can be cached."""
        changing = self.trainable_names(epoch) | self.lora_targets
        for index, block in enumerate(self.blocks):
            if not changing.isdisjoint(block.tensors):
                return self.blocks[:index]
        return list(self.blocks)

    def cacheable_blocks(self, epoch: int) -> list[Block]:
        """Return the frozen blocks up to the last one whose output is all that the later ones need."""
        blocks = self.frozen_blocks(epoch)
        if not self.is_fully_frozen(epoch):
            while blocks and not blocks[-1].can_cut:
                blocks = blocks[:-1]
        return blocks

    def is_fully_frozen(self, epoch: int) -> bool:
        return len(self.frozen_blocks(epoch)) == len(self.blocks)

    def apply(self, network: Network, epoch: int) -> None:
        """Set `requires_grad` and the train or eval mode throughout the network, as they are for this epoch."""
        frozen_modules = {module for block in self.frozen_blocks(epoch) for module in block.modules}
        set_trainable(network.feature_extractor, self.trainable_names(epoch), frozen_modules)
        network.enter_train_mode()

    def matches(self, backbone: nn.Module) -> bool:
        """Tell whether the backbone's `requires_grad` flags are those of some epoch, and so were not set by hand."""
        parameters = dict(backbone.named_parameters(remove_duplicate=False))
        actual = {id(parameter) for parameter in parameters.values() if parameter.requires_grad}
        for names in self._trainable_by_epoch.values():
            planned = [parameters[name] for name in names if name in parameters]
            if actual == {id(parameter) for parameter in planned if parameter.is_floating_point()}:
                return True
        return False

    @contextmanager
    def dry_run(self, network: Network, epoch: int) -> Iterator[list[Tensor]]:
        """Prepare for a forward and backward pass that changes nothing. Yields this epoch's trainable parameters."""
        with frozen(network.feature_extractor), torch.enable_grad():
            set_trainable(network.feature_extractor, self.trainable_names(epoch))
            with eval_mode(network):  # it comes last, as unfreezing a module puts it back in training mode
                yield [parameter for parameter in network.parameters() if parameter.requires_grad]

    def trainable_state(self, network: Network) -> dict[str, Tensor]:
        """Return the network's state dict without the backbone's tensors that are frozen throughout."""
        never_trainable = network.feature_extractor.state_dict().keys() - self.ever_trainable
        left_out = {f"feature_extractor.{name}" for name in never_trainable}
        return {name: tensor for name, tensor in network.state_dict().items() if name not in left_out}

    def _check(self, backbone: nn.Module, settings: FreezeSettings) -> None:
        name = self.structure.info.name
        check_prefixes(settings.frozen, backbone, "model.freeze.frozen", name)
        if settings.trainable != "all":
            check_prefixes(settings.trainable, backbone, "model.freeze.trainable", name)
        for stage in settings.stages:
            if stage.trainable != "all":
                check_prefixes(stage.trainable, backbone, "model.freeze.stages", name)
            if stage.epoch < 0:
                raise InputError("model.freeze.stages: an epoch is counted from 0, and cannot be negative.")

    def _warn_of_idle_settings(self, backbone: nn.Module, settings: FreezeSettings) -> None:
        if (self.train_bn or settings.bn_stats) and not has_batch_norm(backbone):
            key = "model.train_bn" if self.train_bn else "model.freeze.bn_stats"
            warn(f"{key} has no effect: {self.structure.info.name} has no BatchNorm.")
        for prefix in settings.frozen:
            others = [other for other in settings.frozen if other != prefix]
            if self._build_timeline(backbone, replace(settings, frozen=others)) == self._trainable_by_epoch:
                hint = " train_bn reaches the BatchNorm in frozen layers too." if self.train_bn else ""
                warn(f"model.freeze.frozen: {prefix!r} has no effect, as no other setting unfreezes it.{hint}")

    def _build_timeline(self, backbone: nn.Module, settings: FreezeSettings) -> dict[int, frozenset[str]]:
        """Map the first epoch of each stage to the names that are trainable from then on."""
        stages = [Stage(0, settings.trainable, settings.last_blocks), *settings.stages]
        timeline = {}
        for epoch in sorted({stage.epoch for stage in stages}):
            begun = [stage for stage in stages if stage.epoch <= epoch]
            selected = self._select(begun, settings.frozen)
            names = list_trainable_tensors(backbone, selected.__contains__, self.train_bn, settings.bn_stats)
            timeline[epoch] = frozenset(names)
        return timeline

    def _select(self, stages: list[Stage], frozen_prefixes: list[str]) -> set[str]:
        """Return the names that these stages unfreeze. A matching prefix wins over `all` and `last_blocks`."""
        last_blocks = max(self._count_blocks(stage.last_blocks) for stage in stages)
        trainable_prefixes: list[str] = []
        for stage in stages:
            if stage.trainable == "all":
                last_blocks = len(self.blocks)
            else:
                trainable_prefixes += stage.trainable
        rules = prefix_rules(trainable_prefixes, frozen_prefixes)

        selected: set[str] = set()
        for index, block in enumerate(self.blocks):
            is_among_last = index >= len(self.blocks) - last_blocks
            selected.update(name for name in block.tensors if match_prefix(name, rules, is_among_last))
        return selected

    def _count_blocks(self, last_blocks: float) -> int:
        if 0 < last_blocks < 1:
            without_stem = sum(block.name != STEM for block in self.blocks)
            return math.ceil(last_blocks * without_stem - 1e-9)
        if last_blocks != int(last_blocks) or not 0 <= last_blocks <= len(self.blocks):
            raise InputError(
                f"model.freeze.last_blocks: {last_blocks} does not suit {self.structure.info.name}, which has "
                f"{len(self.blocks)} blocks with its stem.\n"
                "Give a count up to that, a fraction below 1, or `trainable: all`."
            )
        if isinstance(last_blocks, float) and last_blocks == 1:
            warn("model.freeze.last_blocks: 1.0 is one block. For the whole backbone, use `trainable: all`.", once=True)
        return int(last_blocks)
