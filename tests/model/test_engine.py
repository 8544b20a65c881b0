"""The fast engines. These tests are also the contract of the private kernels that `cpu_arithmetic.py` calls."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from kit import ending, make_photos, own_loader, tiny_model
from kit import trainer as make_trainer
from torch import nn
from torch.nn import functional

import finetune
from finetune.cache import engine_choice
from finetune.cache.frozen_pass import FrozenPart
from finetune.inference import fast_pass
from finetune.model import cpu_arithmetic, engine
from finetune.model.converted_linears import ConvertedLinears, convert_linears
from finetune.model.cpu_arithmetic import Bf16Linear, Instructions, Int8Linear
from finetune.model.pooling import Tap
from finetune.runs import trainer
from finetune.utils import system

CPU = cpu_arithmetic.detect_instructions()
if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and not CPU.int8_input_bits:
    CPU = Instructions(int8_input_bits=7)  # it is no faster on such a CPU, but it runs
needs_int8 = pytest.mark.skipif(not CPU.int8_input_bits, reason="this CPU has no AVX2")
needs_bf16 = pytest.mark.skipif(not CPU.bf16, reason="this CPU has no bf16")
VIT = {"backbone": "test_vit", "pretrained": False}
FLAGS = ("--model.backbone=test_vit", "--data.image_size=64")


@pytest.fixture
def every_job_is_large(monkeypatch):
    monkeypatch.setattr(engine, "detect_instructions", lambda: CPU)
    monkeypatch.setattr(engine, "_MIN_PARAMETERS", 0)
    monkeypatch.setattr(engine, "_MIN_PIXELS", 0)


def stored(name, run="run"):
    return yaml.safe_load(Path(run, name).read_text())


def relative_error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@pytest.fixture
def layer():
    return nn.Linear(64, 48).requires_grad_(False)


@needs_int8
@pytest.mark.parametrize("bits", sorted({7, CPU.int8_input_bits or 7}))
def test_int8_is_close_to_fp32_even_with_an_outlier_channel(layer, bits):
    inputs = torch.randn(4, 10, 64)
    inputs[..., 3] *= 100
    layer.weight[:, 3] /= 100
    outputs = Int8Linear(layer.weight, layer.bias, inputs[:2], bits)(inputs)
    assert 0 < relative_error(outputs, layer(inputs)) < 0.05
    torch.testing.assert_close(outputs[:, 0], layer(inputs)[:, 0])


@needs_int8
def test_int8_spends_its_levels_on_the_side_where_the_inputs_are(layer):
    inputs = functional.gelu(3 * torch.randn(4, 10, 64))
    fitted = Int8Linear(layer.weight, layer.bias, inputs, 7)
    symmetric = Int8Linear(layer.weight, layer.bias, torch.cat([inputs, -inputs]), 7)
    assert relative_error(fitted(inputs), layer(inputs)) < 0.8 * relative_error(symmetric(inputs), layer(inputs))
    assert relative_error(fitted(-inputs), layer(-inputs)) < 0.2  # unexpected inputs lose precision, but do not wrap


@pytest.mark.parametrize(
    ("family", "level", "has_vnni", "bits"),
    [
        pytest.param(23, "AVX2", False, 0, id="Zen 1 and 2"),
        pytest.param(25, "AVX2", False, 7, id="Zen 3"),
        pytest.param(25, "AVX512", True, 8, id="Zen 4"),
        pytest.param(6, "AVX2", False, 0, id="Haswell"),
        pytest.param(6, "AVX512", False, 0, id="Skylake Xeon"),
        pytest.param(6, "AVX2", True, 8, id="Alder Lake"),
        pytest.param(None, "AVX2", False, 0, id="not Linux"),
    ],
)
def test_int8_is_left_out_where_fp32_is_as_fast(family, level, has_vnni, bits, monkeypatch, tmp_path):
    monkeypatch.setattr(system, "_CPU_INFO", tmp_path / "cpuinfo")
    if family:
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\ncpu family\t: {family}\nmodel\t\t: 1\n")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: level)
    monkeypatch.setattr(cpu_arithmetic, "_int8_sums_overflow", lambda: not has_vnni)
    assert cpu_arithmetic.detect_instructions.__wrapped__().int8_input_bits == bits


@needs_int8
def test_an_images_int8_result_does_not_depend_on_its_batch(layer):
    inputs = torch.randn(2, 10, 64)
    converted = Int8Linear(layer.weight, None, inputs, CPU.int8_input_bits)
    beside_a_bright_one = converted(torch.stack([inputs[0], 1000 * inputs[1]]))
    assert torch.equal(converted(inputs)[0], beside_a_bright_one[0])


@needs_bf16
def test_bf16_layers_and_attention_are_close_to_fp32(layer):
    inputs = torch.randn(2, 3, 10, 64)

    def attend():
        projected = layer(inputs)
        return functional.scaled_dot_product_attention(projected, projected, projected, scale=0.3)

    layers = convert_linears(attend, Bf16Linear)
    with torch.autocast("cpu", torch.bfloat16), ConvertedLinears(layers):
        outputs = attend()
    assert len(layers) == 1
    assert 0 < relative_error(outputs, attend()) < 0.02


def test_layers_that_read_one_tensor_run_as_one_and_keep_their_own_outputs():
    query, key, after = nn.Linear(8, 4), nn.Linear(8, 6, bias=False), nn.Linear(4, 3)
    inputs, others = torch.randn(2, 2, 5, 8)
    widths_run = []

    def convert(weight, bias, _example):
        def run(tensor):
            widths_run.append(len(weight))
            return tensor @ weight.T + bias

        return run

    def project(query_inputs, key_inputs):
        queries, keys = query(query_inputs), key(key_inputs)
        return keys, after(queries)

    layers = convert_linears(lambda: project(inputs, inputs), convert)
    with ConvertedLinears(layers):
        together, apart = project(others, others), project(inputs, others)
    assert widths_run == [10, 3, 10, 10, 3]
    torch.testing.assert_close(together, project(others, others))
    torch.testing.assert_close(apart, project(inputs, others))


def test_layers_are_not_fused_if_their_input_changes_in_place():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    inputs = torch.randn(2, 5, 8)

    @torch.no_grad()
    def add_residuals():
        tokens = inputs.clone()
        tokens += first(tokens)
        tokens += second(tokens)
        return tokens

    layers = convert_linears(add_residuals, lambda weight, bias, _example: lambda tensor: tensor @ weight.T + bias)
    with ConvertedLinears(layers):
        outputs = add_residuals()
    assert len(layers) == 2
    torch.testing.assert_close(outputs, add_residuals())


@pytest.mark.parametrize(
    ("cpu", "backbone", "expected"),
    [
        (Instructions(), "test_vit", []),
        (Instructions(int8_input_bits=7), "test_vit", ["int8"]),
        (Instructions(int8_input_bits=8), "test_resnet", []),
        (Instructions(bf16=True, int8_input_bits=8), "test_vit", ["int8", "bf16"]),
        (Instructions(bf16=True, int8_input_bits=8), "test_resnet", ["bf16"]),
        (Instructions(bf16=True, amx=True, int8_input_bits=8), "test_vit", ["bf16", "int8"]),
    ],
)
def test_only_the_arithmetic_that_a_cpu_is_fast_at_is_tried(cpu, backbone, expected, monkeypatch):
    monkeypatch.setattr(engine, "detect_instructions", lambda: cpu)
    model = finetune.TransferLearningModel(backbone, 2, pretrained=False)
    assert [each.setting for each in engine.list_fast_engines(model)] == expected


def test_the_deviation_is_relative_to_the_differences_between_images_at_the_worst_tap():
    taps = [Tap("", "vector", "auto", 1)] * 2
    exact = torch.tensor([[1000.0, 10.0], [1002.0, -10.0]])
    assert engine.measure_deviation(exact + 0.5, exact, taps) == pytest.approx(0.5)
    assert engine.measure_deviation(torch.ones(2, 2), torch.ones(2, 2), taps) > engine.MAX_DEVIATION


def test_a_small_job_converts_nothing(fit):
    assert "model.engine" not in fit(*FLAGS).err
    assert stored("summary.json")["engine"] == "32-true"


@needs_int8
@pytest.mark.usefixtures("every_job_is_large")
def test_the_choice_is_printed_recorded_in_the_cache_key_and_kept_on_resume(fit, cli, monkeypatch):
    first = fit(*FLAGS)
    setting = stored("summary.json")["engine"][:4]
    assert setting in ("int8", "bf16")
    assert f"model.engine: {setting}" in first.err
    assert "from the cache" not in first.err
    assert "42 from the cache" in fit(*FLAGS, "--out=again").err
    assert "from the cache" not in fit(*FLAGS, "--out=exact", "--model.engine=fp32").err

    monkeypatch.setattr(engine_choice, "MAX_DEVIATION", 0)
    assert cli("fit", "--resume=run", "--trainer.max_epochs=4").status == 0
    assert fit(*FLAGS, "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.max_epochs=5", "--out=on").status == 0
    for run in ("run", "on"):
        assert stored("summary.json", run)["engine"].startswith(setting)


@needs_int8
@pytest.mark.usefixtures("every_job_is_large")
def test_the_engine_also_caches_the_frozen_blocks_for_fine_tuning(fit, monkeypatch):
    engines = set()
    load_or_compute = FrozenPart.load_or_compute

    def record(part, *args, **kwargs):
        if part.cut:
            engines.add(part.engine.setting)
        return load_or_compute(part, *args, **kwargs)

    monkeypatch.setattr(FrozenPart, "load_or_compute", record)
    done = fit(*FLAGS, "--model.engine=int8", "--model.freeze.last_blocks=1", "--data.augment=none")
    assert done.status == 0, done.err
    assert engines == {"int8"}


@needs_int8
@pytest.mark.usefixtures("every_job_is_large")
def test_an_engine_that_differs_too_much_is_not_used(fit, monkeypatch):
    monkeypatch.setattr(engine_choice, "MAX_DEVIATION", 1e-6)
    assert "int8 is not used" in fit(*FLAGS).err
    assert stored("summary.json")["engine"] == "32-true"


@needs_int8
@pytest.mark.usefixtures("every_job_is_large")
def test_the_engine_is_used_with_a_scheduler_that_prepares_the_data_early(fit):
    one_cycle = ["--model.scheduler=torch.optim.lr_scheduler.OneCycleLR", "--model.scheduler.max_lr=0.01"]
    assert fit(*FLAGS, "--model.engine=int8", *one_cycle).status == 0
    assert stored("summary.json")["engine"].startswith("int8")


@needs_int8
@pytest.mark.usefixtures("every_job_is_large")
def test_a_resumed_run_does_not_take_another_kind_of_int8_unchecked(fit, cli, monkeypatch):
    assert fit(*FLAGS, "--model.engine=int8", "--trainer.max_epochs=1").status == 0
    other_cpu = Instructions(int8_input_bits=7 if CPU.int8_input_bits == 8 else 8)
    monkeypatch.setattr(engine, "detect_instructions", lambda: other_cpu)
    assert "so 32-true is used" in cli("fit", "--resume=run", "--trainer.max_epochs=2").err
    assert stored("summary.json")["engine"] == "32-true"


@needs_int8
@pytest.mark.usefixtures("every_job_is_large")
@pytest.mark.slow
def test_the_engine_caches_the_same_later_views_when_the_blocks_are_compiled(fit, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    flags = ["--model.engine=int8", "--model.freeze.last_blocks=1", "--data.views=2", "--trainer.max_epochs=2"]
    for compiled in ("false", "true"):
        monkeypatch.setenv("FINETUNE_CACHE", f"cache-{compiled}")
        done = fit(*FLAGS, *flags, f"--model.compile={compiled}", f"--out={compiled}")
        assert done.status == 0, done.err
        assert "Not cached" not in done.err
    torch.testing.assert_close(ending("true"), ending("false"))


def test_an_engine_that_the_users_own_loader_bypasses_is_named(capsys):
    make_trainer(max_epochs=1).fit(tiny_model(classes=3, engine="int8"), own_loader())
    assert "warning: model.engine: int8 is not used" in capsys.readouterr().err


def test_an_engine_that_the_cpu_lacks_is_named(fit, monkeypatch):
    monkeypatch.setattr(engine, "detect_instructions", Instructions)
    assert "warning: model.engine: 'bf16' is not available" in fit("--model.engine=bf16").err


@pytest.mark.usefixtures("every_job_is_large")
@pytest.mark.parametrize("flag", ["--model.engine=fp32", "--trainer.precision=32"])
def test_one_setting_forces_fp32_everywhere(flag, fit, monkeypatch):
    monkeypatch.setattr(trainer, "detect_instructions", lambda: Instructions(bf16=True))
    fit(*FLAGS, flag, "--model.freeze.last_blocks=1", "--trainer.max_epochs=1")
    assert stored("summary.json")["precision"] == "32-true"
    assert stored("summary.json")["engine"] == "32-true"
    assert not finetune.load("run").architecture.allows_fast_engines


@pytest.mark.usefixtures("every_job_is_large")
@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16-mixed"), (False, "32-true")])
def test_fine_tuning_takes_bf16_where_the_cpu_has_it(has_bf16, expected, fit, cli, monkeypatch):
    monkeypatch.setattr(trainer, "detect_instructions", lambda: Instructions(bf16=has_bf16))
    assert fit(*FLAGS, "--model.freeze.last_blocks=1", "--trainer.max_epochs=1").status == 0
    assert stored("summary.json")["precision"] == expected
    monkeypatch.setattr(trainer, "detect_instructions", lambda: Instructions(bf16=True))
    assert cli("fit", "--resume=run", "--trainer.max_epochs=2").status == 0
    assert stored("summary.json")["precision"] == expected


@pytest.mark.usefixtures("every_job_is_large")
@pytest.mark.parametrize(
    "flags",
    [
        ["--data.image_size=16"],
        ["--data.image_size=auto", "--data.image_scale=0.1"],
        ["--data.image_size=64", "--data.progressive=[{epoch: 0, scale: 0.25}]"],
    ],
)
def test_tiny_images_are_not_trained_in_bf16(flags, fit, monkeypatch):
    monkeypatch.setattr(trainer, "detect_instructions", lambda: Instructions(bf16=True))
    assert fit(*flags, "--model.freeze.last_blocks=1", "--trainer.max_epochs=1").status == 0
    assert stored("summary.json")["precision"] == "32-true"


class TakesNoEngine(finetune.TransferLearningModel):
    def __init__(self, classes=None):
        super().__init__("test_vit", classes, pretrained=False, freeze={"last_blocks": 1})


@pytest.mark.usefixtures("every_job_is_large")
def test_a_tiny_size_that_is_inherited_is_not_trained_in_bf16_either(cli, photos, run, monkeypatch):
    monkeypatch.setattr(trainer, "detect_instructions", lambda: Instructions(bf16=True))
    flags = ["--model.freeze.last_blocks=1", "--trainer.max_epochs=1", "--report=false", "--out=run"]
    assert cli("fit", photos, "--model.init_from", run.path, *flags).status == 0
    assert stored("summary.json")["precision"] == "32-true"


@pytest.mark.usefixtures("every_job_is_large")
def test_a_subclass_gets_no_bf16_unasked_and_can_be_held_to_fp32(photos, monkeypatch):
    monkeypatch.setattr(trainer, "detect_instructions", lambda: Instructions(bf16=True))
    settings = {"model": {"class_path": TakesNoEngine}, "data": {"image_size": 64}, "report": False}
    assert finetune.fit(photos, trainer={"max_epochs": 1}, **settings).summary["precision"] == "32-true"
    assert finetune.fit(photos, trainer={"max_epochs": 1, "precision": 32}, **settings).summary["engine"] == "32-true"


def test_a_run_from_before_the_option_resumes_in_fp32(fit, cli, monkeypatch):
    fit(*FLAGS)
    config = stored("config.yaml")
    del config["model"]["engine"]
    Path("run/config.yaml").write_text(json.dumps(config))
    monkeypatch.setattr(engine, "_MIN_PARAMETERS", 0)
    monkeypatch.setattr(engine, "_MIN_PIXELS", 0)
    assert cli("fit", "--resume=run", "--trainer.max_epochs=4").status == 0
    assert stored("summary.json")["engine"] == "32-true"


@needs_int8
@pytest.mark.usefixtures("every_job_is_large")
def test_many_predictions_use_a_fast_engine_and_keep_their_labels(photos):
    run = finetune.fit(photos, model=VIT, data={"image_size": 64}, report=False)
    many = make_photos(Path("many"), each=20, seed=2)
    classifier = finetune.load(run.path)
    fast = classifier.predict(many)
    exact = classifier.predict(many, engine="fp32")
    assert [each.label for each in fast] == [each.label for each in exact]
    assert fast[0].confidence == pytest.approx(exact[0].confidence, abs=1e-6)
    assert [each.probabilities for each in fast[16:]] != [each.probabilities for each in exact[16:]]


@needs_int8
@pytest.mark.usefixtures("every_job_is_large")
def test_a_close_decision_is_made_in_fp32(monkeypatch):
    # Random weights tell images apart so little that the coarser int8 of some CPUs would not be taken.
    monkeypatch.setattr(fast_pass, "MAX_DEVIATION", 1)
    monkeypatch.setattr(fast_pass, "_MAX_REPEATED_FRACTION", 1)
    model = finetune.TransferLearningModel("test_vit", 2, pretrained=False).eval()
    images = torch.randint(256, (32, 3, 64, 64), dtype=torch.uint8) // torch.arange(1, 33).view(-1, 1, 1, 1).byte()
    with torch.no_grad():
        logits = model(images)
        model.fc.last_linear.bias[0] -= logits[20, 0] - logits[20, 1]  # which puts this image on the boundary
        exact = model(images)
        stream = fast_pass.FastPass(model)
        fast = torch.cat([stream.compute_logits(batch) for batch in images.split(16)])
    assert stream.engine.setting != "fp32"
    errors = (fast - exact).abs().amax(1)
    assert errors[20] < 1e-5 < errors[16:].max()
    assert torch.equal(fast.argmax(1)[21:], exact.argmax(1)[21:])


@pytest.mark.gpu
@pytest.mark.usefixtures("every_job_is_large", "cuda")
@pytest.mark.parametrize(
    ("flag", "expected"), [("--model.engine=auto", "16-mixed"), ("--model.engine=fp32", "32-true")]
)
def test_a_gpu_takes_no_cpu_engine(flag, expected, fit, cli, photos):
    assert fit(*FLAGS, flag).status == 0
    assert stored("summary.json")["engine"].endswith(expected)
    assert cli("predict", "run", photos).status == 0
