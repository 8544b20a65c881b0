"""Going on from a checkpoint under another schedule. Lightning would put the old rates back in silence."""

import warnings
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
from torch.optim import Optimizer

from finetune.errors import InputError
from finetune.utils.console import note

if TYPE_CHECKING:
    from finetune.training.module import TransferLearningModel

_SCHEDULE = ("optimizer", "scheduler", "scheduler_interval", "rates", "freeze")


class Rescheduling(pl.Callback):
    """The new optimizer takes over each parameter's state by name, and the new scheduler is wound forward."""

    def __init__(self, model: "TransferLearningModel") -> None:
        self.model = model
        self._checkpoint: dict[str, Any] | None = None

    def on_save_checkpoint(self, trainer: pl.Trainer, _model: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.optimizers:
            optimizer = trainer.optimizers[0]
            checkpoint["schedule"] = {
                "ends": _trainers_part(trainer),
                "optimizer": type(optimizer).__name__,
                "parameters": self._names(optimizer),
            }

    def on_load_checkpoint(self, trainer: pl.Trainer, _model: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        stored, own = checkpoint["hyper_parameters"], self.model.hparams
        ends = _trainers_part(trainer)
        if "schedule" in checkpoint and (
            any(stored[name] != own[name] for name in _SCHEDULE) or checkpoint["schedule"]["ends"] != ends
        ):
            self._checkpoint = checkpoint

    def on_fit_start(self, trainer: pl.Trainer, _model: pl.LightningModule) -> None:
        """The optimizer exists by now, and Lightning has yet to load the checkpoint's state into it."""
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None:
            return
        optimizer, old = trainer.optimizers[0], checkpoint["optimizer_states"][0]
        if (kind := checkpoint["schedule"]["optimizer"]) != type(optimizer).__name__:
            raise InputError(f"model.optimizer: the checkpoint holds the state of {kind}, which cannot change midway.")
        checkpoint["lr_schedulers"] = [self._wound_on(each, checkpoint) for each in trainer.lr_scheduler_configs]
        by_name = {name: old["state"].get(at) for at, name in enumerate(checkpoint["schedule"]["parameters"])}
        state = {at: by_name[name] for at, name in enumerate(self._names(optimizer)) if by_name.get(name)}
        checkpoint["optimizer_states"] = [optimizer.state_dict() | {"state": state}]
        note("Training follows the settings as they are now, from where it is.")

    def _wound_on(self, config: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
        scheduler, old = config.scheduler, (checkpoint["lr_schedulers"] or [{}])[0]
        if config.reduce_on_plateau:  # it follows the metric's history, which only the old one knows
            if "num_bad_epochs" in old:
                vars(scheduler).update({name: old[name] for name in ("best", "num_bad_epochs", "last_epoch")})
                head = checkpoint["optimizer_states"][0]["param_groups"][0]
                for group in scheduler.optimizer.param_groups:
                    group["lr"] *= head.get("scheduled_lr", head["lr"]) / head["first_lr"]
            return dict(scheduler.state_dict())
        steps = checkpoint["global_step"] if config.interval == "step" else _epochs_stepped(checkpoint)
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for _ in range(steps):
                scheduler.step()
        return dict(scheduler.state_dict())

    def _names(self, optimizer: Optimizer) -> list[str]:
        name_of = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return [name_of.get(id(each), "") for group in optimizer.param_groups for each in group["params"]]


def _trainers_part(trainer: pl.Trainer) -> list[Any]:
    """When training ends, and what decides whether the optimizer is a fused one."""
    fusing = [trainer.strategy.root_device.type, str(trainer.precision), bool(trainer.gradient_clip_val)]
    return [trainer.max_epochs, trainer.max_steps, *fusing]


def epochs_finished(checkpoint: dict[str, Any]) -> int:
    return int(checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"]["processed"])


def epochs_begun(checkpoint: dict[str, Any]) -> int:
    return int(checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"]["started"])


def _epochs_stepped(checkpoint: dict[str, Any]) -> int:
    """A scheduler steps after an epoch's last batch, before its validation."""
    at_the_end = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["is_last_batch"]
    return epochs_begun(checkpoint) if at_the_end else epochs_finished(checkpoint)
