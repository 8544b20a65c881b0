"""The combinations of model, data and Trainer that are refused before training. All are reported at once."""

from collections.abc import Iterator

import pytorch_lightning as pl

from finetune.config.data import DataConfig
from finetune.config.model import ModelConfig
from finetune.config.options import raise_problems
from finetune.errors import InputError
from finetune.model.freeze_plan import FreezePlan
from finetune.model.head import Head
from finetune.model.network import Architecture, Network
from finetune.training import lightning_compat
from finetune.training.datamodule import find_datamodule
from finetune.training.history import TrainingHistory
from finetune.training.losses import WeightedLoss
from finetune.utils.console import note, warn


def check_attributes(module: pl.LightningModule) -> None:
    """Refuse a subclass that uses one of the base class's attributes for something else."""
    types = {
        "settings": ModelConfig,
        "architecture": Architecture,
        "freeze_plan": FreezePlan,
        "history": TrainingHistory,
        "scores": dict,
        "objective": WeightedLoss,
    }
    for name, expected in types.items():
        if hasattr(module, name) and not isinstance(getattr(module, name), expected):
            raise InputError(f"{type(module).__name__} replaces self.{name}, which its base class needs. Rename yours.")


def check_strategy(trainer: pl.Trainer) -> None:
    strategies = lightning_compat.package_of(trainer).strategies
    name = type(trainer.strategy).__name__
    is_known = isinstance(trainer.strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
    if not is_known or "DeepSpeed" in name:
        raise InputError(f"trainer.strategy: {name} is not supported. Use auto or ddp.")


def check_callbacks(trainer: pl.Trainer, network: Network) -> None:
    """Refuse those of Lightning's callbacks that would fight the freeze plan. This must come before their `setup`."""
    stock = lightning_compat.package_of(trainer).callbacks
    backbone_modules = set(network.feature_extractor.modules())
    for callback in lightning_compat.list_callbacks(trainer):
        name = type(callback).__name__
        if isinstance(callback, stock.BaseFinetuning):
            raise InputError(f"{name} freezes layers in its own way. Use model.freeze.stages, which the cache follows.")
        if isinstance(callback, stock.ModelPruning):
            pruned = lightning_compat.list_pruned_modules(callback)
            if not pruned or not backbone_modules.isdisjoint(pruned):
                raise InputError(f"{name} cannot prune the backbone while it trains. Prune the model after the fit.")


def check_fit(
    trainer: pl.Trainer, network: Network, settings: ModelConfig, freeze_plan: FreezePlan, loss: WeightedLoss
) -> None:
    """Refuse a fit that cannot work, and warn of settings that will have no effect."""
    check_strategy(trainer)
    data = find_datamodule(trainer)

    def find_problems() -> Iterator[str]:
        yield from _find_model_problems(trainer, network, settings, freeze_plan)
        yield from _find_averaging_problems(trainer, network, freeze_plan)
        if data:
            yield from _find_data_problems(trainer, network, settings, data.settings, loss)
        if settings.distill.unlabelled and (data is None or data.overrides_train_dataloader):
            yield (
                "model.distill.unlabelled needs the training loader of an ImageDataModule, which adds those images to "
                "its batches. Use that, or leave the setting out."
            )

    raise_problems(find_problems())
    if freeze_plan.trains_backbone:
        return
    if settings.compile:
        warn("model.compile has no effect, as the whole backbone is frozen.")
    rates = settings.rates
    if rates.backbone != 1 or rates.layer_decay != 1 or rates.multipliers:
        warn("model.rates for the backbone have no effect, as all of it is frozen. See model.freeze.")


def note_bypassed_probe(settings: ModelConfig, obstacle: str | None) -> None:
    """Say that the user's code, which `obstacle` names, keeps a linear head from starting as a probe."""
    if obstacle and not settings.head.hidden and not settings.head.class_path:
        note(f"No linear probe is fitted, as it would bypass {obstacle}. The head trains by gradient descent.")


def _find_model_problems(
    trainer: pl.Trainer, network: Network, settings: ModelConfig, freeze_plan: FreezePlan
) -> Iterator[str]:
    max_epochs = trainer.max_epochs
    if max_epochs is not None and max_epochs >= 0 and not getattr(trainer, "fast_dev_run", False):
        too_late = [epoch for epoch in freeze_plan.stage_epochs if epoch >= max_epochs]
        if too_late:
            yield (
                f"model.freeze.stages: epoch {too_late[0]} never comes: there are {max_epochs}, counted from 0. "
                "Raise trainer.max_epochs, or move the stage."
            )
    trained_twice = sorted(freeze_plan.lora_targets & freeze_plan.ever_trainable)
    if trained_twice:
        yield f"model.lora.targets: {trained_twice[0]} also trains in full. Keep LoRA to frozen layers."
    if settings.unrestored:
        yield (
            f"The checkpoint could not restore {', '.join(settings.unrestored)}. To train on, pass each to "
            "load_from_checkpoint again, or add trust_code=True for a class_path."
        )
    if not freeze_plan.matches(network.feature_extractor):
        yield "The backbone's requires_grad was changed by hand, which training would undo. Use `freeze=`."
    if not isinstance(network.fc, Head):
        yield "`fc` has been replaced. Replace `fc.layers` instead, or name your own head in `head.class_path`."


def _find_averaging_problems(trainer: pl.Trainer, network: Network, freeze_plan: FreezePlan) -> Iterator[str]:
    """Lightning averages every tensor, which rounds the frozen ones and can fail on the head's boolean buffer."""
    averaging_class = lightning_compat.package_of(trainer).callbacks.WeightAveraging
    callback = lightning_compat.find_callback(trainer, averaging_class)
    if callback is None:
        return
    advice = "Use model.ema, which averages only what is trainable."
    try:
        averaged = lightning_compat.try_weight_averaging(callback, network).state_dict()
    except RuntimeError:  # in newer versions of torch, its subclass NotImplementedError
        yield f"{type(callback).__name__} cannot average the head's buffers. {advice}"
        return
    for name, tensor in network.feature_extractor.state_dict().items():
        is_frozen = name not in freeze_plan.trainable_names(0)
        if is_frozen and not tensor.equal(averaged[f"feature_extractor.{name}"]):
            yield f"{type(callback).__name__} would change frozen weights. {advice}"
            return


def _find_data_problems(
    trainer: pl.Trainer, network: Network, settings: ModelConfig, data: DataConfig, loss: WeightedLoss
) -> Iterator[str]:
    if trainer.max_epochs == -1 and any(0 < step.epoch < 1 for step in data.progressive):
        yield "data.progressive: a fraction is a share of the epochs, so it needs trainer.max_epochs."
    if data.balance != "none" and not network.task.is_classification:
        yield "data.balance evens out classes, and regression has none. Leave it out."
    elif data.balance == "weights" and not loss.can_weigh_classes:
        yield "data.balance: weights needs the default loss, or a cross-entropy with no weights. Use sampling."
    batch_sizes = [data.batch_size] + [step.batch_size for step in data.progressive]
    if settings.head.norm == "batch" and 1 in batch_sizes:
        yield "model.head.norm: batch needs a data.batch_size above 1."
