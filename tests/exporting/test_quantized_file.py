"""`finetune export --quantize` and `--fixed_size`, and what `predict` and another runtime make of the files."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import COLOURS, TINY, make_photos, make_table, tiny_transformers_folder
from PIL import Image

import finetune
from finetune import run_folder
from finetune.cli.main import main
from finetune.errors import InputError, TrainingError
from finetune.exporting import graph, quantization, quantized_check, quantized_file
from finetune.exporting.accuracy import AccuracyChange
from finetune.exporting.correction import OutputCorrection
from finetune.exporting.run_images import LabelledImages
from finetune.inference.onnx_model import OnnxModel, open_session

onnx = pytest.importorskip("onnx")


@pytest.fixture(scope="module")
def int8_file(run, tmp_path_factory):
    """The shared run as an int8 file of a fixed size."""
    folder = tmp_path_factory.mktemp("int8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(folder / "cache"))
        assert main(["export", str(run.path), "--quantize=int8", "--fixed_size", f"--output={folder}/m.onnx"]) == 0
    return folder / "m.onnx"


@pytest.fixture
def openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # importing OpenVINO would report to its makers
    return pytest.importorskip("openvino")


def run_in_openvino(openvino, path, pictures):
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled(pictures)[0]


def read_pictures(photos, size):
    paths = [photos / name / "0-1.png" for name in COLOURS]
    return np.stack([Image.open(path).resize(size, Image.Resampling.BILINEAR) for path in paths])


def list_probabilities(model, images):
    return [list(prediction.probabilities.values()) for prediction in model.predict(images)]


def list_operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_a_fixed_size_file_says_how_to_resize_and_holds_only_standard_operators(int8_file):
    session = open_session(int8_file)
    assert session.get_inputs()[0].shape == ["batch", 32, 32, 3]
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["quantization"] == "int8"
    assert metadata["preprocessing"]["resize"]["height"] == 32
    assert metadata["preprocessing"]["resized_in_graph"] is False
    assert "Resize" not in list_operators(int8_file)
    assert "QuantizeLinear" in list_operators(int8_file)
    assert [(entry.domain, entry.version) for entry in onnx.load(int8_file).opset_import] == [("", 20)]


def test_an_images_int8_result_does_not_depend_on_its_batch(int8_file, photos):
    session = open_session(int8_file)
    pictures = read_pictures(photos, (32, 32))
    alone = [session.run(None, {"image": picture[None]})[0][0] for picture in pictures]
    np.testing.assert_allclose(session.run(None, {"image": pictures})[0], alone, atol=1e-5)


def test_openvino_gives_the_labels_of_predict(int8_file, photos, run, openvino):
    pictures = read_pictures(photos, (32, 32))
    expected = list_probabilities(finetune.load(run.path), pictures)
    actual = run_in_openvino(openvino, int8_file, pictures)
    assert actual.argmax(axis=1).tolist() == np.argmax(expected, axis=1).tolist() == [0, 1, 2]


def test_predict_takes_the_file_with_its_options(int8_file, other_photos, cli):
    Path("broken.png").write_bytes(b"no image")
    done = cli("predict", int8_file, other_photos / "red", "broken.png", "--top_k=2", "--output=out.jsonl")
    assert done.status == 0, done.err
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [row["label_1"] for row in rows] == ["red"] * 5 + [None]
    assert rows[-1]["status"] == "unreadable"


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--tta", "`tta`"), ("--unknown", "`unknown`"), ("--engine=fp32", "is in int8"), ("--device=cuda", "on the CPU")],
)
def test_predict_refuses_what_the_file_cannot_do(int8_file, photos, cli, flag, message):
    done = cli("predict", int8_file, photos, flag)
    assert done.status == 2
    assert message in done.err


def test_a_file_that_is_damaged_foreign_or_no_run_is_named(int8_file, photos, cli):
    Path("cut.onnx").write_bytes(int8_file.read_bytes()[:1000])
    foreign = onnx.load(int8_file)
    del foreign.metadata_props[:]
    onnx.save(foreign, "foreign.onnx")
    assert "is damaged" in cli("predict", "cut.onnx", photos).err
    assert "does not name its classes" in cli("predict", "foreign.onnx", photos).err
    assert "does not exist" in cli("predict", "none.onnx", photos).err
    with pytest.raises(InputError, match="is an exported file"):
        finetune.load(int8_file)


def test_a_run_without_held_out_images_is_scored_out_of_fold(fit, cli, photos):
    assert fit("--report=false", "--trainer.max_epochs=0").status == 0
    done = cli("export", "run", "--quantize=fp16")
    assert done.status == 0, done.err
    assert "42 training and validation images, out of fold" in done.out
    assert "0.5" in next(line for line in done.out.splitlines() if line.startswith("size"))
    assert "no smaller" not in done.out

    # A file of the first release has only this metadata, and resizes inside.
    old = onnx.load("run/model-fp16.onnx")
    onnx.helper.set_model_props(old, {"classes": json.dumps(list(COLOURS)), "task": '"multiclass"'})
    onnx.save(old, "old.onnx")
    images = [Image.open(photos / "red/0-1.png"), Image.open(photos / "blue/0-1.png").resize((70, 90))]
    expected = list_probabilities(finetune.load("run"), images)
    np.testing.assert_allclose(list_probabilities(OnnxModel(Path("old.onnx")), images), expected, atol=0.02)


@pytest.mark.slow
def test_a_file_that_loses_accuracy_is_not_kept(run, cli, monkeypatch):
    Path("old.onnx").write_text("mine")
    monkeypatch.setattr(OutputCorrection, "forward", lambda _, outputs: outputs.roll(1, dims=1))
    done = cli("export", run.path, "--quantize=int8", "--output=old.onnx")
    assert done.status == 1
    assert "On 15 test images, accuracy goes from 100.0% to 0.0%" in done.err
    assert "--max_drop allows" in done.err
    assert "--max_drop 1" not in done.err  # which the command would refuse
    assert [path.read_text() for path in Path().glob("*.onnx*")] == ["mine"]


@pytest.mark.parametrize(
    ("method", "drop", "one_image", "max_drop", "is_kept"),
    [
        ("held_out", 0.02, 0.001, None, True),
        ("held_out", 0.021, 0.001, None, False),
        ("held_out", 0.05, 0.05, None, True),
        ("held_out", 0.05, 0.05, 0.0, False),
        ("held_out", 0.3, 0.001, 0.3, True),
        ("held_out", float("nan"), 0.001, 0.3, False),
        ("unlabelled", 0.08, 0.001, None, True),
        ("unlabelled", 0.08, 0.001, 0.05, False),
    ],
)
def test_the_limit_on_the_drop(method, drop, one_image, max_drop, is_kept):
    change = AccuracyChange("accuracy", 0.9, 0.9 - drop, None, "20 test images", one_image)
    try:
        quantized_file._enforce_max_drop([change], quantized_check.Evidence(None, method, None), "int8", max_drop)
    except TrainingError:
        assert not is_kept
    else:
        assert is_kept


def test_unlabelled_images_on_which_the_metric_cannot_fall_are_refused():
    change = AccuracyChange("mean_average_precision", 0.0, 0.0, None, "20 given images", 0.0)
    with pytest.raises(InputError, match="more varied"):
        quantized_file._enforce_max_drop([change], quantized_check.Evidence(None, "unlabelled", None), "int8", None)


def test_a_file_that_does_not_load_gives_a_short_error(run):
    model = graph.EndToEndModel(finetune.load(run.path), fixed_size=True)
    evidence = quantized_check.gather_evidence(model.classifier, run.path, None)
    Path("m.onnx").write_text("no graph")
    with pytest.raises(TrainingError, match="cannot be exported this way"):
        quantized_check.score_file(Path("m.onnx"), model, run.path, evidence)


def test_one_image_is_too_few_to_calibrate_on(run, photos, cli):
    shutil.copy(run.path / "checkpoints/last.ckpt", "model.ckpt")
    done = cli("export", "model.ckpt", "--quantize=int8", "--images", photos / "red/0-1.png")
    assert done.status == 2
    assert "Give several" in done.err


def make_images(labels):
    return LabelledImages([""] * len(labels), labels, np.arange(len(labels)), "training")


def test_out_of_fold_scores_show_damage_that_the_fitted_images_hide(run):
    """With random labels, only a probe that has seen an image can get it right."""
    model = graph.EndToEndModel(finetune.load(run.path), fixed_size=True)
    images = make_images(np.random.default_rng(0).integers(3, size=60))
    features = torch.rand(60, model.classifier.fc.in_features)
    original, exported = quantized_check._cross_validate(model, run.path, images, features, features)
    assert (original.argmax(dim=1).numpy() == images.labels).mean() < 0.6
    assert torch.equal(original, exported)
    _, damaged = quantized_check._cross_validate(model, run.path, images, features, features.flip(0))
    assert not torch.equal(damaged.argmax(dim=1), original.argmax(dim=1))


def test_out_of_fold_outputs_are_shifted_only_if_the_files_are(run):
    model = graph.EndToEndModel(finetune.load(run.path), fixed_size=True)
    images = make_images(np.arange(30) % 3)
    features = torch.rand(30, model.classifier.fc.in_features)
    features[np.arange(30), images.labels] += 5
    model.classifier.fc.standardize.rooted.fill_(False)  # the probe is then linear, and a shift undoes an offset
    damaged = features + 1

    original, without_shift = quantized_check._cross_validate(model, run.path, images, features, damaged)
    model.head.correction = OutputCorrection(torch.zeros(1, 3), torch.zeros(1, 3))
    _, with_shift = quantized_check._cross_validate(model, run.path, images, features, damaged)
    assert (without_shift - original).abs().max() > 0.01
    torch.testing.assert_close(with_shift, original, atol=1e-3, rtol=1e-3)


def test_classes_of_one_group_are_not_scored_out_of_fold(run, monkeypatch):
    monkeypatch.setattr(run_folder, "has_trained_backbone", lambda _: False)
    model = finetune.load(run.path)
    images = make_images(np.arange(30) % 3)
    assert quantized_check._can_cross_validate(model, run.path, images)
    one_scene = replace(images, groups=np.where(images.labels == 0, 0, images.groups))
    assert not quantized_check._can_cross_validate(model, run.path, one_scene)


def test_a_file_that_is_no_smaller_is_pointed_out():
    evidence = quantized_check.Evidence(make_images(np.arange(3)), "held_out", None)
    assert "no smaller" in quantized_file._describe_check("int8", [900, 1000], [], evidence)[-1]
    assert "no smaller" not in quantized_file._describe_check("int8", [1000, 900], [], evidence)[-1]


def test_an_image_that_was_replaced_is_not_scored_under_its_old_label(capsys):
    photos, test = make_photos(Path("photos")), make_photos(Path("test"), each=8, seed=1)
    finetune.fit(photos, model=TINY, data={"image_size": 32, "test": test}, out="run", report=False)
    shutil.copy(photos / "red/0-1.png", test / "blue/1-1.png")
    evidence = quantized_check.gather_evidence(finetune.load("run"), Path("run"), None)
    assert len(evidence.images) == 23
    assert "1 of 24 have changed or cannot be read" in capsys.readouterr().err


def test_int8_needs_images_if_the_runs_have_gone(cli):
    photos = make_photos(Path("photos"))
    finetune.fit(photos, model=TINY, data={"image_size": 32}, out="run", report=False)
    shutil.move(photos, "moved")
    done = cli("export", "run", "--quantize=int8")
    assert done.status == 2
    assert "--images FOLDER" in done.err


@pytest.mark.slow
def test_given_images_calibrate_and_check_a_checkpoint(run, photos, cli):
    shutil.copy(run.path / "checkpoints/last.ckpt", "model.ckpt")
    done = cli("export", "model.ckpt", "--quantize=int8", "--images", photos)
    assert done.status == 0, done.err
    assert "42 given images" in done.out
    assert "calibrated on images that it was then checked on" in done.out
    assert Path("model-int8.onnx").is_file()


@pytest.mark.slow
def test_a_backbone_that_int8_ruins_gets_int8_weights_alone(run, cli, monkeypatch):
    convert = quantization.convert_to_int8
    monkeypatch.setattr(quantization, "convert_to_int8", lambda model, inputs: convert(model, [inputs[0] * 1e4]))
    done = cli("export", run.path, "--quantize=int8", "--output=m.onnx")
    assert done.status == 0, done.err
    assert "only its weights" in done.out
    assert "QuantizeLinear" not in list_operators("m.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "fp16"])
@pytest.mark.parametrize("way", ["dinov2", "multilabel", "regression"])
def test_every_task_and_a_transformer_can_be_quantised(way, kind, fit, cli, photos, tmp_path, openvino):
    if way == "dinov2":
        flags = ["--model.backbone", tiny_transformers_folder(Path("hub"), layers=2), "--model.pretrained=true"]
    else:
        flags = ["--data.train", make_table(tmp_path / "set", 40), f"--data.task={way}"]
        flags.append("--data.table.label=[red,blue]" if way == "multilabel" else "--data.table.label=[price,share]")
    assert fit(*flags, "--report=false").status == 0
    done = cli("export", "run", f"--quantize={kind}", "--max_drop=0.05", "--output=m.onnx")
    assert done.status == 0, done.err
    assert ("macro F1" in done.out) == (way == "multilabel")
    pictures = read_pictures(photos, (32, 32))
    (expected,) = open_session(Path("m.onnx")).run(None, {"image": pictures})
    np.testing.assert_allclose(run_in_openvino(openvino, "m.onnx", pictures), expected, atol=0.1, rtol=0.1)
