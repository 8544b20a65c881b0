"""The table, shown before training, of which blocks train, at what learning rate, and which are cached."""

from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import pytorch_lightning as pl
from torch.optim import Optimizer

from finetune.model.blocks import Block
from finetune.model.freeze_plan import FreezePlan
from finetune.model.freezing import has_batch_norm
from finetune.model.network import Network, added_state
from finetune.training import lightning_compat
from finetune.training.datamodule import find_datamodule
from finetune.training.optim import HEAD
from finetune.utils.console import format_table, note, warn

_MOST_ROWS = 20  # beyond that, neighbouring blocks that are alike share a row
_RUINOUS_LEARNING_RATE = 5e-4  # for a pretrained transformer under Adam
_HEADER = ["block", "parameters", "trains", "learning rate", "cached"]


class Row(NamedTuple):
    """One row of the table. The fields are keys of `summary.json`."""

    block: str
    parameters: str
    trains: str
    rate: str
    cached: str


class BlockSummary(pl.Callback):
    """Prints the table before the long first pass over the images, and keeps its `rows`."""

    def __init__(self, network: Network, freeze_plan: FreezePlan, uses_probe: bool) -> None:
        self.network = network
        self.freeze_plan = freeze_plan
        self.uses_probe = uses_probe
        self.rows: list[Row] = []

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        optimizer = trainer.optimizers[0]
        learning_rates = _learning_rates_by_block(optimizer)
        data = find_datamodule(trainer)
        title = self.network.architecture.backbone.name
        cached: set[str] = set()
        reason_uncached: str | None = "your own loader's batches go through the whole backbone"
        if data:
            cache_plan = data.plan_cache(lightning_compat.first_epoch(trainer))
            cached = {block.name for block in cache_plan.blocks}
            reason_uncached = cache_plan.reason_uncached
            height, width = data.fit_plan.epochs.image_size
            title += f" at {height} x {width}"
            if height != width:
                title += " (height x width)"

        self.rows = self._backbone_rows(learning_rates, cached) + self._head_rows(learning_rates)
        note(title)
        note(format_table(_HEADER, self.rows, right=[1]))
        if reason_uncached:
            note(f"Not cached: {reason_uncached}.")
        self._warn_of_high_learning_rate(optimizer, learning_rates)

    def _backbone_rows(self, learning_rates: dict[str, set[float]], cached: set[str]) -> list[Row]:
        blocks = self.freeze_plan.blocks
        sizes = {name: parameter.numel() for name, parameter in self.network.feature_extractor.named_parameters()}

        def describe(block: Block) -> tuple[str, str, str]:
            trains = self._describe_training([name for name in block.tensors if name in sizes])
            is_cached = "yes" if block.name in cached else "no"
            return trains, _format_range(learning_rates[block.name]), is_cached

        row_blocks = [[block] for block in blocks]
        if len(blocks) > _MOST_ROWS:
            row_blocks = [list(alike) for _, alike in groupby(blocks, describe)]
        rows = []
        for alike in row_blocks:
            name = alike[0].name
            if len(alike) > 1:
                name += f" .. {alike[-1].name}"
            count = sum(sizes.get(tensor, 0) for block in alike for tensor in block.tensors)
            rows.append(Row(name, f"{count:,}", *describe(alike[0])))
        return rows

    def _head_rows(self, learning_rates: dict[str, set[float]]) -> list[Row]:
        learning_rate = _format_range(learning_rates[HEAD])
        count = sum(parameter.numel() for parameter in self.network.fc.parameters())
        trains = "linear probe, then yes" if self.uses_probe else "yes"
        rows = [Row(HEAD, f"{count:,}", trains, learning_rate, "no")]

        added = added_state(dict(self.network.named_parameters()))
        added_count = sum(parameter.numel() for parameter in added.values() if parameter.requires_grad)
        if added_count:
            rows.append(Row(f"added by {type(self.network).__name__}", f"{added_count:,}", "yes", learning_rate, "no"))
        return rows

    def _describe_training(self, parameter_names: list[str]) -> str:
        """Say how much of a block trains, and from when: "no", "yes", "BatchNorm, yes from epoch 3" and so on."""
        plan = self.freeze_plan
        backbone = self.network.feature_extractor
        parts = []
        if not plan.lora_targets.isdisjoint(parameter_names):
            parts.append("LoRA")
        first_epochs = {plan.first_epoch(name) for name in parameter_names}
        for epoch in sorted(epoch for epoch in first_epochs if epoch is not None):
            trainable = [name for name in parameter_names if name in plan.trainable_names(epoch)]
            owners = [backbone.get_submodule(name.rpartition(".")[0]) for name in trainable]
            if len(trainable) == len(parameter_names):
                extent = "yes"
            elif all("BatchNorm" in type(owner).__name__ for owner in owners):
                extent = "BatchNorm"
            else:
                extent = "partly"
            parts.append(f"{extent} from epoch {epoch}" if epoch else extent)
        return ", ".join(parts) or "no"

    def _warn_of_high_learning_rate(self, optimizer: Optimizer, learning_rates: dict[str, set[float]]) -> None:
        plan = self.freeze_plan
        is_sensitive = plan.structure.is_transformer and not has_batch_norm(self.network.feature_extractor)
        if not is_sensitive or not plan.ever_trainable or "Adam" not in type(optimizer).__name__:
            return
        in_backbone = [rate for block, rates in learning_rates.items() if block != HEAD for rate in rates]
        highest = max(in_backbone, default=0)
        if highest >= _RUINOUS_LEARNING_RATE:
            warn(
                f"A learning rate of {highest:g} often ruins a pretrained transformer. Try model.rates.backbone: auto."
            )


def _learning_rates_by_block(optimizer: Optimizer) -> dict[str, set[float]]:
    """Collect each group's peak learning rate, which a torch scheduler may already have lowered in `lr`."""
    learning_rates: dict[str, set[float]] = defaultdict(set)
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            peak = group.get("max_lr", group.get("initial_lr", group["lr"]))
            learning_rates[group.get("block", "")].add(peak)
    return learning_rates


def _format_range(values: set[float]) -> str:
    if not values:
        return "-"
    lowest = f"{min(values):.2g}"
    highest = f"{max(values):.2g}"
    return lowest if lowest == highest else f"{lowest} to {highest}"
