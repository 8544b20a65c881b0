"""The head: pooled features in, logits out."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from finetune.config import instantiate
from finetune.config.model import HeadSettings
from finetune.errors import InputError, did_you_mean
from finetune.model.pooling import Tap
from finetune.tasks import MULTICLASS, REGRESSION, Task
from finetune.utils import distributed

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leakyrelu": nn.LeakyReLU,
    "prelu": nn.PReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_ROOT_FLOOR = 1e-4
_FEWEST_FOR_BATCH_STATISTICS = 8
_MOMENTUM = 0.1
# Features of this size suit the usual rates. At 1, thousands of them make each step of the head too large.
TRAINING_GAIN = 0.3


class Standardize(nn.Module):
    """Takes the square root of features that follow a ReLU, which evens out their skew, then gives each feature a mean
    of 0 and a deviation of `gain`.

    While the backbone learns, its features drift, and augmented small views shift them further.
    `uses_batch_statistics` then has training use each batch's own statistics, as BatchNorm does.
    Among several ranks, `portion` is this one's
    share of the whole batch, and that batch's size.
    """

    rooted: Tensor
    mean: Tensor
    variance: Tensor
    floor: Tensor  # added to the variance, so that a feature which hardly varied is not blown up when it does
    gain: Tensor

    def __init__(self, taps: list[Tap]) -> None:
        super().__init__()
        self.uses_batch_statistics = False
        self.portion: tuple[float, int] | None = None
        self.register_buffer("rooted", torch.cat([torch.full((tap.width,), tap.non_negative) for tap in taps]))
        for name, value in (("mean", 0.0), ("variance", 1.0), ("floor", 1e-5)):
            self.register_buffer(name, torch.full((len(self.rooted),), value))
        self.register_buffer("gain", torch.tensor(TRAINING_GAIN))

    def root(self, features: Tensor) -> Tensor:
        # x / sqrt(|x| + floor) is the root away from zero, and has a finite slope at zero.
        return torch.where(self.rooted, features * (features.abs() + _ROOT_FLOOR).rsqrt(), features)

    def forward(self, features: Tensor) -> Tensor:
        features, mean, variance = self.root(features.to(self.mean.dtype)), self.mean, self.variance
        share, count = self.portion or (1.0, features.shape[0])
        if self.training and self.uses_batch_statistics and count >= _FEWEST_FOR_BATCH_STATISTICS:
            total = distributed.all_reduce_sum if self.portion else torch.as_tensor
            mean = total(features.mean(dim=0) * share)
            variance = total((features - mean).square().mean(dim=0) * share) * (count / (count - 1))
            self.mean.lerp_(mean.detach(), _MOMENTUM)
            self.variance.lerp_(variance.detach(), _MOMENTUM)
        return (features - mean) * (variance + self.floor).rsqrt() * self.gain


class TargetScale(nn.Module):
    """The layers predict each target in units of its deviation, so that prices train as well as shares do."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, targets: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(targets))
        self.register_buffer("deviation", torch.ones(targets))

    def fit(self, labels: Tensor) -> None:
        deviation, mean = torch.std_mean(labels.double(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.deviation.copy_(torch.where(deviation > 0, deviation, 1))

    def forward(self, standard: Tensor) -> Tensor:
        return standard.float() * self.deviation + self.mean


class Head(nn.Module):
    """`taps` say how the backbone is pooled; `standardize` and `layers` turn the pooled vector into logits."""

    def __init__(
        self, settings: HeadSettings, taps: list[Tap], classes: int, standardized: bool, task: Task = MULTICLASS
    ) -> None:
        super().__init__()
        self.taps, self.task, self.out_features = taps, task, classes
        self.in_features = sum(tap.width for tap in taps)
        self.standardize = Standardize(taps) if standardized else None
        make = _own_layers if settings.class_path else _layers
        self.layers = make(settings, self.in_features, classes)
        self.scale = TargetScale(classes) if task is REGRESSION else None

    def in_standard_units(self, values: Tensor) -> Tensor:
        """Outputs or labels as a loss takes them. Only those of a regression change."""
        if self.scale is None:
            return values
        return (values - self.scale.mean.to(values.device)) / self.scale.deviation.to(values.device)

    @property
    def last_linear(self) -> nn.Linear | None:
        return next((each for each in reversed(list(self.layers.modules())) if isinstance(each, nn.Linear)), None)

    def forward(self, features: Tensor) -> Tensor:
        if features.ndim > 2:  # straight from a backbone that does not pool
            features = self.taps[-1].pool(features)
        if features.shape[1] != self.in_features:
            raise ValueError(
                f"This head takes {self.in_features} features from {len(self.taps)} depths, not {features.shape[1]}. "
                "Get them with `model.features(images)`, or build it with head={'features': 'last'}."
            )
        # The probe's weights cancel each other to several digits, which half precision does not have.
        with _without_autocast(features.device):
            features = features.to(next(self.parameters(), features).dtype)
            logits: Tensor = self.layers(features if self.standardize is None else self.standardize(features))
        return logits if self.scale is None else self.scale(logits)


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.compiler.is_exporting() or not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def _layers(settings: HeadSettings, width: int, classes: int) -> nn.Module:
    activation = _activation(settings.activation)
    norm = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}.get(settings.norm or "none")
    # Named, so that a layer keeps its name in saved weights when dropout or a norm is added around it.
    layers: dict[str, nn.Module | None] = {}
    for at, out in enumerate(settings.hidden):
        layers[f"dropout{at}"] = nn.Dropout(settings.dropout) if settings.dropout else None
        layers[f"hidden{at}"] = nn.Linear(width, out)
        layers[f"norm{at}"] = norm(out) if norm else None
        layers[f"activation{at}"] = activation() if activation else None
        width = out
    layers["dropout"] = nn.Dropout(settings.dropout) if settings.dropout else None
    layers["output"] = nn.Linear(width, classes)
    return nn.Sequential(OrderedDict((name, layer) for name, layer in layers.items() if layer is not None))


def _activation(name: str | None) -> Callable[[], nn.Module] | None:
    simple = (name or "none").removeprefix("torch.").removeprefix("nn.").lower().replace("_", "")
    if simple not in ("none", *_ACTIVATIONS):
        raise InputError(
            f"model.head.activation: {name!r} is not known. {did_you_mean(simple, _ACTIVATIONS)}\n"
            f"Choose from none, {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS.get(simple)


def _own_layers(settings: HeadSettings, width: int, classes: int) -> nn.Module:
    spec = instantiate.to_spec({"class_path": settings.class_path, "init_args": settings.init_args}, "model.head")
    names = instantiate.arguments_of(instantiate.import_class(spec["class_path"], "model.head"))
    spec["init_args"] = dict(zip(names, (width, classes), strict=False)) | spec["init_args"]
    layers: nn.Module = instantiate.instantiate(spec, "model.head")
    try:
        with torch.no_grad():
            shape = tuple(layers.eval()(torch.zeros(2, width)).shape)
    except Exception as error:
        shape = (type(error).__name__,)
    if shape != (2, classes):
        raise InputError(
            f"model.head: {settings.class_path} must turn {width} features into {classes} logits.\n"
            "It is built as Head(in_features, out_features, **init_args)."
        )
    return layers.train()
