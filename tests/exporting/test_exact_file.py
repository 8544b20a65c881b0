"""`finetune export` in fp32, and `predict` with an ONNX file."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from kit import COLOURS, make_table, tiny_transformers_folder
from PIL import Image

import finetune
from finetune.errors import TrainingError
from finetune.exporting import graph, running
from finetune.exporting.attention import has_plain_attention
from finetune.inference.classifier import Classifier

onnxruntime = pytest.importorskip("onnxruntime")

WAYS = {
    "resnet": [],
    "convnext": ["--model.backbone=test_convnext", "--model.head.hidden=[8]", "--model.head.dropout=0.5"],
    "vit with lora": ["--model.backbone=test_vit", "--model.lora.targets=[blocks.1]", "--data.image_size=[32,48]"],
    "dinov2": ["--data.image_size=[32,48]", "--model.pretrained=true"],
    "multilabel": ["--data.table.label=[red,blue]"],
    "regression": ["--data.table.label=[price,share]", "--data.task=regression"],
}
# The time to export grows with the number of layers, and a repeated block brings no new operator.
FEWER_BLOCKS = {
    "convnext": {"depths": [1, 1, 1, 1]},
    "vit with lora": {"depth": 2},
}
SLOW_WAYS = ("convnext", "vit with lora", "multilabel")


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("way", [pytest.param(way, marks=pytest.mark.slow if way in SLOW_WAYS else ()) for way in WAYS])
def test_the_file_predicts_as_predict_does_at_any_size_and_batch(way, fit, cli, photos, tmp_path, monkeypatch):
    if way in FEWER_BLOCKS:
        monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **FEWER_BLOCKS[way]))
    flags = [*WAYS[way], "--trainer.max_epochs=1", "--report=false"]
    flags += ["--model.backbone", tiny_transformers_folder(Path("hub"), layers=2)] if way == "dinov2" else []
    flags += ["--data.train", make_table(tmp_path / "set", 40)] if "table" in str(flags) else []
    assert fit(*flags).status == 0
    classifier = finetune.load("run")
    pictures = np.stack([Image.open(photos / name / "0-1.png").resize((333, 97)) for name in COLOURS])
    expected = [list((each.values or each.probabilities).values()) for each in classifier.predict(pictures)]
    for kind in ("onnx", "pt2"):
        done = cli("export", "run", "--format", kind, f"--output=out/model.{kind}")
        assert (done.status, "6 of 6 validation images (100.0%)" in done.out) == (0, True), done.err + done.out
    assert sorted(path.name for path in Path("out").iterdir()) == ["model.onnx", "model.pt2"]

    session = onnxruntime.InferenceSession("out/model.onnx")
    (given,) = session.get_inputs()
    assert (given.name, given.type, given.shape) == ("image", "tensor(uint8)", ["batch", "height", "width", 3])
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classifier.classes
    assert finetune.__file__.rpartition("/")[0].encode() not in Path("out/model.onnx").read_bytes()
    program = torch.export.load("out/model.pt2").module()
    for answers in (session.run(None, {"image": pictures})[0], program(torch.from_numpy(pictures)).detach()):
        np.testing.assert_allclose(answers, expected, atol=0.02, rtol=0.02)

    for model, output in (("run", "run.jsonl"), ("out/model.onnx", "file.jsonl")):
        assert cli("predict", model, photos / "red", "--output", output).status == 0
    for from_run, from_file in zip(read_lines("run.jsonl"), read_lines("file.jsonl"), strict=True):
        assert list(from_file) == list(from_run)
        for name, value in from_run.items():
            assert from_file[name] == (pytest.approx(value, rel=1e-3, abs=1e-3) if isinstance(value, float) else value)


class NeedsUint8(Classifier):
    """A model with a `forward` of its own, which is only right for the uint8 images that it was trained on."""

    has_custom_forward = True

    def forward(self, images):
        assert images.dtype == torch.uint8
        return super().forward(images.flip(1))


def test_a_custom_forward_is_given_uint8_images(run):
    classifier = finetune.load(run.path)
    classifier.__class__ = NeedsUint8
    images = torch.randint(256, (3, 3, *classifier.image_size), dtype=torch.uint8)
    with torch.no_grad():
        expected = classifier.probabilities(classifier(images))

    Path("model.pt2").write_bytes(graph.serialize_pt2(graph.EndToEndModel(classifier, fixed_size=False)))
    actual = torch.export.load("model.pt2").module()(images.permute(0, 2, 3, 1)).detach()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_file_that_disagrees_is_not_kept(run, cli, monkeypatch):
    Path("old.pt2").write_text("mine")
    forward = graph.EndToEndModel.forward
    monkeypatch.setattr(graph.EndToEndModel, "forward", lambda model, image: forward(model, image.flip(-1)))
    done = cli("export", run.path, "--output=old.pt2")
    assert (done.status, "on only 2 of 6" in done.err, Path("old.pt2").read_text()) == (1, True, "mine")


def test_what_is_missing_is_named(run, cli, monkeypatch):
    assert "must be a file that ends in .pt2" in cli("export", run.path, "--format=pt2", "--output=x.onnx").err
    assert "--images" in cli("export", run.path, "--output=x.pt2", "--images=nowhere.png").err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install onnx" in cli("export", run.path, "--output=x.onnx").err


def test_an_export_that_a_resumed_run_leaves_behind_is_named(fit, cli):
    assert "export" not in fit("--trainer.max_epochs=1").err
    Path("run/model.onnx").write_text("earlier")
    assert "model.onnx is the model from before" in cli("fit", "--resume=run", "--trainer.max_epochs=2").err
    assert Path("run/model.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantize=int8", "--format=pt2"], "--quantize is for ONNX"),
        (["--quantize=int8", "--output=x.pt2"], "--quantize is for ONNX"),
        (["--quantize=fp16", "--format=hub"], "--quantize is for ONNX"),
        (["--fixed_size", "--format=hub"], "--fixed_size is for"),
        (["--max_drop=0.01"], "--max_drop is for"),
        (["--quantize=int8", "--max_drop=2"], "0.01 for one point"),
        (["--format=hub", "--max_drop=.nan"], "0.01 for one point"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(run, cli, flags, message):
    done = cli("export", run.path, *flags)
    assert done.status == 2
    assert message in done.err


def test_attention_with_a_mask_is_exported_as_it_is(run):
    class Attends(Classifier):
        mask = None

        def forward(self, images):
            tokens = images.float().flatten(2)
            return torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, attn_mask=self.mask)

    classifier = finetune.load(run.path)
    classifier.__class__ = Attends
    assert has_plain_attention(classifier)
    classifier.mask = torch.eye(3, dtype=torch.bool)
    assert not has_plain_attention(classifier)


@pytest.mark.parametrize(
    ("runner", "message"),
    [
        (lambda batch: [np.full((len(batch), 3), np.nan)], "NaN or infinity"),
        (lambda batch: [batch.reshape(7, 11)], "cannot be exported this way: cannot reshape"),
    ],
    ids=["NaN", "error"],
)
def test_a_file_that_gives_no_numbers_fails_its_check(run, photos, runner, message):
    model = graph.EndToEndModel(finetune.load(run.path), fixed_size=True)
    with pytest.raises(TrainingError, match=message):
        running.run_file(runner, model, [photos / "blue/0-1.png"])
