"""The optimizer's groups, and the optimizer and scheduler that the settings name."""

import statistics
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import lr_scheduler

from finetune.config import instantiate
from finetune.errors import InputError
from finetune.model.freezing import has_batch_norm
from finetune.model.names import match_prefix

if TYPE_CHECKING:
    from finetune.training.module import TransferLearningModel

DEFAULT_OPTIMIZER = "torch.optim.AdamW"
BUILT_IN_SCHEDULES = ("cosine", "constant")
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW)
_PER_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


def automatic_backbone_rate(net: nn.Module) -> float:
    """Adam moves each weight by about the rate, whatever its size, so the rate should follow the weights' size.

    BatchNorm undoes much of a step's harm to the layers after it; a network without needs smaller steps.
    """
    sizes = [float(each.detach().float().square().mean().sqrt()) for each in net.parameters() if each.ndim in (2, 4)]
    multiple = min(1.0, statistics.median(sizes or [1.0]) / 0.5) * (1.0 if has_batch_norm(net) else 0.5)
    return float(f"{multiple:.1g}")


def parameter_groups(model: "TransferLearningModel") -> list[dict[str, Any]]:
    """A group for each rate, decay and first epoch. What unfreezes later is there from the start, with no gradient.

    Each group has a `name` (head, or its deepest block), a `multiple` of the rate, and its `first_epoch`.
    """
    rates, plan, net = model.settings.rates, model.plan, model.feature_extractor
    block_of = {name: at for at, block in enumerate(plan.blocks) for name in block.tensors}
    no_decay = dict.fromkeys(getattr(net, "no_weight_decay", list)(), True)
    groups: dict[tuple[str, float, bool, int], list[nn.Parameter]] = defaultdict(list)

    def add(name: str, parameter: nn.Parameter, first_epoch: int) -> None:
        multiple = float(rates.backbone) * rates.layer_decay ** (len(plan.blocks) - 1 - block_of[name])
        # Besides norms and biases, class tokens and position embeddings, whose first dimension is 1.
        decays = parameter.ndim > 1 and len(parameter) > 1 and not _is_norm_or_bias(net, name)
        decays = decays and not match_prefix(name, no_decay, False)
        key = (
            plan.blocks[block_of[name]].name,
            multiple * match_prefix(name, rates.multipliers, 1.0),
            decays,
            first_epoch,
        )
        groups[key].append(parameter)

    for parameter in (*model.fc.parameters(), *model.objective.parameters()):
        if parameter.requires_grad:
            groups["head", 1.0, parameter.ndim > 1, 0].append(parameter)
    for name, parameter in net.named_parameters():
        if (first_epoch := plan.first_epoch(name)) is not None:
            add(name, parameter, first_epoch)
    if model.adapters:
        for name, down, up in zip(model.adapters.targets, model.adapters.down, model.adapters.up, strict=True):
            add(name, down, 0)
            add(name, up, 0)
    return [
        {"params": parameters, "name": name if decays else f"{name} (no decay)", "block": name}
        | {"multiple": multiple, "first_epoch": first_epoch}
        | ({} if decays else {"weight_decay": 0.0})
        for (name, multiple, decays, first_epoch), parameters in groups.items()
    ]


def _is_norm_or_bias(net: nn.Module, name: str) -> bool:
    path, _, own = name.rpartition(".")
    return "bias" in own or "Norm" in type(net.get_submodule(path)).__name__.replace("WeightNorm", "")


def make_optimizer(model: "TransferLearningModel") -> torch.optim.Optimizer:
    given, groups = model.settings.optimizer, parameter_groups(model)
    names = [group["name"] for group in groups]
    for at, group in enumerate(groups):  # Lightning's LearningRateMonitor wants them different
        group["name"] += f" {at}" if names.count(group["name"]) > 1 else ""
    if given is None or instantiate.is_spec(given):
        spec = instantiate.to_spec(given or {}, "model.optimizer", DEFAULT_OPTIMIZER)
        arguments = spec["init_args"]
        unchosen = (
            all(not arguments.get(name) for name in ("foreach", "differentiable")) and arguments.get("fused") is None
        )
        # Lightning cannot clip the gradients of a fused optimizer in mixed precision.
        clips_mixed = model.trainer.gradient_clip_val and str(model.trainer.precision).endswith("-mixed")
        can_fuse = model.device.type in ("cpu", "cuda") and not clips_mixed
        if unchosen and can_fuse and instantiate.import_class(spec["class_path"], "model.optimizer") in _FUSABLE:
            arguments["fused"] = True
        optimizer = instantiate.instantiate(spec, "model.optimizer", groups)
    else:
        optimizer = given(groups) if callable(given) else None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            "model.optimizer: give settings such as {lr: 1.0e-3}, a class_path, or a function of parameters."
        )
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            group["lr"] = group["first_lr"] = group["lr"] * group["multiple"]
    return optimizer


def make_scheduler(model: "TransferLearningModel", optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
    """Lightning's description of the user's scheduler. The built-in schedules need none: see `RateSchedule`."""
    given, interval, trainer = model.settings.scheduler, model.settings.scheduler_interval, model.trainer
    if given is None or given in BUILT_IN_SCHEDULES:
        return None
    if isinstance(given, str) and "." not in given:
        raise InputError(f"model.scheduler: {given!r} is not known. Use cosine, constant, or a class_path.")
    if instantiate.is_spec(given):
        spec = instantiate.to_spec(given, "model.scheduler")
        arguments, kind = spec["init_args"], instantiate.import_class(spec["class_path"], "model.scheduler")
        if kind is lr_scheduler.OneCycleLR and not (arguments.get("total_steps") or arguments.get("epochs")):
            arguments["total_steps"] = max(2, _count_steps(model))
        for name in ("max_lr", "base_lr") if kind in _PER_STEP else ():  # these overwrite each group's own rate
            if isinstance(arguments.get(name), int | float):
                arguments[name] = [arguments[name] * group["multiple"] for group in optimizer.param_groups]
        scheduler = instantiate.instantiate(spec, "model.scheduler", optimizer)
    else:
        scheduler = given(optimizer)
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        raise InputError(f"model.scheduler: {type(scheduler).__name__} is not a torch LRScheduler.")
    if interval == "auto":
        interval = "step" if isinstance(scheduler, _PER_STEP) else "epoch"
    config = {"scheduler": scheduler, "interval": interval}
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        monitor = getattr(
            scheduler, "monitor", f"val_{model.task.main_metric}" if scheduler.mode == "max" else "val_loss"
        )
        if monitor.startswith("val_") and (interval == "step" or not _validates(model)):
            raise InputError(
                f"model.scheduler: a plateau schedule follows {monitor} once an epoch, so it needs validation images "
                "and model.scheduler_interval: epoch."
            )
        config |= {"monitor": monitor, "frequency": trainer.check_val_every_n_epoch or 1}
    return config


def _validates(model: "TransferLearningModel") -> bool:
    has_images = not model.data or model.data.has("val") or model.data.val_fraction > 0
    return model.trainer.enable_validation and has_images


def _count_steps(model: "TransferLearningModel") -> int:
    data = model.data
    if data and (data.pace or data.epoch_batches or any(step.batch_size for step in data.progressive)):
        raise InputError(
            "model.scheduler: OneCycleLR counts steps, which time_budget and a changing batch size leave open.\n"
            "Use cosine with model.rates.warmup."
        )
    steps = int(model.trainer.estimated_stepping_batches)
    model.trainer.fit_loop._combined_loader = None  # counting made the first epoch's, and a resume needs another
    return steps
