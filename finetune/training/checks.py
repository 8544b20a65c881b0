"""Every setting and combination that is refused before training. All problems are reported at once."""

from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy

from finetune.config.model import DistillSettings, HeadSettings, LoraSettings
from finetune.errors import InputError
from finetune.tasks import REGRESSION, TASKS
from finetune.training.model_settings import ModelSettings
from finetune.utils.console import warn

if TYPE_CHECKING:
    from finetune.training.datamodule import ImageDataModule
    from finetune.training.feed import Feed
    from finetune.training.module import TransferLearningModel


def _refuse(problems: dict[str, object]) -> None:
    if found := [message for message, applies in problems.items() if applies]:
        raise InputError("\n".join(found))


def check_model(settings: ModelSettings) -> None:
    """What can be told before the backbone is loaded."""
    head, rates, lora, distill = settings.head, settings.rates, settings.lora, settings.distill
    names = ["labels", "distill", *(term.name for term in settings.extra_losses)]
    weights = [settings.loss_weight, *(term.weight for term in settings.extra_losses)]
    weights += [distill.weight] if distill.teacher else []
    layers, default = (head.hidden, head.activation, head.dropout, head.norm), HeadSettings()
    _refuse(
        {
            "model.head.solve: only a head with no hidden layers and no class_path can be solved. Set it to auto.": (
                head.solve is True and (head.hidden or head.class_path)
            ),
            "model.head: a class_path replaces hidden, activation, dropout and norm. Put them in its init_args.": (
                head.class_path and layers != (default.hidden, default.activation, default.dropout, default.norm)
            ),
            "backbone: auto needs the data. Use `finetune.fit`, or name the winner of `finetune rank`.": (
                settings.backbone == "auto"
            ),
            "model.head.init_args needs model.head.class_path.": head.init_args and not head.class_path,
            "model.head.hidden: each width must be at least 1.": any(width < 1 for width in head.hidden),
            "model.head.dropout must be at least 0 and below 1.": not 0 <= head.dropout < 1,
            "model.rates.warmup is a share of training, from 0 to 1, such as 0.1.": not 0 <= rates.warmup <= 1,
            "model.rates.layer_decay must be above 0 and at most 1.": not 0 < rates.layer_decay <= 1,
            "model.rates: a multiple must be above 0. To stop a layer learning, use model.freeze.frozen.": any(
                each != "auto" and float(each) <= 0 for each in (rates.backbone, *rates.multipliers.values())
            ),
            "model.label_smoothing must be at least 0 and below 1.": not 0 <= settings.label_smoothing < 1,
            "model.label_smoothing is for the default loss. With a model.loss of your own, set it to 0.": (
                settings.label_smoothing and settings.loss is not None
            ),
            "model.ema is a decay, at least 0 and below 1, such as 0.99.": not 0 <= settings.ema < 1,
            "model.lora: rank and alpha must be above 0.": lora.rank < 1 or lora.alpha <= 0,
            "model.lora needs targets: name prefixes, or all.": not lora.targets and lora != LoraSettings(),
            "model.distill needs a teacher: the folder of an earlier run.": (
                not distill.teacher and distill != DistillSettings()
            ),
            "model.distill.temperature must be above 0.": distill.temperature <= 0,
            "model.extra_losses: each name must be a different word, and neither labels nor distill.": (
                len(set(names)) < len(names) or not all(name.isidentifier() for name in names)
            ),
            "The weights of the loss terms cannot be negative, or all 0.": min(weights) < 0 or not any(weights),
            "model.scheduler_interval must be auto, epoch or step.": (
                settings.scheduler_interval not in ("auto", "epoch", "step")
            ),
        }
    )
    if not head.hidden and not head.class_path and (head.norm not in (None, "none") or head.activation != "relu"):
        warn("model.head.activation and norm have no effect, as they follow hidden layers and there are none.")


def check_data(data: "ImageDataModule", val: Any, task: str, nested: str) -> None:
    size, steps, span = data.image_size, data.progressive, data.pixel_range
    sides: list[Any] = [] if size == "auto" else list(size) if isinstance(size, list | tuple) else [size, size]
    own_transforms = not isinstance(data.augment, str) and bool(data.augment)
    _refuse(
        {
            f"data.val: {val} is not a fraction. Give one such as 0.15, a folder, or 0 for no validation.": (
                isinstance(val, int | float) and not 0 <= val < 1
            ),
            f"data.task: {task!r} is not known. Use auto, {', '.join(TASKS)}.": task not in ("auto", *TASKS),
            "data.nested must be top or path.": nested not in ("top", "path"),
            "data.balance must be none, weights or sampling.": data.balance not in ("none", "weights", "sampling"),
            f"data.pixel_range: expected auto, null, or [black, white] such as [0, 4095], but got {span!r}.": (
                span not in ("auto", None) and (isinstance(span, str) or len(span) != 2 or span[0] >= span[1])
            ),
            f"data.image_size: expected auto, pixels a side, or [height, width], but got {size!r}.": (
                size != "auto" and (len(sides) != 2 or any(isinstance(each, str) or each < 1 for each in sides))
            ),
            "data.image_scale must be above 0.": data.image_scale <= 0,
            "data.batch_size must be auto, or at least 1.": data.batch_size != "auto" and int(data.batch_size) < 1,
            "data.epoch_batches: each count must be at least 1.": min(data.epoch_batches or [1]) < 1,
            "data.num_workers must be auto, or 0 or more.": data.num_workers != "auto" and int(data.num_workers) < 0,
            "data.views must be auto, null, or at least 1.": data.views not in ("auto", None)
            and int(data.views or 0) < 1,
            "data.mixup and data.cutmix cannot be negative.": min(data.mixup, data.cutmix) < 0,
            "data.flip applies to presets. With your own transforms, leave the flip out of the list.": (
                own_transforms and not data.flip
            ),
            "data.augment: the flip preset does nothing else, and data.flip is off. Use none.": (
                data.augment == "flip" and not data.flip
            ),
            "data.progressive: each scale must be above 0 and at most 1, and each batch_size at least 1.": any(
                not 0 < step.scale <= 1 or (step.batch_size is not None and step.batch_size < 1) for step in steps
            ),
            "data.progressive: each epoch must be a whole number from 0, or a fraction below 1.": any(
                step.epoch < 0 or (step.epoch > 1 and step.epoch % 1) for step in steps
            ),
        }
    )


def check_held_out(model: "TransferLearningModel", feed: "Feed") -> None:
    """A fraction drawn anew is only held out if it is the one that training held out."""
    if model.saw_validation:
        raise InputError("This model's head has learnt from the held-out fraction. Validate on a `data.val` folder.")
    if model.split_digest not in (None, feed.split_digest):
        raise InputError(
            "This is not the split that the model was trained with, so it has seen some of these images.\n"
            "Use the same data, data.val and seed, or validate on a `data.val` folder."
        )


def check_devices(trainer: pl.Trainer) -> None:
    name, known = type(trainer.strategy).__name__, isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)
    _refuse({f"trainer.strategy: {name} is not supported. Use auto or ddp.": not known or "DeepSpeed" in name})


def check_fit(model: "TransferLearningModel", data: "ImageDataModule | None", trainer: pl.Trainer) -> None:
    """What depends on the backbone, the data and the Trainer together."""
    check_devices(trainer)
    settings, plan, epochs = model.settings, model.plan, trainer.max_epochs
    late = [epoch for epoch in plan.stage_epochs if epochs is not None and 0 <= epochs <= epoch]
    balance = data.balance if data else "none"
    both = sorted(plan.adapted & plan.ever_trainable)
    sizes = [data.batch_size, *(step.batch_size for step in data.progressive)] if data else []
    _refuse(
        {
            f"model.freeze.stages: epoch {late and late[0]} never comes: there are {epochs}, counted from 0. "
            "Raise trainer.max_epochs, or move the stage.": late and not getattr(trainer, "fast_dev_run", False),
            f"model.lora.targets: {both and both[0]} also trains in full. Keep LoRA to frozen layers.": both,
            "data.progressive: a fraction is a share of the epochs, so it needs trainer.max_epochs.": (
                epochs == -1 and data and any(0 < step.epoch < 1 for step in data.progressive)
            ),
            "data.balance evens out classes, and regression has none. Leave it out.": (
                balance != "none" and model.task is REGRESSION
            ),
            "data.balance: weights needs the default loss, or a cross-entropy with no weights. Use sampling.": (
                balance == "weights" and model.task is not REGRESSION and not model.objective.can_weigh_classes
            ),
            "model.head.norm: batch needs a data.batch_size above 1.": settings.head.norm == "batch" and 1 in sizes,
            f"The checkpoint could not restore {', '.join(settings.lost)}. To train on, pass each to "
            "load_from_checkpoint again, or add trust_code=True for a class_path.": settings.lost,
        }
    )
    if settings.compile and not plan.trains_backbone:
        warn("model.compile has no effect, as nothing in the backbone learns.")
    rates = settings.rates
    if not plan.trains_backbone and (rates.backbone != 1 or rates.layer_decay != 1 or rates.multipliers):
        warn("model.rates for the backbone have no effect, as nothing in it learns. See model.freeze.")
