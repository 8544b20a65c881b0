"""The limits on configs, and that any config text gives a result or an InputError."""

from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kit import OwnBackbone

from finetune import InputError, TransferLearningModel, limits, run_folder
from finetune.config.model import ModelConfig
from finetune.config.options import walk_options
from finetune.config.run import RunConfig
from finetune.config.serialize import from_yaml, to_yaml
from finetune.runs.arguments import Arguments
from finetune.runs.parser import FinetuneCLI


def chain_of_aliases(template, length):
    """Each anchor's value is `template`, with an alias of the one before in place of every @."""
    entries = ["a0: &a0 {key: value}"]
    for index in range(1, length):
        entries.append(f"a{index}: &a{index} " + template.replace("@", f"*a{index - 1}"))
    return "{" + ", ".join(entries) + "}"


TOO_MANY = f"limit of {limits.YAML_VALUES:,} values"
TOO_DEEP = f"limit of {limits.NESTING} levels"
PAST_A_LIMIT = {
    "aliases": (chain_of_aliases("[@, @, @, @]", 30), TOO_MANY),
    "merges": (chain_of_aliases("{<<: [@, @, @, @]}", 30), TOO_MANY),
    "long_text": ("{a: &a " + "x" * 100_000 + ", b: [" + "*a, " * 10_000 + "]}", TOO_MANY),
    "brackets": ("{a: " + "[" * 100_000 + "]" * 100_000 + "}", TOO_DEEP),
    "deep_aliases": (chain_of_aliases("[[[[@]]]]", 30), TOO_DEEP),
    "recursive": ("{a: &a [*a]}", TOO_DEEP),
    "dotted": ("{" + "a." * 200 + "a: 1}", TOO_DEEP),
}


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
@pytest.mark.parametrize("flag", ["--config", "--model", "--model.head.init_args"])
def test_a_flag_past_a_limit_is_refused_briefly(kind, flag):
    text, limit = PAST_A_LIMIT[kind]
    with pytest.raises(InputError, match=f"{flag}: .*{limit}") as caught:
        Arguments.read([flag, text])
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_a_file_or_a_stored_config_past_a_limit_is_refused(kind):
    text, limit = PAST_A_LIMIT[kind]
    Path("config.yaml").write_text(text)
    with pytest.raises(InputError, match=f"config.yaml.*{limit}"):
        Arguments.read(["--config=config.yaml"])
    with pytest.raises(InputError, match=limit):
        run_folder.read_config(Path())


def test_aliases_merges_and_nesting_up_to_the_limit_are_read():
    assert from_yaml("a: &a {x: 1, y: 010}\nb: {<<: *a, x: 2}")["b"] == {"x": 2, "y": "010"}
    deepest = "[" * limits.NESTING + "]" * limits.NESTING
    assert str(from_yaml(deepest)) == deepest


@pytest.mark.parametrize("classes", [10**12, range(limits.CLASSES + 1)])
def test_too_many_classes_are_refused(classes):
    with pytest.raises(InputError, match=f"model.classes.*limit of {limits.CLASSES:,}"):
        TransferLearningModel(OwnBackbone(), classes)


@pytest.mark.parametrize(
    ("hidden", "limit"), [([limits.HEAD_WIDTH + 1], limits.HEAD_WIDTH), ([50_000] * 2, limits.HEAD_PARAMETERS)]
)
def test_a_head_that_is_too_large_is_refused_before_the_backbone_is_loaded(hidden, limit):
    with pytest.raises(InputError, match=f"model.head.*limit .. {limit:,}"):
        ModelConfig(head={"hidden": hidden}).validate()


def test_the_heads_parameters_include_its_output_layer():
    with pytest.raises(InputError, match=f"limit is {limits.HEAD_PARAMETERS:,}"):
        TransferLearningModel(OwnBackbone(), 50_000, head={"hidden": [50_000]})


KEYS = [declared.key for declared in walk_options(RunConfig)]
KEYS += ["trainer.max_epochs", "trainer.callbacks", "trainer.logger", "trainer.devices", "config", "print_config"]
KEYS += ["model.class_path", "model.init_args", "data.class_path", "model.optimizer.lr", "model.head.hidden+"]
INNER_KEYS = ["class_path", "init_args", "dict_kwargs", "epoch", "name", "loss", "head", "hidden", "train", "lr"]
INNER_KEYS += ["<<", "1", "null", "true", "[a]", "''", ".", "a.b", "a b", "__class__", "items"]
SCALARS = ["", "0", "1", "-1", "0.5", "010", "1:30", "1e999", ".nan", "0x_", "._", "9" * 400, "9" * 5000, "true"]
SCALARS += ["null", "auto", "all", "a", "''", "'1: '", '"\\0"', '"\\ud800"', "=", "~a", "2024-13-01", "&a [1]", "*a"]
SCALARS += ["!!int a", "!!bool a", "!!binary YQ==", "!!set {a}", "!!timestamp 2024-01-01", "!!pairs [a: 1]", "!a b"]
SCALARS += ["torch.nn.MSELoss", "torch.optim.SGD", "torch.nn", "finetune.TransferLearningModel", "x" * 300]


def as_mapping(entries):
    return "{" + ", ".join(f"{key}: {value}" for key, value in entries.items()) + "}"


VALUES = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(st.sampled_from(INNER_KEYS), inner, max_size=3).map(as_mapping)
    ),
    max_leaves=4,
)
CONFIGS = st.dictionaries(st.sampled_from(KEYS + INNER_KEYS), VALUES, min_size=1, max_size=2).map(as_mapping)
PIECES = [*"[]{}:,-?&*!|>#'\"%\n\t \0\ufeff\x85é", ": ", "- ", "---\n", "model", *SCALARS]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text()


def parse(text):
    config = FinetuneCLI("fit", Arguments.read([f"--config={text}\n"])).run_config
    config.model.validate()
    config.data.validate()


@given(TEXTS | CONFIGS)
@example("{1: }")
def test_any_text_is_read_or_is_a_yaml_error(text):
    with suppress(yaml.YAMLError):
        from_yaml(text)


@given(TEXTS)
@example("0x_")
def test_any_text_survives_being_stored(text):
    assert from_yaml(to_yaml({"name": text})) == {"name": text}


@settings(max_examples=10)
@given(CONFIGS | TEXTS)
def test_any_config_gives_settings_or_an_input_error(text):
    with suppress(InputError):
        parse(text)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("model: {ema: }", "model.ema has no value"),
        ("data: {image_size: }", "data.image_size has no value"),
        ("model: {freeze: {trainable: }}", "model.freeze.trainable has no value"),
        ("seed_everything: -1", "from 0 to 4294967295"),
        ("data: [1]", "data: expected names with their values"),
        ("model: {ema: " + "9" * 400 + "}", "too large"),
        ("trust_code: !!timestamp 2024-01-01", "not a number, text, list or mapping"),
        ("config: itself.yaml", "includes itself"),
    ],
    ids=lambda value: value[:20],
)
def test_a_value_that_the_parser_lets_through_is_refused(text, complaint):
    Path("itself.yaml").write_text(text)
    with pytest.raises(InputError, match=complaint):
        parse(text)
