"""The table, shown before training, of what learns at what rate and what is cached."""

from itertools import groupby
from typing import TYPE_CHECKING

import pytorch_lightning as pl

from finetune.model.blocks import Block
from finetune.model.freezing import has_batch_norm
from finetune.utils.console import format_table, note, warn

if TYPE_CHECKING:
    from finetune.training.module import TransferLearningModel

_MOST_ROWS = 20  # beyond that, neighbours that are alike share a row


class Overview(pl.Callback):
    def __init__(self, model: "TransferLearningModel") -> None:
        self.model = model

    def on_fit_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        model, optimizer = self.model, trainer.optimizers[0]
        groups = [group for group in optimizer.param_groups if group.get("lr") is not None]
        rates: dict[str, set[float]] = {}
        for group in groups:
            rates.setdefault(group.get("block", ""), set()).add(
                group.get("max_lr", group.get("initial_lr", group["lr"]))
            )
        route = model.feed.route(model.first_epoch) if model.feed else None
        cached = {block.name for block in route.blocks} if route else set()
        sizes = {name: each.numel() for name, each in model.feature_extractor.named_parameters()}

        def described(block: Block) -> tuple[str, str, str]:
            return self._trains(block, sizes), _span(rates.get(block.name)), "yes" if block.name in cached else "no"

        blocks, rows = model.plan.blocks, []
        for (_, cells), neighbours in groupby(
            blocks, lambda each: (len(blocks) > _MOST_ROWS or each.name, described(each))
        ):
            alike = list(neighbours)
            count = sum(sizes.get(name, 0) for block in alike for name in block.tensors)
            rows.append([alike[0].name + (f" .. {alike[-1].name}" if alike[1:] else ""), f"{count:,}", *cells])
        head = "solved, then yes" if model.settings.head.solve else "yes"
        rows.append(
            ["head", f"{sum(each.numel() for each in model.fc.parameters()):,}", head, _span(rates.get("head")), "no"]
        )

        size = model.architecture.image_size if model.feed else None
        order = " (height x width)" if size and size[0] != size[1] else ""
        note(model.architecture.backbone.name + (f" at {size[0]} x {size[1]}{order}" if size else ""))
        header = ["block", "parameters", "trains", "rate", "cached"]
        model.block_table = [dict(zip(header, row, strict=True)) for row in rows]
        note(format_table(header, rows, right=[1]))
        if route is None:
            note("Not cached: your own loader's batches go through the whole backbone.")
        elif route.why_not:
            note(f"Not cached: {route.why_not}.")
        fastest = max((rate for name, each in rates.items() if name != "head" for rate in each), default=0)
        takes_small_steps = model.structure.is_transformer and not has_batch_norm(model.feature_extractor)
        if takes_small_steps and fastest >= 5e-4 and model.plan.ever_trainable and "Adam" in type(optimizer).__name__:
            warn(f"A rate of {fastest:g} often ruins a pretrained transformer. Try model.rates.backbone: auto.")

    def _trains(self, block: Block, sizes: dict[str, int]) -> str:
        plan = self.model.plan
        starts = {name: plan.first_epoch(name) for name in block.tensors if name in sizes}
        parts = ["LoRA"] if not plan.adapted.isdisjoint(block.tensors) else []
        for epoch in sorted({each for each in starts.values() if each is not None}):
            learning = [name for name, start in starts.items() if start is not None and start <= epoch]
            owners = {type(self.model.feature_extractor.get_submodule(name.rpartition(".")[0])) for name in learning}
            only_norms = all("BatchNorm" in kind.__name__ for kind in owners)
            share = "yes" if len(learning) == len(starts) else "BatchNorm" if only_norms else "partly"
            parts.append(share + (f" from epoch {epoch}" if epoch else ""))
        return ", ".join(parts) or "no"


def _span(rates: set[float] | None) -> str:
    return " to ".join(dict.fromkeys(f"{rate:.2g}" for rate in (min(rates), max(rates)))) if rates else "-"
