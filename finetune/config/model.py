"""The options of the `model` section, which are also the arguments of `TransferLearningModel`."""

import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, fields
from itertools import pairwise
from typing import Any, Literal

from finetune import limits
from finetune.config.options import convert_groups, option, raise_problems
from finetune.config.serialize import OBJECT_KEY, find_values
from finetune.errors import InputError
from finetune.utils.console import warn

DEFAULT_OPTIMIZER = "torch.optim.AdamW"

Spec = dict[str, Any]  # {class_path: ..., init_args: ...}


@dataclass
class Stage:
    """More of the backbone to unfreeze from a later epoch on."""

    epoch: int = option(help="The first epoch in which it is trainable, counted from 0.")
    trainable: Literal["all"] | list[str] = option([], help="Name prefixes that become trainable, or all.")
    last_blocks: int | float = option(0, help="How many of the last blocks are trainable from then on.")


@dataclass
class FreezeSettings:
    """Which parts of the backbone are trainable. By default none is."""

    trainable: Literal["all"] | list[str] = option(
        [], help="Trainable name prefixes, such as [layer4], or all. `finetune layers` lists the names."
    )
    frozen: list[str] = option([], help="Exceptions, such as [layer4.0]. The longest matching prefix wins.")
    last_blocks: int | float = option(
        0, help="How many of the last blocks are trainable. A fraction below 1, such as 0.5, is a share of them."
    )
    stages: list[Stage] = option(
        [], help="More to unfreeze later, such as [{epoch: 5, trainable: [layer3]}].", may_change_on_resume=True
    )
    bn_stats: bool = option(False, help="Keep BatchNorm's running statistics fixed, in trainable layers too.")


@dataclass
class HeadSettings:
    """The fully connected head."""

    hidden: list[int] = option([], help="The widths of the hidden layers, such as [256, 32].")
    activation: str | None = option(
        "relu", help="The activation after each hidden layer: relu, gelu, silu and others by torch's names, or none."
    )
    dropout: float = option(0.0, help="The dropout before each linear layer.")
    norm: Literal["batch", "layer", "none"] | None = option(
        None, help="The normalisation after each hidden layer: batch, layer or none."
    )
    pooling: Literal["auto", "avg", "max", "avgmax", "token"] = option(
        "auto",
        help="How a feature map or a token sequence becomes a vector: avg, max, avgmax or token. auto is the "
        "backbone's own pooling for its output, and elsewhere avg together with any class token.",
    )
    features: Literal["auto", "last", "all"] = option(
        "auto",
        help="last is the backbone's output, and all is pooled features from every depth. auto is all for a linear "
        "probe and for a built-in head on a frozen backbone, and else last.",
    )
    solve: bool | Literal["auto"] = option(
        "auto",
        help="Start from a linear probe, which is fitted in closed form before the first epoch. auto does so when "
        "the head has no hidden layers.",
    )
    class_path: str | None = option(None, help="Your own head, built as Head(in_features, out_features, **init_args).")
    init_args: dict[str, Any] = option({}, help="The other arguments of your own head.", takes_objects=True)

    def find_size_problems(self, in_features: int = 0, out_features: int = 0) -> Iterator[str]:
        """Yield a message if the built-in head is past a limit. A width that is not known yet is left at 0."""
        if self.class_path:
            return
        widths = [in_features, *self.hidden, out_features]
        parameter_count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
        if any(width > limits.HEAD_WIDTH for width in self.hidden):
            yield f"model.head.hidden: a width is past the limit of {limits.HEAD_WIDTH:,}. Use narrower layers."
        elif parameter_count > limits.HEAD_PARAMETERS:
            yield (
                f"model.head: it would have at least {parameter_count:,} parameters, and the limit is "
                f"{limits.HEAD_PARAMETERS:,}. Use narrower model.head.hidden layers, or model.head.features: last."
            )


@dataclass
class RateSettings:
    """How the learning rate varies over the network and over the first epochs."""

    backbone: float | Literal["auto"] = option(
        1.0,
        help="The backbone's learning rate as a multiple of the optimizer's. auto derives it from the size of the "
        "backbone's weights, so that one recipe suits any backbone.",
    )
    layer_decay: float = option(1.0, help="Each block's learning rate as a multiple of the next block's.")
    multipliers: dict[str, float] = option(
        {}, help="Further multiples by name prefix, such as {layer4: 2.0}. The longest matching prefix wins."
    )
    warmup: float = option(0.0, help="The share of training over which the learning rates rise from zero.")


@dataclass
class LoraSettings:
    """Low-rank updates to frozen weights. They are merged into the saved model."""

    targets: Literal["all"] | list[str] = option(
        [], help="Name prefixes whose linear and convolution weights get an update, or all."
    )
    rank: int = option(8, help="The rank of each update.")
    alpha: float = option(16.0, help="Updates are scaled by alpha / rank.")


@dataclass
class DistillSettings:
    """Knowledge distillation from an earlier run."""

    teacher: str | None = option(None, help="The earlier run's folder.", is_path=True)
    weight: float = option(1.0, help="The weight of the distillation loss.")
    temperature: float = option(2.0, help="Softens both models' probabilities.")
    trust_code: bool = option(False, help="Import the custom classes that the teacher names.")
    # A resumed run may find the images elsewhere. That they are the same images is checked once they have been read.
    unlabelled: list[str] | str | None = option(
        None,
        help="More images to train on, which the teacher labels: a folder, a zip, tar shards, a Parquet file or an "
        "image, or a list of several.",
        is_path=True,
        may_change_on_resume=True,
    )

    @property
    def needs_batch_images(self) -> bool:
        """Whether the teacher runs in every step. With `unlabelled`, it predicts each image once instead."""
        return bool(self.teacher) and not self.unlabelled


@dataclass
class LossTerm:
    """One more term of the loss. It is logged as `train_loss_<name>`."""

    name: str = option(help="The name to log it under.")
    loss: Any = option(help="A class_path or an nn.Module that takes logits and labels.", takes_objects=True)
    weight: float = option(1.0, help="Its weight in the sum.")


# These types are made on demand, so that `--help` does not wait for torch.


def _loss_type() -> Any:
    from torch import nn

    return nn.Module | None


def _optimizer_type() -> Any:
    from torch.optim import Optimizer

    return Callable[[Iterable[Any]], Optimizer]


def _scheduler_type() -> Any:
    from torch.optim import Optimizer, lr_scheduler

    return Literal["cosine", "constant"] | Callable[[Optimizer], lr_scheduler.LRScheduler] | None


@dataclass
class ModelConfig:
    """The backbone, the head, and how they are trained."""

    backbone: str | Spec | Any = option(
        None,
        help="A timm name, hf-hub:<name>, torchvision/<name>, hf/<name>, a class_path, or (for `fit`) auto. A name on "
        "the Hub may end in @<revision>. By default it is that of init_from, else hf/facebook/dinov2-small.",
        config_type=lambda: str | Spec | None,
    )
    classes: int | Sequence[str] | None = option(
        None,
        help="The names of the classes or targets, or how many there are. By default they come from the DataModule.",
        config_type=lambda: int | list[str] | None,
    )
    _: KW_ONLY
    task: str = option("auto", help="multiclass, multilabel or regression. auto is the data's task, else multiclass.")
    pretrained: bool | str | os.PathLike[str] = option(
        True,
        help="true downloads the weights, false starts from random ones, and a path loads that file.",
        is_path=True,
        config_type=lambda: bool | str,
    )
    init_from: str | os.PathLike[str] | None = option(
        None,
        help="An earlier run whose weights to start from. The head's rows are matched by class name.",
        is_path=True,
        config_type=lambda: str | None,
    )
    train_bn: bool = option(False, help="Train the weights and statistics of BatchNorm in frozen layers.")
    freeze: FreezeSettings = option(FreezeSettings(), help="Which parts of the backbone are trainable.")
    head: HeadSettings = option(HeadSettings(), help="The fully connected head.")
    cache: bool | Literal["auto"] = option(
        "auto",
        help="Keep decoded images and the frozen layers' outputs on disk, under $FINETUNE_CACHE. auto is true. With "
        "false, only pooled features are stored, in a temporary folder that lasts for the run.",
    )
    cache_limit: str | int = option("20GB", help="The cache's largest size. The least recently used files go first.")
    engine: Literal["auto", "fp32", "bf16", "int8"] = option(
        "auto",
        help="The arithmetic of the frozen pass. auto takes bf16 or int8 on a CPU where that is faster and accurate "
        "enough. fp32 also keeps training and prediction in fp32.",
        may_change_on_resume=True,
    )
    loss: Spec | Any = option(
        None,
        help="Any nn.Module that takes logits and labels. By default cross-entropy, its binary form, or squared error.",
        config_type=_loss_type,
    )
    label_smoothing: float = option(0.0, help="Label smoothing in the default loss, such as 0.1. Regression has none.")
    loss_weight: float = option(1.0, help="The weight of `loss` beside `distill` and `extra_losses`.")
    extra_losses: list[LossTerm] = option(
        [], help="More loss terms, such as [{name: focal, loss: {class_path: ...}, weight: 0.5}]."
    )
    distill: DistillSettings = option(DistillSettings(), help="Knowledge distillation from an earlier run.")
    metrics: Spec | Any = option(
        None,
        help="More torchmetrics by name, such as {f1: {class_path: torchmetrics.F1Score, init_args: {...}}}. They are "
        "logged as val_<name> and test_<name>.",
        may_change_on_resume=True,
        config_type=lambda: Spec | None,
    )
    optimizer: Spec | Any = option(
        None,
        help="Any torch or timm optimizer. The default is AdamW, so {lr: 1.0e-3} is enough.",
        may_change_on_resume=True,
        config_type=_optimizer_type,
    )
    scheduler: str | Spec | Any = option(
        "cosine",
        help="cosine, constant, or any torch scheduler.",
        may_change_on_resume=True,
        config_type=_scheduler_type,
    )
    scheduler_interval: Literal["auto", "epoch", "step"] = option(
        "auto",
        help="Whether a torch scheduler steps after each epoch or each step. auto is step for cyclic schedulers.",
        may_change_on_resume=True,
    )
    rates: RateSettings = option(
        RateSettings(), help="Warm-up, and how the learning rate varies over the network.", may_change_on_resume=True
    )
    lora: LoraSettings = option(LoraSettings(), help="Low-rank updates to frozen weights.")
    ema: float = option(
        0.0, help="The decay of an exponential moving average of the weights, such as 0.99. It is validated and saved."
    )
    compile: bool = option(
        False,
        help="Train the backbone through torch.compile. It pays on a GPU, in runs of more than a few minutes.",
        may_change_on_resume=True,
    )

    def __post_init__(self) -> None:
        convert_groups(self, "model")
        if self.cache in ("auto", "on", "off"):
            self.cache = self.cache != "off"
        if not isinstance(self.cache, bool):
            raise InputError(f"model.cache: expected auto, true or false, but got {self.cache!r}.")

    @property
    def unrestored(self) -> list[str]:
        """The training options that were Python objects or untrusted code, which a checkpoint could not bring back."""
        values = {
            "loss": self.loss,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "extra_losses": [term.loss for term in self.extra_losses],
        }
        return [name for name, value in values.items() if find_values(value, OBJECT_KEY)]

    def validate(self) -> None:
        """Refuse whatever can be told to be wrong before the backbone is loaded."""
        raise_problems(self._find_problems())
        head = self.head
        sets_hidden_layer_options = head.norm not in (None, "none") or head.activation != "relu"
        if sets_hidden_layer_options and not head.hidden and not head.class_path:
            message = "model.head.activation and norm have no effect, as they follow hidden layers and there are none."
            warn(message, once=True)

    def _find_problems(self) -> Iterator[str]:
        required = {
            "pretrained": self.pretrained,
            "freeze.trainable": self.freeze.trainable,
            "freeze.frozen": self.freeze.frozen,
            "freeze.stages": self.freeze.stages,
            "head.pooling": self.head.pooling,
        }
        if self.engine not in ("auto", "fp32", "bf16", "int8"):
            yield "model.engine must be auto, fp32, bf16 or int8."
        for key, value in required.items():
            if value is None:  # the parser lets null through for any type
                yield f"model.{key} has no value. Give one, or leave it out to get the default."
        class_count = len(self.classes) if isinstance(self.classes, Sized) else self.classes
        if isinstance(class_count, numbers.Integral) and int(class_count) > limits.CLASSES:
            yield f"model.classes: there are more than the limit of {limits.CLASSES:,} classes."
        yield from self._find_head_problems()
        yield from self._find_loss_problems()
        yield from self._find_optimization_problems()

    def _find_head_problems(self) -> Iterator[str]:
        head = self.head
        if head.solve is True and (head.hidden or head.class_path):
            yield "model.head.solve: a linear probe has no hidden layers and no class_path. Set it to auto."
        layer_options = ("hidden", "activation", "dropout", "norm")
        default_head = HeadSettings()
        sets_layers = any(getattr(head, name) != getattr(default_head, name) for name in layer_options)
        if head.class_path and sets_layers:
            yield "model.head: a class_path replaces hidden, activation, dropout and norm. Put them in its init_args."
        if head.init_args and not head.class_path:
            yield "model.head.init_args needs model.head.class_path."
        if any(width < 1 for width in head.hidden):
            yield "model.head.hidden: each width must be at least 1."
        else:
            yield from head.find_size_problems()
        if not 0 <= head.dropout < 1:
            yield "model.head.dropout must be at least 0 and below 1."

    def _find_loss_problems(self) -> Iterator[str]:
        if not 0 <= self.label_smoothing < 1:
            yield "model.label_smoothing must be at least 0 and below 1."
        if self.label_smoothing and self.loss is not None:
            yield "model.label_smoothing is for the default loss. With a model.loss of your own, set it to 0."
        if not self.distill.teacher and self.distill != DistillSettings():
            yield "model.distill needs a teacher: the folder of an earlier run."
        unlabelled = self.distill.unlabelled
        if unlabelled in ("", []) or (isinstance(unlabelled, list) and "" in unlabelled):
            yield "model.distill.unlabelled is empty. Give a folder of images, or leave it out."
        if self.distill.temperature <= 0:
            yield "model.distill.temperature must be above 0."

        names = ["labels", "distill"] + [term.name for term in self.extra_losses]
        has_repeats = len(set(names)) < len(names)
        if has_repeats or not all(name.isidentifier() for name in names):
            yield "model.extra_losses: each name must be a different word, and neither labels nor distill."
        weights = [self.loss_weight] + [term.weight for term in self.extra_losses]
        if self.distill.teacher:
            weights.append(self.distill.weight)
        if min(weights) < 0 or not any(weights):
            yield "The weights of the loss terms cannot be negative, or all 0."

    def _find_optimization_problems(self) -> Iterator[str]:
        rates = self.rates
        if not 0 <= rates.warmup <= 1:
            yield "model.rates.warmup is a share of training, from 0 to 1, such as 0.1."
        if not 0 < rates.layer_decay <= 1:
            yield "model.rates.layer_decay must be above 0 and at most 1."
        for multiple in (rates.backbone, *rates.multipliers.values()):
            if multiple != "auto" and float(multiple) <= 0:
                yield "model.rates: a multiple must be above 0. To freeze a layer, use model.freeze.frozen."
        if self.scheduler_interval not in ("auto", "epoch", "step"):
            yield "model.scheduler_interval must be auto, epoch or step."
        if not 0 <= self.ema < 1:
            yield "model.ema is a decay, at least 0 and below 1, such as 0.99."
        if self.lora.rank < 1 or self.lora.alpha <= 0:
            yield "model.lora: rank and alpha must be above 0."
        if not self.lora.targets and self.lora != LoraSettings():
            yield "model.lora needs targets: name prefixes, or all."


MODEL_OPTIONS = frozenset(field.name for field in fields(ModelConfig))
