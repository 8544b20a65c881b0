"""What depends on the kind of task: the default loss, the metrics, and what the logits mean."""

import math

import torch
from torch import Tensor, nn

TASK = "multiclass"
MAIN_METRIC = "accuracy"


def default_loss() -> nn.Module:
    return nn.CrossEntropyLoss()


def probabilities(logits: Tensor) -> Tensor:
    return logits.float().softmax(dim=1)


def standard_error(accuracy: float, images: int) -> float:
    return math.sqrt(max(accuracy * (1 - accuracy), 1 / images) / images)


class Tally:
    """Counts over batches, in which each image counts once.

    `accuracy` is the share of images that are right; `balanced_accuracy` is the mean of that share over the
    classes that are present. `log_loss` is the plain cross-entropy, whatever loss was trained on.
    """

    def __init__(self, classes: int, device: torch.device | None = None) -> None:
        self.seen = torch.zeros(classes, dtype=torch.long, device=device)
        self.right = torch.zeros_like(self.seen)
        self.in_top_five = torch.zeros((), dtype=torch.long, device=device)
        self.log_loss = torch.zeros((), device=device)

    def add(self, logits: Tensor, labels: Tensor) -> None:
        logits = logits.detach().float()
        self.seen.index_add_(0, labels, torch.ones_like(labels))
        self.right.index_add_(0, labels, (logits.argmax(dim=1) == labels).long())
        self.in_top_five += (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).sum()
        self.log_loss += nn.functional.cross_entropy(logits, labels, reduction="sum")

    @property
    def images(self) -> int:
        return int(self.seen.sum())

    def metrics(self) -> dict[str, float]:
        seen, right = self.seen.cpu().double(), self.right.cpu().double()
        metrics = {
            "accuracy": int(right.sum()) / self.images,
            "balanced_accuracy": float((right / seen)[seen > 0].mean()),
            "log_loss": float(self.log_loss) / self.images,
        }
        if len(seen) > 5:
            metrics["top5_accuracy"] = int(self.in_top_five) / self.images
        return metrics
