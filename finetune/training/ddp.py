"""What DDP needs from a model whose layers unfreeze, and whose validation is not padded."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import LayerSync, TorchSyncBatchNorm
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.utils.data import DistributedSampler

from finetune.model.tracing import noise_images
from finetune.utils import distributed

if TYPE_CHECKING:
    from finetune.training.module import TransferLearningModel

Value = TypeVar("Value")


class _TimmSyncBatchNorm(LayerSync):
    """torch's converter drops the activation inside timm's norms. A converted layer works alone too, so it stays."""

    def apply(self, model: nn.Module) -> nn.Module:
        converted: nn.Module = convert_sync_batchnorm(model)
        return converted

    def revert(self, model: nn.Module) -> nn.Module:
        return model


def before_wrapping(model: "TransferLearningModel") -> None:
    strategy: Any = model.trainer.strategy
    if isinstance(getattr(strategy, "_layer_sync", None), TorchSyncBatchNorm):
        strategy._layer_sync = _TimmSyncBatchNorm()
    if hasattr(strategy, "_ddp_kwargs") and model.plan.trains_backbone and _has_idle_parameters(model):
        strategy._ddp_kwargs["find_unused_parameters"] = True


def _has_idle_parameters(model: "TransferLearningModel") -> bool:
    """Such as a mask token, which a plain forward pass never touches."""
    size = model.architecture.image_size or model.structure.native_size
    with model.trying(max(model.plan.stage_epochs, default=0)) as learning:
        outputs = model(noise_images(1, size).to(learning[0].device))
        return any(each is None for each in torch.autograd.grad(outputs.sum(), learning, allow_unused=True))


def on_first_rank(head: nn.Module, work: Callable[[], Value]) -> Value:
    """Let one rank change the head, so that all have the very same."""
    if distributed.world_size() == 1:
        return work()
    result, state = distributed.on_rank_zero(
        lambda: (work(), {name: each.cpu() for name, each in head.state_dict().items()})
    )
    head.load_state_dict(state)
    return result


def unpadded_count(loader: Any) -> int | None:
    """How many of the images that a loader gives this rank are its own, where the rest only fill up."""
    sampler = getattr(loader, "sampler", None)
    if hasattr(sampler, "own_images"):
        return sampler.own_images  # type: ignore[union-attr]
    if isinstance(sampler, DistributedSampler) and not sampler.drop_last:
        return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return None


class RanksInStep(pl.Callback):
    """DDP synchronises only what took a gradient when it wrapped the model, so each stage gets a new wrapper.

    Each rank's BatchNorm sees other images. All take the first rank's statistics when those come to be used.
    """

    def __init__(self, model: "TransferLearningModel") -> None:
        self.model = model

    def on_fit_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        self._wrapped = [each.requires_grad for each in self.model.parameters()]
        trainer.strategy.model.broadcast_buffers = False  # type: ignore[union-attr]

    def on_train_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        if self._wrapped != [each.requires_grad for each in self.model.parameters()]:
            strategy: Any = trainer.strategy
            strategy.model._remove_autograd_hooks()
            strategy.model = model
            strategy.configure_ddp()
            self.on_fit_start(trainer, model)

    def on_train_epoch_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self.on_train_start(trainer, model)

    def on_validation_start(self, _trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        buffers = dict(self.model.named_buffers())
        for name, tensor in self.model.changing_state().items():
            if name in buffers and tensor.dtype != torch.bool:
                torch.distributed.broadcast(tensor, src=0)

    def on_train_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self.on_validation_start(trainer, model)
