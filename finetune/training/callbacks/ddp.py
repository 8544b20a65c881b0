"""What DDP needs from a model whose layers unfreeze during training."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import LayerSync
from torch import nn

from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Network, added_state
from finetune.model.tracing import noise_images
from finetune.training import lightning_compat


class DDPSync(pl.Callback):
    """Keeps the ranks' weights and BatchNorm statistics the same.

    DDP synchronises only the parameters that were trainable when it wrapped the model, so each stage gets a new
    wrapper. Each rank's BatchNorm sees other images, so all take the first rank's statistics before those are used.
    """

    def __init__(self, network: Network, freeze_plan: FreezePlan) -> None:
        self.network = network
        self.freeze_plan = freeze_plan
        self._flags_when_wrapped: list[bool] = []

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._flags_when_wrapped = self._requires_grad_flags()
        trainer.strategy.model.broadcast_buffers = False  # type: ignore[union-attr]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._requires_grad_flags() != self._flags_when_wrapped:
            lightning_compat.wrap_in_ddp_again(trainer)
            self.on_fit_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._broadcast_buffers()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._broadcast_buffers()

    def _requires_grad_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.network.parameters()]

    def _broadcast_buffers(self) -> None:
        buffers = dict(self.network.named_buffers())
        for name, tensor in self.freeze_plan.trainable_state(self.network).items():
            if name in buffers and tensor.dtype != torch.bool:
                torch.distributed.broadcast(tensor, src=0)


def configure_ddp(trainer: pl.Trainer, network: Network, freeze_plan: FreezePlan) -> None:
    """Adjust the strategy before it wraps the model."""
    lightning_compat.replace_sync_batchnorm(trainer, _TimmSyncBatchNorm())
    has_added_parameters = bool(added_state(dict(network.named_parameters())))
    if (freeze_plan.trains_backbone or has_added_parameters) and _has_unused_parameters(network, freeze_plan):
        lightning_compat.find_unused_parameters(trainer)


def _has_unused_parameters(network: Network, freeze_plan: FreezePlan) -> bool:
    """Look for a trainable parameter, such as a mask token, that a plain forward pass never touches."""
    size = network.architecture.image_size or freeze_plan.structure.native_size
    with freeze_plan.dry_run(network, freeze_plan.last_stage_epoch) as parameters:
        outputs = network(noise_images(1, size).to(parameters[0].device))
        gradients = torch.autograd.grad(outputs.sum(), parameters, allow_unused=True)
    return any(gradient is None for gradient in gradients)


class _TimmSyncBatchNorm(LayerSync):
    """torch's converter drops the activation inside timm's norms. A converted layer works alone too, so it stays."""

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm  # timm takes seconds to import

        converted: nn.Module = convert_sync_batchnorm(model)
        return converted

    def revert(self, model: nn.Module) -> nn.Module:
        return model
