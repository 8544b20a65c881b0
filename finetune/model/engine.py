"""Running the frozen part of a network in a chosen arithmetic."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finetune.model.freezing import eval_mode
from finetune.model.network import CachedBatch, Network
from finetune.model.pooling import Tap


@dataclass(frozen=True)
class Engine:
    """Runs the frozen forward pass in one precision. Its `name` is part of every cache key."""

    name: str
    context: Callable[[], AbstractContextManager[Any]]

    def run(self, network: Network, images: Tensor, taps: Sequence[Tap], stop: str | None = None) -> CachedBatch:
        """Run the backbone without gradients, as far as the module named `stop`, and pool `taps` on the way."""
        with eval_mode(network), torch.no_grad(), self.context():
            return network.run_backbone(images, taps, stop=stop)


def default_engine(device: torch.device) -> Engine:
    """Return the precision that a run takes unless it is told otherwise, under Lightning's name for it."""
    if device.type != "cuda":
        return Engine("32-true", nullcontext)
    if torch.cuda.get_device_capability(device)[0] >= 8:
        return Engine("bf16-mixed", partial(torch.autocast, "cuda", torch.bfloat16))
    return Engine("16-mixed", partial(torch.autocast, "cuda", torch.float16))
