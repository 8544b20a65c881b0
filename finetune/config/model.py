"""The options of the `model` section."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Stage:
    """More of the backbone to unfreeze later.

    Args:
        epoch: The first epoch, counted from 0, in which it trains.
        trainable: Name prefixes that join in, or "all".
        last_blocks: How many of the last blocks train from then on; a fraction is a share of the blocks.
    """

    epoch: int
    trainable: Literal["all"] | list[str] = field(default_factory=list)
    last_blocks: int | float = 0


@dataclass
class FreezeSettings:
    """What learns in the backbone. By default nothing does.

    Args:
        trainable: Name prefixes that learn, such as [layer4], or "all". `finetune layers` lists the names.
        frozen: Exceptions, such as [layer4.0]. The longest matching prefix wins.
        last_blocks: How many of the last blocks learn; a fraction such as 0.5 is a share of the blocks.
        stages: More to unfreeze later, such as [{epoch: 5, trainable: [layer3]}].
        bn_stats: Keep BatchNorm's statistics as they are, in layers that learn too.
    """

    trainable: Literal["all"] | list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    last_blocks: int | float = 0
    stages: list[Stage] = field(default_factory=list)
    bn_stats: bool = False


@dataclass
class HeadSettings:
    """The fully connected head.

    Args:
        hidden: Widths of the hidden layers, such as [256, 32].
        activation: After each hidden layer: relu, gelu, silu, tanh and others by torch's names; or none.
        dropout: Dropout before each linear layer.
        norm: Normalisation after each hidden layer: batch, layer or none.
        pooling: How a feature map or a token sequence becomes a vector. auto is the backbone's own way for its
            output; elsewhere avg, together with the class token where there is one.
        features: last is the backbone's output; all is pooled features from every depth. auto is all for a
            head that is solved, and for hidden layers on a frozen backbone; else last.
        solve: Fit the head in closed form before the first epoch. auto does so when it has no hidden layers.
        class_path: Your own head, built as `Head(in_features, out_features, **init_args)`.
        init_args: Its other arguments.
    """

    hidden: list[int] = field(default_factory=list)
    activation: str | None = "relu"
    dropout: float = 0.0
    norm: Literal["batch", "layer", "none"] | None = None
    pooling: Literal["auto", "avg", "max", "avgmax", "token"] = "auto"
    features: Literal["auto", "last", "all"] = "auto"
    solve: bool | Literal["auto"] = "auto"
    class_path: str | None = None
    init_args: dict[str, Any] = field(default_factory=dict)


@dataclass
class RateSettings:
    """How the optimizer's rate is spread over the network and the first epochs.

    Args:
        backbone: The backbone's rate as a multiple of the optimizer's. auto takes it from the size of the
            backbone's weights, so that one recipe suits any backbone.
        layer_decay: Each block learns at this multiple of the rate of the block after it.
        multipliers: Further multiples by name prefix, such as {layer4: 2.0}. The longest matching prefix wins.
        warmup: The share of training over which the rates rise from zero, such as 0.1.
    """

    backbone: float | Literal["auto"] = 1.0
    layer_decay: float = 1.0
    multipliers: dict[str, float] = field(default_factory=dict)
    warmup: float = 0.0


@dataclass
class LoraSettings:
    """Low-rank updates to frozen weights, merged into the saved model.

    Args:
        targets: Name prefixes whose linear and convolution weights get an update, or "all".
        rank: The rank of each update.
        alpha: Updates are scaled by alpha / rank.
    """

    targets: Literal["all"] | list[str] = field(default_factory=list)
    rank: int = 8
    alpha: float = 16.0


@dataclass
class DistillSettings:
    """Learning from the predictions of an earlier run.

    Args:
        teacher: The earlier run's folder.
        weight: The weight of this term in the loss.
        temperature: Softens both models' probabilities.
        trust_code: Import the custom backbone or head that the teacher names.
    """

    teacher: str | None = None
    weight: float = 1.0
    temperature: float = 2.0
    trust_code: bool = False


@dataclass
class LossTerm:
    """One more term of the loss, logged as `train_loss_<name>`.

    Args:
        name: What to log it as.
        loss: A class_path, or an nn.Module, that is called with the logits and the labels.
        weight: Its weight in the sum.
    """

    name: str
    loss: Any
    weight: float = 1.0
