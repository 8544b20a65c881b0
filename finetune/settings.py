"""Groups of settings. Their docstrings are the `--help`, and each also comes as a plain dict."""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, TypeVar

from jsonargparse import ArgumentError, ArgumentParser

from finetune.errors import InputError, did_you_mean

Group = TypeVar("Group")

# Stands in a checkpoint or a config for a Python object, which neither can hold.
OBJECT_KEY = "python_object"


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


@dataclass
class SizeStep:
    """One step of a growing image size.

    Args:
        epoch: Its first epoch, counted from 0; a fraction such as 0.5 is a share of all epochs.
        scale: The training images' side, as a multiple of `data.image_size`.
        batch_size: The batch size during this step, if not `data.batch_size`.
    """

    epoch: int | float
    scale: float = 1.0
    batch_size: int | None = None


@dataclass
class TableSettings:
    """How to read a table. A column is its name, or its number counted from 0. What is left out is found if it can be.

    Args:
        images: The folder that the paths or ids start from.
        path: The column of paths or ids.
        label: The column of labels; or a list of 0/1 columns, or of regression targets.
        group: A column, such as the patient, whose rows must stay on one side of a split.
        split: A column that says train, val or test; or false to ignore one.
        delimiter: What separates several labels in one cell.
    """

    images: str | None = None
    path: int | str | None = None
    label: int | list[int | str] | str | None = None
    group: int | str | None = None
    split: Literal[False] | int | str | None = None
    delimiter: str | None = None


def as_group(kind: type[Group], value: Group | Mapping[str, Any] | None, key: str) -> Group:
    """A group of settings from its dataclass or a dict, checked as the command line checks it."""
    given = {} if value is None else plain(value)
    if not isinstance(given, dict):
        raise InputError(f"{key}: expected a dict or a {kind.__name__}, but got {value!r}.")
    known = [each.name for each in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in given:
        if name not in known:
            raise InputError(f"{key}.{name} is not a setting. {did_you_mean(name, known)}Known: {', '.join(known)}.")
    if not given and kind not in (Stage, LossTerm, SizeStep):
        return kind()
    # Plug-ins pass through untouched: the parser would build them, and cannot copy a Python object.
    source = value if isinstance(value, Mapping) else vars(value)
    untouched = {name: source[name] for name in ("loss", "init_args") if name in given}
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, "group")
    try:
        parsed = parser.parse_object({"group": given | {name: {} for name in untouched}})
    except ArgumentError as error:
        raise InputError(parser_complaint(error).replace("group.", f"{key}.")) from error
    return dataclasses.replace(parser.instantiate(parsed).group, **untouched)


def add_trust_option(parser: ArgumentParser) -> None:
    parser.add_argument("--trust_code", action="store_true", help="Import a custom backbone or head that it names.")


def parser_complaint(error: Exception) -> str:
    """The parser's message as `key: what is wrong`, without the lists of types that bury its point."""
    text = re.sub(r"<class '(\w+)'>", r"\1", str(error)).replace("typing.Literal", "choice of ")
    lines = (line.strip(" -") for line in text.splitlines())
    noise = ("Does not validate", "Subtypes:", "Errors:", "Given value type", "Expected a NoneType", "Problem with")
    kept = list(dict.fromkeys(line[:240] for line in lines if line and not line.startswith(noise)))
    return re.sub(r'^Parser key "(.*?)":\s*', r"\1: ", "\n".join(kept[:6]))


def plain(value: Any) -> Any:
    """A setting as the plain values that YAML, JSON and `torch.load(weights_only=True)` all accept."""
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's scalars and arrays, and tensors
        return plain(value.tolist())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(name): plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    return {OBJECT_KEY: f"{type(value).__module__}.{type(value).__qualname__}"}


def holds(value: Any, key: str) -> list[Any]:
    """What stands under `key` at any depth of a plain value."""
    if isinstance(value, dict):
        here = [value[key]] if value.get(key) else []
        return here + holds(list(value.values()), key)
    return [found for each in value for found in holds(each, key)] if isinstance(value, list) else []
