"""Scoring batches so that each image counts once."""

import torch
from torch import Tensor

from finetune import metrics
from finetune.model.network import Network
from finetune.utils import distributed


class Tally:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._rows: list[Tensor] = []

    def add(self, outputs: Tensor, labels: Tensor, loss: Tensor | None = None) -> None:
        outcomes = self.network.task.per_image_rows(outputs.detach() / self.network.architecture.temperature, labels)
        losses = outcomes.new_zeros(()) if loss is None else loss.detach().float()
        self._rows.append(torch.cat([outcomes, losses.expand(len(outcomes), 1)], dim=1))

    def gather(self, own_images: int | None) -> None:
        """Take every rank's rows. Those of this rank beyond its `own_images` only filled up its batches."""
        own = [torch.cat(self._rows)[:own_images].cpu()] if self._rows else []
        self._rows = [rows for each in distributed.all_gather(own) for rows in each if len(rows)]

    @property
    def loss(self) -> float:
        return float(torch.cat(self._rows)[:, -1].mean())

    def scores(self) -> dict[str, float]:
        """The count of `images`, and the task's metrics. Empty if there were none."""
        if not self._rows:
            return {}
        outcomes = torch.cat(self._rows)[:, :-1].cpu()
        return {"images": len(outcomes), **self.network.task.metrics(outcomes, self.network.architecture.thresholds)}


def tune_thresholds(network: Network, logits: Tensor, labels: Tensor) -> dict[str, float]:
    """Give a multi-label model the thresholds that suit these images best, and return its scores on them.

    Thresholds flatter the images that chose them, so each fifth is scored with those that the rest would choose.
    """
    chances, truth = network.task.activate(logits), labels > 0.5
    network.architecture.thresholds = metrics.best_thresholds(chances, truth)
    fifth, fair = torch.arange(len(logits)) % 5, torch.empty_like(chances)
    for each in fifth.unique():
        fair[fifth == each] = torch.tensor(metrics.best_thresholds(chances[fifth != each], truth[fifth != each]))
    return {"images": len(logits), **network.task.metrics(network.task.per_image_rows(logits, labels), fair)}
