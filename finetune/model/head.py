"""The head, which turns pooled features into logits or a regression's values."""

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
from finetune.tasks import MULTICLASS, Task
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
_NORMS: dict[str | None, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm1d,
    "layer": nn.LayerNorm,
}
_ROOT_EPSILON = 1e-4
MIN_BATCH_FOR_STATISTICS = 8
_MOMENTUM = 0.1
# Features with this standard deviation suit the usual learning rates. At 1, thousands of features together make each
# step of the head too large.
TRAINING_GAIN = 0.3


class Standardize(nn.Module):
    """Gives each feature a mean of 0 and a standard deviation of `gain`.

    Features that follow a ReLU are replaced by their square root first, which reduces their skew.

    Attributes:
        uses_batch_statistics: In training mode, use each batch's own statistics, as BatchNorm does. This is for
            fine-tuning, where the features drift and small augmented views shift them further.
        batch_share: In distributed training, this rank's fraction of the global batch, and the size of that batch.
        rooted: A mask of the features whose square root is taken.
        floor: Added to the variance, so that a feature which hardly varied is not blown up when it does.
    """

    rooted: Tensor
    mean: Tensor
    variance: Tensor
    floor: Tensor
    gain: Tensor

    def __init__(self, taps: list[Tap]) -> None:
        super().__init__()
        self.uses_batch_statistics = False
        self.batch_share: tuple[float, int] | None = None
        rooted = torch.cat([torch.full((tap.width,), tap.non_negative) for tap in taps])
        width = len(rooted)
        self.register_buffer("rooted", rooted)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))
        self.register_buffer("floor", torch.full((width,), 1e-5))
        self.register_buffer("gain", torch.tensor(TRAINING_GAIN))
        # A branch on the mask itself would wait for the device, and could not be exported.
        self._has_rooted = any(tap.non_negative for tap in taps)
        self.register_load_state_dict_post_hook(Standardize._follow_loaded_mask)

    def _follow_loaded_mask(self, _incompatible_keys: object) -> None:
        """The mask of an inherited head can differ from what the taps say."""
        self._has_rooted = bool(self.rooted.any())

    def root(self, features: Tensor) -> Tensor:
        """Take the square root of the features that follow a ReLU."""
        if not self._has_rooted:
            return features
        # x / sqrt(|x| + epsilon) is the square root away from zero, and has a finite slope at zero.
        roots = features * (features.abs() + _ROOT_EPSILON).rsqrt()
        return torch.where(self.rooted, roots, features)

    def recenter(self, features: Tensor) -> None:
        """Replace the running mean by that of these features."""
        self.mean.copy_(self.root(features.to(self.mean)).mean(dim=0))

    def forward(self, features: Tensor) -> Tensor:
        features = self.root(features.to(self.mean.dtype))
        mean = self.mean
        variance = self.variance
        fraction, batch_size = self.batch_share or (1.0, features.shape[0])
        if self.training and self.uses_batch_statistics and batch_size >= MIN_BATCH_FOR_STATISTICS:
            mean = self._average_over_batch(features, fraction)
            variance = self._average_over_batch((features - mean).square(), fraction)
            variance = variance * (batch_size / (batch_size - 1))  # Bessel's correction
            self.mean.lerp_(mean.detach(), _MOMENTUM)
            self.variance.lerp_(variance.detach(), _MOMENTUM)
        return (features - mean) * (variance + self.floor).rsqrt() * self.gain

    def _average_over_batch(self, values: Tensor, fraction: float) -> Tensor:
        """Return the mean over the global batch, of which this rank holds `fraction`."""
        contribution = values.mean(dim=0) * fraction
        if self.batch_share:
            return distributed.all_reduce_sum(contribution)
        return contribution


class TargetScale(nn.Module):
    """Turns standardised predictions back into the targets' units, so that targets of any size train equally well."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, target_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(target_count))
        self.register_buffer("deviation", torch.ones(target_count))

    def fit(self, labels: Tensor) -> None:
        """Measure each target's mean and standard deviation."""
        deviation, mean = torch.std_mean(labels.double(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.deviation.copy_(torch.where(deviation > 0, deviation, 1))

    def forward(self, standardized: Tensor) -> Tensor:
        return standardized.float() * self.deviation + self.mean


class Head(nn.Module):
    """Maps pooled features to outputs, through `standardize` (optional), `layers` and `scale` (for regression).

    `taps` says which outputs of the backbone are pooled into the features, and how.
    """

    def __init__(
        self,
        settings: HeadSettings,
        taps: list[Tap],
        classes: int,
        standardized: bool,
        task: Task = MULTICLASS,
    ) -> None:
        super().__init__()
        self.taps = taps
        self.task = task
        self.in_features = sum(tap.width for tap in taps)
        self.out_features = classes
        self.standardize = Standardize(taps) if standardized else None
        if settings.class_path:
            self.layers = _build_custom_layers(settings, self.in_features, classes)
        else:
            self.layers = _build_mlp(settings, self.in_features, classes)
        self.scale = TargetScale(classes) if task.standardizes_targets else None

    def in_standard_units(self, values: Tensor) -> Tensor:
        """Standardise a regression's outputs or targets for the loss. Those of other tasks are returned as they are."""
        if self.scale is None:
            return values
        mean = self.scale.mean.to(values.device)
        deviation = self.scale.deviation.to(values.device)
        return (values - mean) / deviation

    @property
    def is_linear(self) -> bool:
        """Whether `layers` is one linear layer with a bias, apart from dropout, as a linear probe needs."""
        leaves = [module for module in self.layers.modules() if not any(module.children())]
        computing = [module for module in leaves if not isinstance(module, nn.Dropout | nn.Identity)]
        return len(computing) == 1 and type(computing[0]) is nn.Linear and computing[0].bias is not None

    @property
    def last_linear(self) -> nn.Linear | None:
        """The last linear layer, which a custom head may lack."""
        for module in reversed(list(self.layers.modules())):
            if isinstance(module, nn.Linear):
                return module
        return None

    def forward(self, features: Tensor) -> Tensor:
        if features.ndim > 2:  # straight from a backbone that does not pool
            features = self.taps[-1].pool(features)
        if features.shape[1] != self.in_features:
            raise ValueError(
                f"This head takes {self.in_features} features from {len(self.taps)} depths, not {features.shape[1]}. "
                "Get them with `model.features(images)`, or build it with head={'features': 'last'}."
            )
        # A linear probe's weights cancel each other to several digits, which half precision does not have.
        with _disable_autocast(features.device):
            dtype = next(self.parameters(), features).dtype
            features = features.to(dtype)
            if self.standardize is not None:
                features = self.standardize(features)
            outputs: Tensor = self.layers(features)
        if self.scale is not None:
            outputs = self.scale(outputs)
        return outputs


def _disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.compiler.is_exporting() or not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def _build_mlp(settings: HeadSettings, in_features: int, out_features: int) -> nn.Module:
    """Build the hidden layers that the settings ask for, if any, and the output layer."""
    activation = _find_activation(settings.activation)
    norm = _NORMS.get(settings.norm)
    # The layers are named, so that each keeps its key in saved weights when dropout or a norm is added around it.
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    width = in_features
    for index, hidden_width in enumerate(settings.hidden):
        if settings.dropout:
            layers[f"dropout{index}"] = nn.Dropout(settings.dropout)
        layers[f"hidden{index}"] = nn.Linear(width, hidden_width)
        if norm:
            layers[f"norm{index}"] = norm(hidden_width)
        if activation:
            layers[f"activation{index}"] = activation()
        width = hidden_width
    if settings.dropout:
        layers["dropout"] = nn.Dropout(settings.dropout)
    layers["output"] = nn.Linear(width, out_features)
    return nn.Sequential(layers)


def _find_activation(name: str | None) -> Callable[[], nn.Module] | None:
    """Look up an activation, however it is spelt: `leaky_relu`, `LeakyReLU` or `torch.nn.LeakyReLU`."""
    if not name:
        return None
    key = name.removeprefix("torch.").removeprefix("nn.")
    key = key.lower().replace("_", "")
    if key == "none":
        return None
    if key not in _ACTIVATIONS:
        raise InputError(
            f"model.head.activation: {name!r} is not known. {did_you_mean(key, _ACTIVATIONS)}\n"
            f"Choose from none, {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[key]


def _build_custom_layers(settings: HeadSettings, in_features: int, out_features: int) -> nn.Module:
    """Build the user's own head, with the two widths as its first arguments, and check its output's shape."""
    key = "model.head"
    spec = instantiate.to_spec({"class_path": settings.class_path, "init_args": settings.init_args}, key)
    head_class = instantiate.import_class(spec["class_path"], key)
    argument_names = instantiate.arguments_of(head_class)
    widths = dict(zip(argument_names, (in_features, out_features), strict=False))
    spec["init_args"] = widths | spec["init_args"]
    layers: nn.Module = instantiate.instantiate(spec, key)
    if not _maps_widths(layers, in_features, out_features):
        raise InputError(
            f"model.head: {settings.class_path} must turn {in_features} features into {out_features} logits.\n"
            "It is built as Head(in_features, out_features, **init_args)."
        )
    return layers.train()


def _maps_widths(layers: nn.Module, in_features: int, out_features: int) -> bool:
    """Return whether a trial batch of `in_features` comes out with `out_features`."""
    try:
        with torch.no_grad():
            outputs = layers.eval()(torch.zeros(2, in_features))
        return tuple(outputs.shape) == (2, out_features)
    except Exception:  # the user's code may raise anything
        return False
