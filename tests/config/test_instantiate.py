"""Building objects from specs, and converting plain arguments to the types that a signature names."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torchvision.transforms import InterpolationMode

from finetune.config import instantiate as instantiate_module
from finetune.config.instantiate import convert_arguments, import_class, instantiate, is_spec, path_of, to_spec
from finetune.errors import InputError

KEY = "model.part"


class Mode(Enum):
    FAST = 1
    EXACT = 2


@dataclass
class Window:
    width: int
    height: int = 2


class Base(pl.LightningModule):
    def __init__(self, folder: Path | None = None, **kwargs):
        raise AssertionError("converting arguments must not call the class")


class Subclass(Base):
    def __init__(
        self,
        size: tuple[int, int] = (1, 1),
        mode: Mode = Mode.FAST,
        activation: nn.Module | None = None,
        pair: tuple[nn.Module, nn.Module] | None = None,
        window: Window | None = None,
        options: dict[str, Any] | None = None,
        stages: list[dict[str, Any]] | None = None,
        **kwargs,
    ):
        super().__init__(**kwargs)


def spec(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


def build(class_path, **init_args):
    return instantiate(spec(class_path, **init_args), KEY)


def convert(name, value):
    return convert_arguments(Subclass, {name: value}, KEY)[name]


def collect(**kwargs):
    return kwargs


@pytest.mark.parametrize(
    "value",
    [
        {"class_path": "a.B", "init_args": {"x": 1}},
        {"class_path": "a.B", "dict_kwargs": {"x": 1}},
        {"class_path": "a.B", "init_args.x": 1},
        {"x": 1},
    ],
)
def test_every_way_of_writing_a_spec_gives_the_same_one(value):
    assert to_spec(value, KEY, default_class="a.B") == spec("a.B", x=1)


def test_a_path_or_a_class_is_a_spec_but_an_instance_is_not():
    assert to_spec("a.B", KEY) == spec("a.B")
    assert is_spec(nn.ReLU)
    assert not is_spec(nn.ReLU())
    assert path_of(nn.ReLU) == "torch.nn.modules.activation.ReLU"


def test_a_spec_without_a_class_is_an_error():
    with pytest.raises(InputError, match=f"{KEY}: say which class"):
        to_spec({"x": 1}, KEY)


@pytest.mark.parametrize("class_path", ["torch.nn.Linear", "torch.nn:Linear", nn.Linear])
def test_a_class_is_found_by_its_path_or_given_as_an_object(class_path):
    assert import_class(class_path, KEY) is nn.Linear


def test_a_function_can_be_the_class_path():
    assert build("textwrap.indent", text="a", prefix="> ") == "> a"


def test_a_local_untyped_class_gets_its_arguments_unchanged():
    class Local:
        def __init__(self, name, sizes):
            self.name = name
            self.sizes = sizes

    built = build(Local, name="007", sizes=[1, 2])
    assert built.name == "007"
    assert built.sizes == [1, 2]


def test_leading_arguments_come_first_and_a_list_becomes_a_tuple():
    parameter = nn.Parameter(torch.zeros(1))
    optimizer = instantiate(spec("torch.optim.AdamW", betas=[0.8, 0.9]), KEY, [parameter])
    assert optimizer.param_groups[0]["params"][0] is parameter
    assert optimizer.defaults["betas"] == (0.8, 0.9)


def test_the_default_optimizer_needs_no_parser(monkeypatch):
    monkeypatch.setattr(instantiate_module, "ArgumentParser", None)
    optimizer = instantiate(spec("torch.optim.AdamW", lr=0.1, fused=True), KEY, [nn.Parameter(torch.zeros(1))])
    assert optimizer.defaults["lr"] == 0.1


def test_a_list_becomes_a_float_tensor():
    loss = build(nn.CrossEntropyLoss, weight=[1, 2])
    torch.testing.assert_close(loss.weight, torch.tensor([1.0, 2.0]))


@pytest.mark.parametrize("value", [[3, 4], "auto", {"depth": 3}])
@pytest.mark.parametrize("annotation", [int, Window, nn.Module, "Nowhere", list["Nowhere"]])  # noqa: F821
def test_a_value_that_does_not_fit_its_annotation_is_left_to_the_class(annotation, value):
    def narrow(size: annotation):
        return size

    assert build(narrow, size=value) == value


def test_kwargs_take_any_name_and_keep_strings_and_objects():
    module = nn.ReLU()
    built = build(collect, cache="off", module=module, modules=[module])
    assert built["cache"] == "off"
    assert built["module"] is module
    assert built["modules"][0] is module


def test_numpy_scalars_become_python_numbers_also_when_nested():
    built = build(collect, count=np.int64(2), inner=spec(collect, rate=np.float64(0.5)))
    assert type(built["count"]) is int
    assert type(built["inner"]["rate"]) is float


@pytest.mark.parametrize("wrapper", ["torchvision.transforms.v2.RandomApply", "torchvision.transforms.Compose"])
def test_nested_torchvision_transforms_are_built_with_their_enums(wrapper):
    rotation = spec("torchvision.transforms.v2.RandomRotation", degrees=10, interpolation="BILINEAR")
    identity = nn.Identity()
    built = build(wrapper, transforms=[rotation, identity])
    assert built.transforms[0].interpolation is InterpolationMode.BILINEAR
    assert built.transforms[1] is identity


@pytest.mark.parametrize(
    ("bad_spec", "message"),
    [
        (spec("torch.nn.Lineer"), "model.part: cannot import 'torch.nn.Lineer'"),
        (spec("torch.nn.Lineer"), "Did you mean 'Linear'"),
        (spec("torch.nn.Dropout", inplase=True), "Dropout takes no argument 'inplase'. Did you mean 'inplace'?"),
        (spec("torch.nn.Dropout", p=2), "model.part: cannot build torch.nn.Dropout: dropout probability"),
        (spec("torch.nn.Linear"), "model.part: cannot build torch.nn.Linear"),
        (spec(collect, inner=spec("nowhere.Net")), "model.part.inner: cannot import 'nowhere.Net'"),
    ],
)
def test_an_error_is_short_and_names_the_setting(bad_spec, message):
    with pytest.raises(InputError) as caught:
        instantiate(bad_spec, KEY)
    assert message in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 2


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("size", [3, 4], (3, 4)),
        ("mode", "EXACT", Mode.EXACT),
        ("window", {"width": 5}, Window(5, 2)),
        ("window", None, None),
        ("folder", "a/b", Path("a/b")),  # a parameter of the base class
        ("options", {"name": "1", "part": spec("a.B")}, {"name": "1", "part": spec("a.B")}),
        ("stages", [{"cache": "off"}], [{"cache": "off"}]),
        ("unknown", [1, "2"], [1, "2"]),
        ("unknown", spec("torch.nn.ReLU"), spec("torch.nn.ReLU")),  # the class was given this dict, not a module
    ],
)
def test_stored_arguments_are_converted_by_their_annotations(name, stored, expected):
    assert convert(name, stored) == expected


def test_stored_specs_become_objects_where_the_annotation_asks_for_one():
    activation = convert("activation", spec("torch.nn.LeakyReLU", negative_slope=0.5))
    assert activation.negative_slope == 0.5
    pair = convert("pair", [spec("torch.nn.ReLU"), spec("torch.nn.GELU")])
    assert isinstance(pair, tuple)
    assert isinstance(pair[1], nn.GELU)


def test_string_annotations_are_evaluated_one_by_one():
    class Postponed:
        def __init__(self, folder: "Path | None", other: "OnlyForTypeCheckers"):  # noqa: F821
            pass

    converted = convert_arguments(Postponed, {"folder": "a", "other": "b"}, KEY)
    assert converted["folder"] == Path("a")
    assert converted["other"] == "b"


def test_converting_leaves_the_given_arguments_unchanged():
    arguments = {"size": [3, 4], "pair": [spec("torch.nn.ReLU"), spec("torch.nn.GELU")], "window": {"width": 5}}
    before = repr(arguments)
    convert_arguments(Subclass, arguments, KEY)
    assert repr(arguments) == before
