"""Resuming from a checkpoint under another schedule. Lightning would put the old learning rates back in silence."""

import warnings
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from torch.optim import Optimizer

from finetune.errors import InputError
from finetune.training import lightning_compat
from finetune.utils.console import note

_SCHEDULE_OPTIONS = ("optimizer", "scheduler", "scheduler_interval", "rates", "freeze", "learning_rate")


class Reschedule(pl.Callback):
    """Rewrites a checkpoint's optimizer and scheduler state if the settings have changed since it was written.

    The new optimizer takes over each parameter's state by name, and the new scheduler is stepped up to the present.
    """

    def __init__(self, get_options: Callable[[], dict[str, Any]]) -> None:
        self.get_options = get_options
        self._checkpoint: dict[str, Any] | None = None

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.optimizers:
            optimizer = trainer.optimizers[0]
            checkpoint["schedule"] = {
                "ends": _describe_trainer(trainer),
                "optimizer": type(optimizer).__name__,
                "parameters": _parameter_names(pl_module, optimizer),
            }

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and "schedule" in checkpoint:
            self._checkpoint = checkpoint

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The optimizer exists by now, and Lightning has yet to load the checkpoint's state into it."""
        checkpoint = self._checkpoint
        self._checkpoint = None
        if checkpoint is None or not self._has_changed(trainer, checkpoint):
            return
        optimizer = trainer.optimizers[0]
        old_class = checkpoint["schedule"]["optimizer"]
        if old_class != type(optimizer).__name__:
            raise InputError(
                f"model.optimizer: the checkpoint holds the state of {old_class}, which cannot change midway."
            )
        checkpoint["lr_schedulers"] = [_catch_up(config, checkpoint) for config in trainer.lr_scheduler_configs]

        old_state = checkpoint["optimizer_states"][0]["state"]
        by_name = {name: old_state.get(index) for index, name in enumerate(checkpoint["schedule"]["parameters"])}
        names = _parameter_names(pl_module, optimizer)
        state = {index: by_name[name] for index, name in enumerate(names) if by_name.get(name)}
        checkpoint["optimizer_states"] = [optimizer.state_dict() | {"state": state}]
        note("Training follows the settings as they are now, from where it is.")

    def _has_changed(self, trainer: pl.Trainer, checkpoint: dict[str, Any]) -> bool:
        before = checkpoint["hyper_parameters"] | {"learning_rate": checkpoint.get("learning_rate")}
        now = self.get_options()
        if any(before[name] != now[name] for name in _SCHEDULE_OPTIONS):
            return True
        schedule = checkpoint["schedule"]
        names = _parameter_names(trainer.lightning_module, trainer.optimizers[0])
        return bool(schedule["ends"] != _describe_trainer(trainer) or schedule["parameters"] != names)


def _catch_up(config: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Bring a new scheduler to the checkpoint's point in training, and return its state."""
    scheduler = config.scheduler
    if config.reduce_on_plateau:
        _copy_plateau_history(scheduler, checkpoint)
        return dict(scheduler.state_dict())
    steps = checkpoint["global_step"] if config.interval == "step" else lightning_compat.epochs_stepped(checkpoint)
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
        for _ in range(steps):
            scheduler.step()
    return dict(scheduler.state_dict())


def _copy_plateau_history(scheduler: Any, checkpoint: dict[str, Any]) -> None:
    """A plateau scheduler follows the metric's history, which only the old one knows."""
    old = (checkpoint["lr_schedulers"] or [{}])[0]
    if "num_bad_epochs" not in old:
        return
    for name in ("best", "num_bad_epochs", "last_epoch"):
        setattr(scheduler, name, old[name])
    old_group = checkpoint["optimizer_states"][0]["param_groups"][0]
    reduction = old_group.get("scheduled_lr", old_group["lr"]) / old_group["first_lr"]
    for group in scheduler.optimizer.param_groups:
        group["lr"] *= reduction


def _parameter_names(module: pl.LightningModule, optimizer: Optimizer) -> list[str]:
    """Name the optimizer's parameters, in the order in which its state dict numbers them."""
    name_by_id = {id(parameter): name for name, parameter in module.named_parameters()}
    return [name_by_id.get(id(parameter), "") for group in optimizer.param_groups for parameter in group["params"]]


def _describe_trainer(trainer: pl.Trainer) -> list[Any]:
    """List when training ends, and what decides whether the optimizer is a fused one."""
    device_type = trainer.strategy.root_device.type
    return [trainer.max_epochs, trainer.max_steps, device_type, str(trainer.precision), bool(trainer.gradient_clip_val)]
