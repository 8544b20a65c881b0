"""The optimizer's parameter groups, and the optimizer and scheduler that the settings name."""

import statistics
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from finetune.config import instantiate
from finetune.config.model import DEFAULT_OPTIMIZER, ModelConfig, RateSettings
from finetune.errors import InputError
from finetune.model.freeze_plan import FreezePlan
from finetune.model.freezing import has_batch_norm
from finetune.model.names import match_prefix
from finetune.model.network import Network
from finetune.training import lightning_compat
from finetune.training.datamodule import find_datamodule

HEAD = "head"  # the `block` of the groups that hold everything outside the backbone
_BUILT_IN_SCHEDULES = ("cosine", "constant")
_FUSABLE_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW)
_PER_STEP_SCHEDULERS = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


class _GroupKey(NamedTuple):
    """Parameters that agree in all of this share a group."""

    block: str
    multiple: float  # of the optimizer's learning rate
    has_weight_decay: bool
    first_epoch: int


def automatic_backbone_multiple(backbone: nn.Module) -> float:
    """Decide `rates.backbone: auto`.

    Adam moves each weight by about the learning rate, whatever its size, so the rate should follow the weights' size.
    BatchNorm undoes much of a step's harm to the layers after it, so a network without it needs smaller steps.
    """
    weights = [parameter for parameter in backbone.parameters() if parameter.ndim in (2, 4)]
    sizes = [float(weight.detach().float().square().mean().sqrt()) for weight in weights]
    multiple = min(1.0, statistics.median(sizes or [1.0]) / 0.5)
    if not has_batch_norm(backbone):
        multiple *= 0.5
    return float(f"{multiple:.1g}")


def parameter_groups(network: Network, freeze_plan: FreezePlan, rates: RateSettings) -> list[dict[str, Any]]:
    """Put every parameter that is ever trainable into a group.

    What unfreezes later is there from the start, without a gradient, as schedulers break when groups are added.
    Besides torch's keys, a group has a `name`, its `block`, its `multiple` of the learning rate and its `first_epoch`.
    """
    backbone = network.feature_extractor
    members: dict[_GroupKey, list[nn.Parameter]] = defaultdict(list)

    # The head, the losses' parameters, and whatever a subclass has added.
    adapters = network.adapters.parameters() if network.adapters else ()
    in_backbone = {id(parameter) for parameter in (*backbone.parameters(), *adapters)}
    for parameter in network.parameters():
        if parameter.requires_grad and id(parameter) not in in_backbone:
            members[_GroupKey(HEAD, 1.0, parameter.ndim > 1, 0)].append(parameter)

    depth_of = {name: depth for depth, block in enumerate(freeze_plan.blocks) for name in block.tensors}
    for name, parameter, first_epoch in _list_backbone_parameters(network, freeze_plan):
        depth = depth_of[name]
        later_blocks = len(freeze_plan.blocks) - 1 - depth
        multiple = float(rates.backbone) * rates.layer_decay**later_blocks
        multiple *= match_prefix(name, rates.multipliers, 1.0)
        has_weight_decay = _has_weight_decay(backbone, name, parameter)
        members[_GroupKey(freeze_plan.blocks[depth].name, multiple, has_weight_decay, first_epoch)].append(parameter)

    groups = [_to_group(key, parameters) for key, parameters in members.items()]
    name_counts = Counter(group["name"] for group in groups)
    for index, group in enumerate(groups):
        if name_counts[group["name"]] > 1:  # Lightning's LearningRateMonitor wants different names
            group["name"] += f" {index}"
    return groups


def _list_backbone_parameters(network: Network, freeze_plan: FreezePlan) -> list[tuple[str, nn.Parameter, int]]:
    """List each with its name and its first epoch. A LoRA matrix goes by the name of the weight that it updates."""
    found = []
    for name, parameter in network.feature_extractor.named_parameters():
        first_epoch = freeze_plan.first_epoch(name)
        if first_epoch is not None:
            found.append((name, parameter, first_epoch))
    adapters = network.adapters
    if adapters:
        for name, down, up in zip(adapters.targets, adapters.down, adapters.up, strict=True):
            found += [(name, down, 0), (name, up, 0)]
    return found


def _has_weight_decay(backbone: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    """Norms and biases have none. Nor have class tokens and position embeddings, whose first dimension is 1."""
    if parameter.ndim < 2 or len(parameter) == 1:
        return False
    module_path, _, own_name = name.rpartition(".")
    module_class = type(backbone.get_submodule(module_path)).__name__
    if "bias" in own_name or "Norm" in module_class.replace("WeightNorm", ""):
        return False
    exempt: Any = getattr(backbone, "no_weight_decay", list)()  # timm's own list
    return not match_prefix(name, dict.fromkeys(exempt, True), False)


def _to_group(key: _GroupKey, parameters: list[nn.Parameter]) -> dict[str, Any]:
    group = {
        "params": parameters,
        "name": key.block,
        "block": key.block,
        "multiple": key.multiple,
        "first_epoch": key.first_epoch,
    }
    if not key.has_weight_decay:
        group["name"] = f"{key.block} (no decay)"
        group["weight_decay"] = 0.0
    return group


def make_optimizer(
    given: Any, groups: list[dict[str, Any]], trainer: pl.Trainer, learning_rate: float | None
) -> Optimizer:
    """Build `model.optimizer`, and scale each group's learning rate. `learning_rate` replaces the optimizer's own."""
    optimizer = None
    if given is None or instantiate.is_spec(given):
        spec = instantiate.to_spec(given or {}, "model.optimizer", DEFAULT_OPTIMIZER)
        if _should_fuse(spec, trainer):
            spec["init_args"]["fused"] = True
        optimizer = instantiate.instantiate(spec, "model.optimizer", groups)
    elif callable(given):
        optimizer = given(groups)
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            "model.optimizer: give settings such as {lr: 1.0e-3}, a class_path, or a function of parameters."
        )
    set_learning_rate(optimizer, learning_rate)
    return optimizer


def set_learning_rate(optimizer: Optimizer, learning_rate: float | None) -> None:
    """Give each group its multiple of `learning_rate`, or with None its multiple of the rate that it has now."""
    for group in optimizer.param_groups:
        base = group.get("lr") if learning_rate is None else learning_rate
        if base is not None:  # some optimizers find their own
            group["lr"] = base * group.get("multiple", 1.0)
            group["first_lr"] = group["lr"]


def is_built_in(optimizer: Optimizer) -> bool:
    """Tell whether `make_optimizer` built it, and not a `configure_optimizers` of the user's."""
    return any("first_lr" in group or "multiple" in group for group in optimizer.param_groups)


def _should_fuse(spec: dict[str, Any], trainer: pl.Trainer) -> bool:
    """Adam's fused kernel is faster, and is used unless the user has chosen an implementation."""
    arguments = spec["init_args"]
    if arguments.get("foreach") or arguments.get("differentiable") or arguments.get("fused") is not None:
        return False
    if trainer.gradient_clip_val and str(trainer.precision).endswith("-mixed"):
        return False  # Lightning cannot clip the gradients of a fused optimizer in mixed precision
    if trainer.lightning_module.device.type not in ("cpu", "cuda"):
        return False
    return instantiate.import_class(spec["class_path"], "model.optimizer") in _FUSABLE_OPTIMIZERS


def make_scheduler(
    settings: ModelConfig, optimizer: Optimizer, trainer: pl.Trainer, main_metric: str
) -> dict[str, Any] | None:
    """Build `model.scheduler`, as Lightning's dict. The built-in schedules need none: see `LearningRateSchedule`."""
    given = settings.scheduler
    if given is None or given in _BUILT_IN_SCHEDULES:
        return None
    if isinstance(given, str) and "." not in given:
        raise InputError(f"model.scheduler: {given!r} is not known. Use cosine, constant, or a class_path.")
    scheduler = _instantiate_scheduler(given, optimizer, trainer) if instantiate.is_spec(given) else given(optimizer)  # type: ignore[operator]
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        raise InputError(f"model.scheduler: {type(scheduler).__name__} is not a torch LRScheduler.")

    interval = settings.scheduler_interval
    if interval == "auto":
        interval = "step" if isinstance(scheduler, _PER_STEP_SCHEDULERS) else "epoch"
    if not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return {"scheduler": scheduler, "interval": interval}

    default_monitor = f"val_{main_metric}" if scheduler.mode == "max" else "val_loss"
    monitor = getattr(scheduler, "monitor", default_monitor)
    if monitor.startswith("val_") and (interval == "step" or not _will_validate(trainer)):
        raise InputError(
            f"model.scheduler: a plateau schedule follows {monitor} once an epoch, so it needs validation images "
            "and model.scheduler_interval: epoch."
        )
    frequency = trainer.check_val_every_n_epoch or 1
    return {"scheduler": scheduler, "interval": interval, "monitor": monitor, "frequency": frequency}


def _instantiate_scheduler(given: Any, optimizer: Optimizer, trainer: pl.Trainer) -> Any:
    spec = instantiate.to_spec(given, "model.scheduler")
    arguments = spec["init_args"]
    scheduler_class = instantiate.import_class(spec["class_path"], "model.scheduler")
    if scheduler_class is lr_scheduler.OneCycleLR and not (arguments.get("total_steps") or arguments.get("epochs")):
        arguments["total_steps"] = max(2, _count_steps(trainer))
    if scheduler_class in _PER_STEP_SCHEDULERS:
        for name in ("max_lr", "base_lr"):  # one number would overwrite each group's own learning rate
            if isinstance(arguments.get(name), int | float):
                arguments[name] = [arguments[name] * group["multiple"] for group in optimizer.param_groups]
    return instantiate.instantiate(spec, "model.scheduler", optimizer)


def _will_validate(trainer: pl.Trainer) -> bool:
    data = find_datamodule(trainer)
    if data and not data.sources.has("val") and not data.val_fraction:
        return False
    return trainer.enable_validation


def _count_steps(trainer: pl.Trainer) -> int:
    data = find_datamodule(trainer)
    if data:
        batch_size_changes = any(step.batch_size for step in data.settings.progressive)
        if data.has_time_budget or data.settings.epoch_batches or batch_size_changes:
            raise InputError(
                "model.scheduler: OneCycleLR counts steps, which time_budget and a changing batch size leave open.\n"
                "Use cosine with model.rates.warmup."
            )
    return lightning_compat.count_training_steps(trainer)
